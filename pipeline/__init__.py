"""Files in, NumPy batches out."""

from pipeline.columns import Ragged
from pipeline.dataset import Dataset, mix
from pipeline.errors import DataError
from pipeline.readers import from_arrays, read_text, read_tsv
from pipeline.tokenizers.ascii import AsciiTokenizer
from pipeline.tokenizers.bytes import ByteTokenizer
from pipeline.tokenizers.sentencepiece import SentencePieceTokenizer
from pipeline.tokenizers.wpm import WpmTokenizer
from pipeline.unpacking import unpack

__all__ = [
    "AsciiTokenizer",
    "ByteTokenizer",
    "DataError",
    "Dataset",
    "Ragged",
    "SentencePieceTokenizer",
    "WpmTokenizer",
    "from_arrays",
    "mix",
    "read_text",
    "read_tsv",
    "unpack",
]
