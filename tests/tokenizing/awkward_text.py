"""Text made of the things that tokenizers get wrong."""

from hypothesis import strategies as st

_FRAGMENTS = [
    *[" "] * 8,
    *"\t\n\r\v\f\0\x01\x1c\x85\xa0\u2028\u3000\u200b\ufeff\ufffd▁",
    *"abxeäÄé\u0301¨ﬁ㍿ΣİЖ語の😀.,-#0",
    *["the", "Haus", "schließlich", "xxx", "-----", "000", "ab", "##", "  ", "\r\n"],
    *["<s>", "</S>", "<unk>", "<noise>", "<sep>", "[SEP]", "[MASK]"],
    *["Geschwindigkeits", "e" * 15, "n" * 31, "und" * 21, "ä" * 60],
]
texts = st.lists(st.sampled_from(_FRAGMENTS), max_size=14).map("".join) | st.text(max_size=12)
batches = st.lists(texts, max_size=8)
