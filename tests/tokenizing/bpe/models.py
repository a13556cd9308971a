"""Tokenizers with the settings of well-known models, and small vocabularies made for the tests."""

import json
import random

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _TAIL = r"[^\r\n\p{L}\p{N}]?", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
#: Patterns that both libraries read alike.
PATTERNS = {
    "GPT-2": r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    "Llama 3": rf"{_CONTRACTION}|{_LEAD}"
    r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _TAIL,
    "Qwen 2": rf"{_CONTRACTION}|{_LEAD}" r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _TAIL,
    "Qwen 3.5": rf"{_CONTRACTION}|{_LEAD}"
    r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _TAIL,
    "o200k": f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _TAIL,
    "Tekken": f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _TAIL,
    "early cl100k": r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
}
TIKTOKEN_PATTERNS = PATTERNS | {
    "r50k": r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s",
    "cl100k": r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s",
}
_DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*"
    "|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]


def split(pattern, behavior="Isolated", invert=False):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


def byte_level(use_regex=False, add_prefix_space=False):
    options = {"use_regex": use_regex, "add_prefix_space": add_prefix_space, "trim_offsets": True}
    return {"type": "ByteLevel", **options}


#: Hugging Face's pre-tokenizers.
STEPS = {name: [split(pattern), byte_level()] for name, pattern in PATTERNS.items()} | {
    "GPT-2": [byte_level(use_regex=True)],
    "prefix space": [byte_level(use_regex=True, add_prefix_space=True)],
    "SmolLM2": [{"type": "Digits", "individual_digits": True}, byte_level(use_regex=True)],
    "runs of digits": [{"type": "Digits", "individual_digits": False}, byte_level(use_regex=True)],
    "GPT-4": [split(PATTERNS["Llama 3"], "Removed", invert=True), byte_level()],
    "DeepSeek": [*map(split, _DEEPSEEK), byte_level()],
}

_HIDDEN = [*range(33), *range(127, 161), 173]
LETTERS = [chr(256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte) for byte in range(256)]
FRAGMENTS = [
    *[" "] * 8,
    *["\n"] * 3,
    *"\t\r\v\f\0\x1c\x7f\x85\xa0\u1680\u180e\u2003\u2028\u202f\u205f\u3000\u200b\ufeff",
    *"aabsStTZ019'''/.,(<=-_ſKéÉǅʰ\u0301\u0338¨／；²٣Ⅷ〇рЖ語の・ー゙ᄀ\u1161각😀\U00010d40\U000e0080",
    *["'re", "'LL", "'ve", "the", "Word", "1234", "  ", "    ", "\r\n", "\n\n"],
]


def awkward_texts(seed, count, more=()):
    """Texts of up to 24 fragments, which are all that the patterns tell apart."""
    draw, fragments = random.Random(seed), [*FRAGMENTS, *more]
    return ["".join(draw.choices(fragments, k=draw.randrange(25))) for _ in range(count)]


def random_merges(texts, count=3000):
    """Merges that reach across every kind of border, so that a wrong border changes the ids."""
    draw, merges = random.Random(0), {}
    tokens = {bytes([byte]) for byte in range(256)}
    data = "".join(texts).encode()
    while len(merges) < count:
        middle = draw.randrange(4, len(data) - 4)
        pair = data[middle - draw.randint(1, 4) : middle], data[middle:][: draw.randint(1, 4)]
        if tokens.issuperset(pair):
            merges[pair] = None
            tokens.add(b"".join(pair))
    return list(merges)


def ranks_of(merges):
    tokens = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *map(b"".join, merges)])
    return {token: id for id, token in enumerate(tokens)}


def hugging_face(merges, steps, normalizer=None, without=b"", **model):
    """`without` names bytes that the vocabulary lacks."""
    from tokenizers import Tokenizer

    def spelled(token):
        return "".join(LETTERS[byte] for byte in token)

    tokens = [token for token in ranks_of(merges) if not set(token) & set(without)]
    model |= {
        "type": "BPE",
        "vocab": {spelled(token): id for id, token in enumerate(tokens)},
        "merges": [[spelled(a), spelled(b)] for a, b in merges if not set(a + b) & set(without)],
    }
    settings = {
        "normalizer": normalizer and {"type": normalizer},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": model,
    }
    return Tokenizer.from_str(json.dumps(settings))


def tiktoken_encoding(merges, pattern):
    from tiktoken import Encoding

    return Encoding("test", pat_str=pattern, mergeable_ranks=ranks_of(merges), special_tokens={})
