import re

import pytest


@pytest.fixture(scope="session")
def tokenizer_for():
    """Makes a tokenizer of single bytes, with a template and the special tokens that it writes."""
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    special = r"<[|｜][^<>\s'\"]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]+\]|</assistant>"

    def make(template):
        backend = tokenizers.Tokenizer(
            tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, [])
        )
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens(sorted(set(re.findall(special, template))))
        eos = "<|END_OF_TURN_TOKEN|>" if "END_OF_TURN" in template else "</s>"
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token=eos, chat_template=template
        )

    return make
