"""Files in, NumPy batches out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipeline.columns import Ragged
from pipeline.dataset import Dataset
from pipeline.errors import DataError
from pipeline.readers import (
    from_arrays,
    from_arrow,
    from_iterable,
    read_csv,
    read_jsonl,
    read_parallel,
    read_parquet,
    read_snapshot,
    read_text,
    read_tsv,
)
from pipeline.unpacking import unpack

if TYPE_CHECKING:
    from pipeline.lingvo.nested import NestedMap
    from pipeline.lingvo.noise import Denoise, Mass
    from pipeline.lingvo.operators import apply_packing, pack_sequences, pack_single_sequence
    from pipeline.lingvo.text_packed_input import TextPackedInput
    from pipeline.mixing import concatenate, mix
    from pipeline.records.proto.features import (
        FixedLenFeature,
        FixedLenSequenceFeature,
        VarLenFeature,
    )
    from pipeline.records.readers import read_split, read_tfrecord
    from pipeline.records.splits.description import describe_splits
    from pipeline.records.splits.video import read_clips, write_video_splits
    from pipeline.records.splits.writing import write_splits
    from pipeline.records.tfrecord.writer import write_tfrecord
    from pipeline.token_files import read_tokens, write_tokens
    from pipeline.tokenizers.base import Tokenizer
    from pipeline.tokenizers.bert.wordpiece import WordPieceTokenizer
    from pipeline.tokenizers.bytes import ByteTokenizer
    from pipeline.tokenizers.foreign.wrapping import as_tokenizer
    from pipeline.tokenizers.lingvo.ascii import AsciiTokenizer
    from pipeline.tokenizers.lingvo.vocab_file import VocabFileTokenizer
    from pipeline.tokenizers.lingvo.wpm import WpmTokenizer
    from pipeline.tokenizers.sentencepiece.tokenizer import SentencePieceTokenizer
    from pipeline.training.converters import (
        huggingface_inputs,
        maxtext_inputs,
        t5x_inputs,
        with_decoder_inputs,
    )
    from pipeline.training.masks import causal_mask, cross_attention_mask, self_attention_mask

__version__ = "0.4.0"

# A program uses few of these, so each module loads when it is first needed.
_ON_USE = {
    "lingvo.nested": ["NestedMap"],
    "lingvo.noise": ["Denoise", "Mass"],
    "lingvo.operators": ["apply_packing", "pack_sequences", "pack_single_sequence"],
    "lingvo.text_packed_input": ["TextPackedInput"],
    "mixing": ["concatenate", "mix"],
    "records.splits.description": ["describe_splits"],
    "records.proto.features": ["FixedLenFeature", "FixedLenSequenceFeature", "VarLenFeature"],
    "records.readers": ["read_split", "read_tfrecord"],
    "records.splits.writing": ["write_splits"],
    "records.splits.video": ["read_clips", "write_video_splits"],
    "records.tfrecord.writer": ["write_tfrecord"],
    "token_files": ["read_tokens", "write_tokens"],
    "tokenizers.lingvo.ascii": ["AsciiTokenizer"],
    "tokenizers.base": ["Tokenizer"],
    "tokenizers.bytes": ["ByteTokenizer"],
    "tokenizers.foreign.wrapping": ["as_tokenizer"],
    "tokenizers.sentencepiece.tokenizer": ["SentencePieceTokenizer"],
    "tokenizers.lingvo.vocab_file": ["VocabFileTokenizer"],
    "tokenizers.bert.wordpiece": ["WordPieceTokenizer"],
    "tokenizers.lingvo.wpm": ["WpmTokenizer"],
    "training.converters": [
        "huggingface_inputs",
        "maxtext_inputs",
        "t5x_inputs",
        "with_decoder_inputs",
    ],
    "training.masks": ["causal_mask", "cross_attention_mask", "self_attention_mask"],
}

__all__ = [
    "AsciiTokenizer",
    "ByteTokenizer",
    "DataError",
    "Dataset",
    "Denoise",
    "FixedLenFeature",
    "FixedLenSequenceFeature",
    "Mass",
    "NestedMap",
    "Ragged",
    "SentencePieceTokenizer",
    "TextPackedInput",
    "Tokenizer",
    "VarLenFeature",
    "VocabFileTokenizer",
    "WordPieceTokenizer",
    "WpmTokenizer",
    "apply_packing",
    "as_tokenizer",
    "causal_mask",
    "concatenate",
    "cross_attention_mask",
    "describe_splits",
    "from_arrays",
    "from_arrow",
    "from_iterable",
    "huggingface_inputs",
    "maxtext_inputs",
    "mix",
    "pack_sequences",
    "pack_single_sequence",
    "read_clips",
    "read_csv",
    "read_jsonl",
    "read_parallel",
    "read_parquet",
    "read_snapshot",
    "read_split",
    "read_text",
    "read_tfrecord",
    "read_tokens",
    "read_tsv",
    "self_attention_mask",
    "t5x_inputs",
    "unpack",
    "with_decoder_inputs",
    "write_splits",
    "write_tfrecord",
    "write_tokens",
    "write_video_splits",
]


def __getattr__(name: str) -> Any:
    for module, names in _ON_USE.items():
        if name in names:
            value = globals()[name] = getattr(import_module(f"pipeline.{module}"), name)
            return value
    raise AttributeError(f"module 'pipeline' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
