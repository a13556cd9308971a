"""The parameters of `TextPackedInput`: their defaults, their checks and what follows from them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from itertools import pairwise
from math import inf
from numbers import Real
from typing import Any

import numpy as np

from pipeline.engine.checks import one_of, optional_whole, whole
from pipeline.lingvo.noise import Denoise, Mass
from pipeline.lingvo.pairs import SIDES, poor_scores
from pipeline.tokenizers.base import Tokenizer
from pipeline.tokenizers.foreign.wrapping import as_tokenizers
from pipeline.tokenizers.lingvo.ascii import AsciiTokenizer

# In Lingvo these name things, size its thread pools or steer its summaries and its trainer.
WITHOUT_EFFECT = frozenset(
    {
        "bt_task_ids",
        "decoder_samples_per_summary",
        "eval_samples_per_summary",
        "file_buffer_size_in_seconds",
        "file_parallelism",
        "input_stats_summary_interval_steps",
        "name",
        "num_batcher_threads",
        "num_samples",
        "resettable",
        "suppress_id_histograms",
        "target_language",
    }
)
_READER_OPTIONS = frozenset(
    {"bad_records", "encoding", "extra_fields", "max_record_bytes", "quoted", "skip_lines"}
)


@dataclass(kw_only=True)
class Params:
    """Lingvo's names and defaults. docs/lingvo-reference.md describes each."""

    file_pattern: Any
    input_file_type: str = "tsv"
    single_column_input: bool = False
    reader_options: Mapping[str, Any] = field(default_factory=dict, init=False)

    require_sequential_order: bool = False
    repeat_count: int = -1
    file_random_seed: int = 301
    file_buffer_size: int = 10_000
    use_within_batch_mixing: bool = False
    batch_mixing_partition_boundaries: Sequence[int] | None = None
    all_zero_source_id_without_within_batch_mixing: bool = False
    file_pattern_task_ids: Sequence[int] = ()
    task_to_src_lang_map: Sequence[int] = ()
    task_to_tgt_lang_map: Sequence[int] = ()

    tokenizer: Any = field(default_factory=AsciiTokenizer)
    tokenizer_dict: Mapping[str, Any] = field(default_factory=dict)
    source_max_length: int | None = None
    target_max_length: int | None = 300
    keep_truncated: bool = False
    quality_score_filter_fn: Callable[[Any], Any] | None = None

    bucket_upper_bound: Sequence[int] = (2560,)
    bucket_batch_limit: Sequence[int] = (8,)
    bucket_adjust_every_n: int = 0
    flush_every_n: int = 0
    packing_factor: float | str | None = None
    pad_to_max_seq_length: bool = False
    num_splits_per_client: int = 1

    denoise: Denoise | Mapping[str, Any] | None = None
    mass_layer: Mass | Mapping[str, Any] | None = None
    mass_task_ids: Sequence[int] | None = None
    enable_mass_for_eval: bool = False
    do_eval: bool = False
    random_seed: int | None = None

    natural_order_model: bool = True
    fprop_dtype: Any = None
    strs: bool = True

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Params":
        known = [each.name for each in fields(cls) if each.init]
        for name in given.keys() - known - WITHOUT_EFFECT - _READER_OPTIONS:
            near = "".join(f"; did you mean {n!r}?" for n in get_close_matches(name, known, 1, 0.8))
            raise TypeError(f"TextPackedInput does not support the parameter {name!r}{near}")
        params = cls(**{name: value for name, value in given.items() if name in known})
        params.reader_options = {name: given[name] for name in given.keys() & _READER_OPTIONS}
        return params

    def __post_init__(self) -> None:
        self._check_numbers()
        self._check_reading()
        self._check_batching()
        self.tokenizers = self._tokenizers()
        self.floats = _float_type(self.fprop_dtype)
        self.noise = _options(Denoise, self.denoise)
        mass = _options(Mass, self.mass_layer)
        if mass and not self.single_column_input:
            raise ValueError("mass_layer needs single_column_input=True")
        self.mass = None if self.do_eval and not self.enable_mass_for_eval else mass
        target = self.target_max_length or self.bucket_upper_bound[-1]
        self.widths = {"src": self.source_max_length or target, "tgt": target}
        self.seed = self.file_random_seed if self.random_seed is None else self.random_seed

    def _check_numbers(self) -> None:
        for check, least, names in (
            (whole, None, ["file_random_seed"]),
            (whole, -1, ["repeat_count"]),
            (whole, 0, ["bucket_adjust_every_n", "flush_every_n"]),
            (whole, 1, ["file_buffer_size", "num_splits_per_client"]),
            (optional_whole, None, ["random_seed"]),
            (optional_whole, 1, ["source_max_length", "target_max_length"]),
            (_wholes, 0, ["file_pattern_task_ids", "task_to_src_lang_map", "task_to_tgt_lang_map"]),
            (_wholes, 1, ["bucket_upper_bound", "bucket_batch_limit"]),
        ):
            for name in names:
                setattr(self, name, check(name, getattr(self, name), least))
        if self.mass_task_ids is not None:
            self.mass_task_ids = _wholes("mass_task_ids", self.mass_task_ids, 0)

    def _check_reading(self) -> None:
        one_of("input_file_type", self.input_file_type, ("tsv", "sentence_proto"))
        if self.repeat_count == 0:
            raise ValueError("repeat_count must be a number of passes, or -1 for no end")
        if not self.natural_order_model:
            raise ValueError("only natural_order_model=True is supported, as in Lingvo")
        if self.all_zero_source_id_without_within_batch_mixing:
            raise ValueError(
                "source ids always tell the true source; leave out"
                " all_zero_source_id_without_within_batch_mixing"
            )
        for name in ("single_column_input", "quality_score_filter_fn"):
            if getattr(self, name) and self.input_file_type != "tsv":
                raise ValueError(f"{name} needs input_file_type='tsv'")
        if self.quality_score_filter_fn is not None:
            poor_scores(self.quality_score_filter_fn, np.zeros(2, np.float32))

    def _check_batching(self) -> None:
        bounds, limits = self.bucket_upper_bound, self.bucket_batch_limit
        factor = self.packing_factor
        if not bounds or len(bounds) != len(limits) or any(a >= b for a, b in pairwise(bounds)):
            raise ValueError(
                "bucket_upper_bound must rise, and bucket_batch_limit must hold a limit for each"
                f" bound; they are {list(bounds)} and {list(limits)}"
            )
        if (
            factor
            and factor != "auto"
            and not (isinstance(factor, Real) and 1 <= float(factor) < inf)
        ):
            raise ValueError(f"packing_factor must be None, 'auto' or at least 1, not {factor!r}")
        if factor and len(bounds) > 1:
            raise ValueError("packing needs one bucket_upper_bound and one bucket_batch_limit")
        if factor == "auto" and self.flush_every_n:
            raise ValueError("packing_factor='auto' fills every batch; leave out flush_every_n")
        if self.pad_to_max_seq_length and len(set(limits)) > 1:
            raise ValueError("pad_to_max_seq_length fixes one shape, so the limits must be equal")

    def _tokenizers(self) -> dict[str, Tokenizer]:
        for key in self.tokenizer_dict:
            one_of("a key of tokenizer_dict", key, (*SIDES, "default"))
        default = self.tokenizer_dict.get("default", self.tokenizer)
        tokenizers = as_tokenizers({side: self.tokenizer_dict.get(side, default) for side in SIDES})
        for side, tokenizer in tokenizers.items():
            if tokenizer.append_eos and tokenizer.eos_id is None:
                raise ValueError(f"the {side} tokenizer has no EOS id; see as_tokenizer(eos_id=)")
        return tokenizers

    def sos_id(self, side: str) -> int:
        if (sos_id := self.tokenizers[side].sos_id) is None:
            raise ValueError(f"the {side} tokenizer has no BOS id; see as_tokenizer(bos_id=)")
        return sos_id

    @property
    def batch_rows(self) -> tuple[int, ...]:
        """The rows of a full batch of each bucket."""
        return tuple(limit * self.num_splits_per_client for limit in self.bucket_batch_limit)

    @property
    def batch_pairs(self) -> int:
        """The pairs that make the largest batch, or its rows if that number is not set."""
        factor = 1 if self.packing_factor == "auto" else float(self.packing_factor or 1)
        return int(max(self.bucket_batch_limit) * factor) * self.num_splits_per_client

    def task_of(self, source: int) -> int:
        return self._looked_up("file_pattern_task_ids", source)

    def language_of(self, side: str, source: int) -> int:
        return self._looked_up(f"task_to_{side}_lang_map", self.task_of(source))

    def is_monolingual(self, source: int) -> bool:
        tasks = self.mass_task_ids
        return self.single_column_input and (tasks is None or self.task_of(source) in tasks)

    def is_masked(self, source: int) -> bool:
        return self.mass is not None and self.is_monolingual(source)

    def _looked_up(self, name: str, index: int) -> int:
        table = getattr(self, name)
        if table and index >= len(table):
            raise ValueError(f"{name} has {len(table)} entries, and needs one for number {index}")
        return table[index] if table else index


def _wholes(name: str, values: Any, least: int | None) -> tuple[int, ...]:
    if not np.iterable(values):
        raise TypeError(f"{name} must be a list, such as [{values!r}]")
    return tuple(whole(f"each of {name}", value, least) for value in values)


def _options(kind: Any, given: Any) -> Any:
    return given if given is None or isinstance(given, kind) else kind(**given)


def _float_type(given: Any) -> np.dtype:
    dtype = np.dtype("float32" if given is None else getattr(given, "as_numpy_dtype", given))
    if "float" not in dtype.name:  # bfloat16 is not one of NumPy's own.
        raise ValueError(f"fprop_dtype must be a floating type, not {dtype.name}")
    return dtype
