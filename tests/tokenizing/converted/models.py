"""Hugging Face tokenizers with the settings of published ones, on a vocabulary of any size."""

import random

from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer
from tokenizers.models import BPE, Unigram
from tokenizers.normalizers import Precompiled, Prepend, Replace, Sequence, Strip
from tokenizers.pre_tokenizers import Metaspace, Split, WhitespaceSplit
from tokenizers.pre_tokenizers import Sequence as PreSequence

RULES = "the model's own normalisation rules"
_ESCAPE, _SQUEEZE = Replace(" ", "▁"), Replace(Regex(" {2,}"), " ")
_SAVED_BY_4 = [RULES, Strip(left=False), Replace(Regex(" {2,}"), "▁")]
_TRIM, _DOUBLE = Replace(Regex(r"\A +| +\z"), ""), Replace(Regex(r"\A▁"), "▁▁")
_UNSPLIT = {scheme: Metaspace("▁", scheme, split=False) for scheme in ("always", "first", "never")}
#: The normaliser's steps and the pre-tokenizer.
SPLIT_AT_SPACES = {
    "t5": ([RULES], PreSequence([WhitespaceSplit(), Metaspace()])),
    "flan-t5": ([RULES, _SQUEEZE], Metaspace()),
    "transformers 4": (_SAVED_BY_4, Metaspace()),
    "transformers 4, not legacy": (_SAVED_BY_4, Metaspace(prepend_scheme="first")),
    "transformers 4, no prefix": (_SAVED_BY_4, Metaspace(prepend_scheme="never")),
    "metaspace alone": ([], Metaspace(prepend_scheme="first")),
}
WHOLE_SEGMENTS = {
    "llama 2, legacy": ([Prepend("▁"), _ESCAPE], None),
    "llama 2 in transformers 5": ([], _UNSPLIT["always"]),
    "mistral": ([], _UNSPLIT["first"]),
    "no prefix": ([], _UNSPLIT["never"]),
    "gemma": ([_ESCAPE], Split(" ", "merged_with_previous")),
    "bare model": ([RULES, _TRIM, _SQUEEZE, _ESCAPE, _DOUBLE], _UNSPLIT["always"]),
    "bare model with whitespace": ([_ESCAPE, _DOUBLE], _UNSPLIT["always"]),
}


def parsed(content):
    return sentencepiece_model_pb2.ModelProto.FromString(content)


def merges_of(vocab):
    """Every way to make each piece from two others, as the converters list them."""
    halves = ((piece[:cut], piece[cut:]) for piece in vocab for cut in range(1, len(piece)))
    return [(left, right) for left, right in halves if left in vocab and right in vocab]


def converted(content, normalizers, pre_tokenizer, **options):
    proto = parsed(content)
    falls_back = proto.trainer_spec.byte_fallback
    if proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM:
        model = Unigram([(each.piece, each.score) for each in proto.pieces], 0, falls_back)
    else:
        vocab = {each.piece: id for id, each in enumerate(proto.pieces)}
        options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": falls_back} | options
        model = BPE(vocab, merges_of(vocab), **options)
    tokenizer = Tokenizer(model)
    rules = proto.normalizer_spec.precompiled_charsmap
    steps = [step for step in normalizers if rules or step is not RULES]
    tokenizer.normalizer = Sequence([Precompiled(rules) if s is RULES else s for s in steps])
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.add_tokens(
        [
            AddedToken("<mask>", lstrip=True, normalized=False),
            AddedToken("<end>", rstrip=True, normalized=False),
            AddedToken("\n\n", normalized=False),
            AddedToken("a ﬁzz", normalized=True),
        ]
    )
    return tokenizer


_FRAGMENTS = [
    *[" "] * 30,
    *"\t\n\r\v\f\0\x01\x1c\x7f\x85\xa0\xad\u2028\u3000\u200b\u200d\u200e\ufeff\ufffd▁",
    *"abxeAÄäé\u0301\u0308\u0344¨ﬁ²㍿ΣİЖи\u0306語の，？か\u3099ｶ\uff9e😀\u0600กำ\u1100\u1161.,-#0<>",
    *["the", "Haus", "schließlich", "xxx", "-----", "000", "  ", "\r\n", "\n\n", "und" * 50] * 3,
    *["<s>", "</s>", "<unk>", "＜unk＞", "<mask>", "<end>", "<0x41>", "a fizz", "a ﬁzz"],
]


def generated_texts(seed, count):
    """Texts of awkward fragments, and of characters from all over Unicode."""
    chance = random.Random(seed)
    ranges = [range(0x20, 0x500), range(0x500, 0xD800), range(0xE000, 0x20000)]

    def fragment():
        is_any = chance.random() < 0.1
        return chr(chance.choice(chance.choice(ranges))) if is_any else chance.choice(_FRAGMENTS)

    return ["".join(fragment() for _ in range(chance.randrange(12))) for _ in range(count)]
