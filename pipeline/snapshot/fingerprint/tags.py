"""The fixed names under which our own classes and functions enter a fingerprint.

Stored snapshots are found by their fingerprints, so these must not follow the code when it moves.
"""

from dataclasses import is_dataclass
from functools import cached_property
from typing import Any

from pipeline.engine.fields import counted_fields

# A tag is a group and a name. The groups look like modules, but need not exist. Whatever is not
# listed is in the group "pipeline", so new code needs no entry.
_GROUPS = {
    "columns.ragged": "Bytes Ragged Text",
    "dataset": "Dataset",
    "engine.iterator": "ReadAhead",
    "errors": "DataError",
    "lingvo.fields": "Fields",
    "lingvo.nested": "NestedMap",
    "lingvo.noise": "Denoise Mass",
    "lingvo.noising": "DenoisePairs MaskPairs",
    "lingvo.operators": "apply_packing pack_sequences pack_single_sequence",
    "lingvo.packing": "PackByFactor",
    "lingvo.pairs": "Arrange FilterPairs Truncate",
    "lingvo.params": "Params",
    "lingvo.passes": "Cycle",
    "lingvo.text_packed_input": "TextPackedInput",
    "mixing": "mix",
    "readers": (
        "from_arrays from_arrow from_iterable read_csv read_jsonl read_parallel "
        "read_parquet read_text read_tsv"
    ),
    "records.clips": "Clips",
    "records.description": "describe_splits",
    "records.example": "Examples ReadingSpec",
    "records.features": "FixedLenFeature FixedLenSequenceFeature VarLenFeature",
    "records.readers": "read_split read_tfrecord",
    "records.sentence_pairs": "SentencePairs",
    "records.splits": "write_splits",
    "records.tfrecord": "SeekableRecords StreamedRecords",
    "records.video": "read_clips write_video_splits",
    "records.writer": "write_tfrecord",
    "snapshot.opening": "read_snapshot",
    "snapshot.source": "Stored",
    "snapshot.stage": "Snapshot",
    "sources.arrays": "Arrays",
    "sources.arrow": "ArrowTable",
    "sources.delimited": "Delimited",
    "sources.files": "Files",
    "sources.iterable": "FromIterable",
    "sources.json_types": "ColumnType",
    "sources.jsonl": "JsonLines",
    "sources.line_format": "PlainText",
    "sources.lines": "SeekableLines StreamedLines",
    "sources.parallel": "SeekableParallel StreamedParallel",
    "sources.parquet": "Parquet",
    "sources.table_head": "TableOptions",
    "sources.table_layout": "Layout",
    "stages.batch": "Batch",
    "stages.bucket": "Bucket",
    "stages.chat": "TokenizeChat",
    "stages.chat_template": "ChatTemplate",
    "stages.completion": "JoinCompletion",
    "stages.cut": "Skip Take",
    "stages.enumerate": "Enumerate",
    "stages.functions": "Filter Map MapBlocks",
    "stages.mix": "Mix",
    "stages.pack": "Pack",
    "stages.repeat": "Repeat",
    "stages.rowwise": "Rename Select",
    "stages.shard": "ShardBatches ShardRows",
    "stages.shuffle": "Reshuffle Shuffle",
    "stages.tokenize": "Tokenize",
    "tokenizers.ascii": "AsciiTokenizer",
    "tokenizers.base": "Tokenizer",
    "tokenizers.by_word": "WordTokenizer",
    "tokenizers.bytes": "ByteTokenizer",
    "tokenizers.compiled": "HuggingFaceTokenizer TiktokenTokenizer _CompiledTokenizer",
    "tokenizers.foreign": "_FunctionTokenizer _PythonTokenizer as_tokenizer as_tokenizers",
    "tokenizers.sentencepiece": "SentencePieceTokenizer",
    "tokenizers.vocab_file": "VocabFileTokenizer",
    "tokenizers.wordpiece": "WordPieceTokenizer",
    "tokenizers.wpm": "WpmTokenizer",
    "training.converters": "huggingface_inputs maxtext_inputs t5x_inputs with_decoder_inputs",
    "training.masks": "causal_mask cross_attention_mask self_attention_mask",
    "unpacking": "unpack",
}
_GROUP_OF = {name: group for group, names in _GROUPS.items() for name in names.split()}

# What has been renamed keeps its tag through an entry here, as in {"NewName": "OldName"}.
_FIRST_NAMES = {
    "FunctionTokenizer": "_FunctionTokenizer",
    "LingvoInterface": "Tokenizer",
    "DealBatches": "ShardBatches",
    "DealRows": "ShardRows",
    "DivideChunks": "ShardRows",
}

# The attributes that count, in order, for classes that cannot mark their fields. A further field of
# a named tuple counts unless it has its default. A further attribute of another class never does.
ATTRIBUTES = {
    "ChatTemplate": "_tokenizer _variables _templates",
    "ColumnType": "kind dtype",
    "Layout": "names places width used separator padded has_header",
    "TableOptions": "columns separator quoted header skip_lines extra_fields",
}


def tag_of(qualified_name: str) -> tuple[str, str]:
    """The group and the name of one of our classes, functions or methods."""
    owner, dot, member = _FIRST_NAMES.get(qualified_name, qualified_name).partition(".")
    owner = _FIRST_NAMES.get(owner, owner)
    group = f"pipeline.{_GROUP_OF[owner]}" if owner in _GROUP_OF else "pipeline"
    return group, owner + dot + member


def is_ours(module: str) -> bool:
    return module.startswith("pipeline.")


def name_of(module: str, name: str) -> tuple[str, str]:
    """The module and the name under which any class or function counts."""
    return tag_of(name) if is_ours(module) else (module, name)


def what_counts(value: Any, arguments: tuple[Any, ...], state: Any) -> tuple[Any, Any]:
    """What pickling would save of one of our objects, less what follows from the rest."""
    kind = type(value)
    listed = ATTRIBUTES.get(tag_of(kind.__qualname__)[1], "").split()
    if listed and isinstance(value, tuple):
        given = kind._field_defaults.items()
        added = [(n, getattr(value, n)) for n, d in given if getattr(value, n) != d]
        first = [getattr(value, name) for name in listed]
        return (kind, *first, *(pair for pair in added if pair[0] not in listed)), None
    if listed or is_dataclass(value):
        names = listed or [field.name for field in counted_fields(value)]
        return arguments, {name: getattr(value, name) for name in names} or None
    if isinstance(state, dict):
        cached = {name for name in state if isinstance(getattr(kind, name, 0), cached_property)}
        state = {name: each for name, each in state.items() if name not in cached} or None
    return arguments, state
