"""The chained interface: each method checks its arguments and adds a stage.

Each method imports its own stage, to keep `import pipeline` quick.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.columns.values import Spec
from pipeline.engine.checks import by_column, optional_whole, positive, whole
from pipeline.engine.stage import Stage
from pipeline.engine.threads import Workers
from pipeline.iteration.outputs import ReadAhead
from pipeline.printing import INDENT, call_text, printed_as_called
from pipeline.sources.files.finding import PathLike

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from pipeline.iteration.iterator import DatasetIterator

Function = Callable[..., Any]


class Dataset:
    """An immutable recipe. Every method returns a new one, and every iteration starts again."""

    def __init__(self, stage: Stage, ahead: ReadAhead | None = None) -> None:
        self._stage, self._ahead = stage, ahead or ReadAhead()
        self._calls: tuple[str, ...] = (f"<{stage.name}>",)  # See `printed_as_called`.

    def _then(self, stage: Stage) -> Dataset:
        return Dataset(stage, self._ahead)

    def _planned(self, workers: Workers | None = None) -> Stage:
        from pipeline.iteration.looking import planned

        return planned(self._stage, workers)

    # Reading.

    def __iter__(self) -> DatasetIterator:
        from pipeline.iteration.iterator import DatasetIterator

        return DatasetIterator(self._stage, self._ahead)

    def blocks(self) -> Iterator[dict[str, Any]]:
        """The columns of some thousands of examples at a time; after batching, each batch."""
        from pipeline.iteration.looking import column_blocks

        return column_blocks(self._stage, self._ahead)

    @property
    def spec(self) -> dict[str, Spec]:
        """Each column's `dtype` and `shape` in one output, with None for a size that varies."""
        from pipeline.iteration.looking import spec_of

        return spec_of(self._stage, self._ahead)

    def __len__(self) -> int:
        """For packed and bucketed data this plans a whole pass, from the lengths alone."""
        from pipeline.iteration.looking import count_of

        return count_of(self._stage, self._ahead)

    def __getitem__(self, index: int) -> Any:
        """One output of a snapshot or of arrays, also after `select`, `rename` or `batch`."""
        from pipeline.iteration.looking import output_at

        return output_at(self._stage, whole("the index", index, None))

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"\n{INDENT}.".join(self._calls)

    def to_torch(self) -> Any:
        """An `IterableDataset` of tensors, for `DataLoader(..., batch_size=None)`."""
        from pipeline.training.pytorch import TorchDataset

        return TorchDataset(self._stage, self._ahead)

    def to_huggingface(self) -> Any:
        """All the examples as a `datasets.Dataset` in memory, which TRL's trainers take.

        `ids` becomes `input_ids`, and `loss_weights` becomes `labels` with -100 where it is 0.
        """
        facts = self._stage.facts
        if facts.level != "examples" or facts.endless:
            raise ValueError(
                "to_huggingface takes a finite dataset of examples. Call it before an endless"
                " repeat(), pack, bucket or batch, and leave those to the trainer"
            )
        from pipeline.training.arrow import to_huggingface

        return to_huggingface(self.blocks())

    def to_tensorflow(
        self, *, state: Mapping[str, Any] | None = None, with_state: bool = False
    ) -> Any:
        """A `tf.data.Dataset` with a full signature, which starts from `state` if given one.

        `with_state` pairs each output with the state that follows it, as a string of JSON.
        """
        from pipeline.training.tensorflow import to_tensorflow

        return to_tensorflow(self._stage, self._ahead, state, bool(with_state))

    # Row by row.

    @printed_as_called
    def map(
        self,
        fn: Function,
        *,
        seed: int | None = None,
        threads: int | None = None,
        processes: int | None = None,
    ) -> Dataset:
        """Replaces each output, a dict, with `fn(output)`, or `fn(output, rng)` given a `seed`.

        `threads` suit a function that releases the GIL, and `processes` one that holds it. Neither
        changes the output.
        """
        from pipeline.stages.rowwise.functions import Map

        options = _call_options(seed, threads)
        return self._then(Map(self._stage, fn, *options, processes=_processes(processes)))

    @printed_as_called
    def flat_map(
        self,
        fn: Function,
        *,
        seed: int | None = None,
        threads: int | None = None,
        processes: int | None = None,
    ) -> Dataset:
        """As `map`, but `fn` returns or yields any number of examples for each one."""
        from pipeline.stages.prepare.flat_map import FlatMap

        options = _call_options(seed, threads)
        return self._then(FlatMap(self._stage, fn, *options, processes=_processes(processes)))

    @printed_as_called
    def map_blocks(
        self, fn: Function, *, seed: int | None = None, threads: int | None = None
    ) -> Dataset:
        """As `map`, on the columns of many rows at once. `fn` must treat rows independently."""
        from pipeline.stages.rowwise.functions import Map
        from pipeline.stages.rowwise.map_blocks import MapBlocks

        stage = Map if self._stage.facts.level == "batches" else MapBlocks
        return self._then(stage(self._stage, fn, *_call_options(seed, threads)))

    @printed_as_called
    def filter(
        self,
        fn: Function,
        *,
        seed: int | None = None,
        threads: int | None = None,
        processes: int | None = None,
        reason: str = "filter",
    ) -> Dataset:
        """Keeps the outputs for which `fn` is true. `stats` counts the rest under `reason`."""
        from pipeline.stages.rowwise.functions import Filter

        options = *_call_options(seed, threads), reason
        return self._then(Filter(self._stage, fn, *options, processes=_processes(processes)))

    @printed_as_called
    def select(self, *columns: str | Iterable[str]) -> Dataset:
        """Keeps only these columns."""
        from pipeline.stages.rowwise.base import Select

        names = tuple(name for each in columns for name in _names(each))
        if not names:
            raise ValueError("select needs at least one column")
        return self._then(Select(self._stage, names))

    @printed_as_called
    def rename(self, columns: Mapping[str, str] | None = None, /, **more: str) -> Dataset:
        """Renames columns, given as `{"old": "new"}` or `old="new"`, with their segment columns."""
        from pipeline.stages.rowwise.base import Rename

        return self._then(Rename(self._stage, {**(columns or {}), **more}))

    @printed_as_called
    def enumerate(self, column: str = "index") -> Dataset:
        """Numbers the outputs from 0, in the order that they have here."""
        from pipeline.stages.order.enumerate import Enumerate

        return self._then(Enumerate(self._stage, column))

    @printed_as_called
    def tokenize(self, tokenizer: Any, *, bos: bool | None = None, eos: bool = True) -> Dataset:
        """Turns every text column, or those in `{column: tokenizer}`, into int32 ids.

        By default BOS is added if the tokenizer's own library would add it. A text that starts
        with BOS or ends with EOS gets no second one.
        """
        from pipeline.stages.rowwise.tokenize import Tokenize, default_bos
        from pipeline.tokenizers.foreign.wrapping import as_tokenizer, as_tokenizers

        if isinstance(tokenizer, Mapping):
            if not tokenizer:
                raise ValueError("tokenize needs a tokenizer for at least one column")
            tokenizer = as_tokenizers(tokenizer)
        else:
            tokenizer = as_tokenizer(tokenizer)
        adds = default_bos(bos, tokenizer.values() if isinstance(tokenizer, dict) else [tokenizer])
        return self._then(
            Tokenize(self._stage, tokenizer, adds, bool(eos), is_bos_default=bos is None)
        )

    @printed_as_called
    def tokenize_completion(
        self,
        tokenizer: Any,
        prompt: str = "prompt",
        completion: str = "completion",
        *,
        bos: bool | None = None,
        eos: bool = True,
    ) -> Dataset:
        """Joins two text columns into `ids`, with `loss_weights` of 1 on the completion and EOS."""
        from pipeline.stages.chat.completion import tokenize_completion
        from pipeline.tokenizers.foreign.wrapping import as_tokenizer

        encoder = as_tokenizer(tokenizer)
        return self._then(
            tokenize_completion(self._stage, encoder, prompt, completion, bos, bool(eos))
        )

    @printed_as_called
    def tokenize_chat(
        self,
        tokenizer: Any,
        column: str | Sequence[str] = "messages",
        *,
        chat_template: str | None = None,
        may_omit: str | Iterable[str] = (),
        bad_records: str | None = None,
        **variables: Any,
    ) -> Dataset:
        """Turns conversations into `ids`, with `loss_weights` of 1 on the assistant's turns.

        `tokenizer` is one from `transformers`. Its template also gets the column `tools`, if there
        is one, and the `variables`. Without `messages`, ShareGPT's, Alpaca's and `prompt` and
        `completion` columns are found. `column` may name another, or a prompt's and a completion's.
        A part that the template would lose is an error, unless `may_omit` names it: "reasoning" or
        "tools". `bad_records` is "error" or "skip", and by default what the reader was given.
        """
        from pipeline.stages.chat.stage import TokenizeChat
        from pipeline.stages.chat.template import ChatTemplate

        template = ChatTemplate(tokenizer, chat_template, variables, _names(may_omit))
        columns = column if isinstance(column, str) else tuple(column)
        return self._then(TokenizeChat(self._stage, template, columns, bad_records))

    # By content.

    def split(
        self,
        fractions: Mapping[str, float],
        *,
        by: str | Iterable[str] | None = None,
        seed: int = 0,
    ) -> dict[str, Dataset]:
        """A dataset for each name in `fractions`, which must add up to 1.

        A hash of the columns `by`, or of all, decides an example's part. So equal examples fall in
        one part, and stay there when the data is reordered or grows.
        """
        from pipeline.stages.prepare.split import parts_of

        stages = parts_of(self._stage, fractions, _column_set(by), whole("seed", seed, None))
        parts = {name: self._then(stage) for name, stage in stages.items()}
        text = call_text("split", (dict(fractions),), {"by": by, "seed": seed})
        for name, part in parts.items():
            part._calls = (*self._calls, f"{text}[{name!r}]")
        return parts

    @printed_as_called
    def deduplicate(self, by: str | Iterable[str] | None = None) -> Dataset:
        """Keeps the first of the examples that are equal in the columns `by`, or in all."""
        from pipeline.stages.prepare.deduplicate import Deduplicate

        return self._then(Deduplicate(self._stage, _column_set(by)))

    # Objectives.

    @printed_as_called
    def corrupt_spans(
        self,
        tokenizer: Any,
        column: str | None = None,
        *,
        noise_density: float = 0.15,
        mean_noise_span_length: float = 3.0,
        sentinel_ids: Iterable[int] | None = None,
        seed: int = 0,
    ) -> Dataset:
        """T5's span corruption: replaces a column of ids by `inputs` and `targets`.

        The tokenizer supplies EOS, and the sentinels `<extra_id_0>` and so on unless `sentinel_ids`
        lists others. Each example, or each segment of a packed row, is corrupted on its own, and
        anew in each pass.
        """
        from pipeline.stages.objectives.building import corrupt_spans

        rates = noise_density, mean_noise_span_length
        return self._then(corrupt_spans(self._stage, tokenizer, column, seed, *rates, sentinel_ids))

    @printed_as_called
    def mask_tokens(
        self,
        tokenizer: Any,
        column: str | None = None,
        *,
        mlm_probability: float = 0.15,
        mask_replace_prob: float = 0.8,
        random_replace_prob: float = 0.1,
        mask_id: int | None = None,
        special_ids: Iterable[int] = (),
        seed: int = 0,
    ) -> Dataset:
        """BERT's masking: hides tokens of a column of ids, and adds `labels`, elsewhere -100.

        A chosen token becomes the mask or a random token, or stays as it is. The tokenizer's
        special tokens and `special_ids` are never chosen. Each pass chooses anew.
        """
        from pipeline.stages.objectives.building import mask_tokens

        rates = mlm_probability, mask_replace_prob, random_replace_prob
        return self._then(
            mask_tokens(self._stage, tokenizer, column, seed, *rates, mask_id, special_ids)
        )

    # Order.

    @printed_as_called
    def shuffle(self, *, seed: int = 0, buffer_size: int | None = None) -> Dataset:
        """Reads the source's chunks in a random order, and shuffles within windows of them.

        A window holds at most `buffer_size` outputs: by default 65,536, or 64 MiB if that is less.
        """
        from pipeline.stages.order.shuffle import Shuffle

        size = optional_whole("buffer_size", buffer_size)
        return self._then(Shuffle(self._stage, whole("seed", seed, None), size))

    @printed_as_called
    def repeat(self, count: int | None = None) -> Dataset:
        """`count` passes, or endless ones. Each has a new order and new random draws."""
        from pipeline.stages.order.repeat import Repeat

        return self._then(Repeat(self._stage, optional_whole("count", count, 0)))

    @printed_as_called
    def take(self, count: int) -> Dataset:
        """The first `count` outputs. Of a finite dataset, the same ones in every pass."""
        from pipeline.stages.order.cut import Take

        return self._then(Take(self._stage, whole("count", count, 0)))

    @printed_as_called
    def skip(self, count: int) -> Dataset:
        """All but the first `count` outputs: exactly those that `take(count)` leaves out."""
        from pipeline.stages.order.cut import Skip

        return self._then(Skip(self._stage, whole("count", count, 0)))

    @printed_as_called
    def shard(self, num_shards: int, index: int, *, drop_remainder: bool = False) -> Dataset:
        """Part `index` of `num_shards` disjoint ones.

        On a source it divides the reading. After `batch` or `bucket` it deals out batches: every
        part takes the same steps with the same shapes, and the last round is filled with batches
        of padding, or dropped. State saved then resumes on any number of shards.
        """
        from pipeline.stages.shard.base import Shard

        count, index = whole("num_shards", num_shards), whole("index", index, 0)
        if index >= count:
            raise ValueError(f"shard: index must be below num_shards ({count}), not {index}")
        return self._then(Shard(self._stage, count, index, bool(drop_remainder)))

    @printed_as_called
    def snapshot(
        self,
        path: PathLike,
        *,
        compression: str | None = "zstd",
        shard_size_bytes: int | None = None,
        pending_snapshot_expiry_seconds: float | None = None,
        num_reader_threads: int | None = None,
        reader_buffer_size: int | None = None,
        num_writer_threads: int | None = None,
        writer_buffer_size: int | None = None,
        reader_path_prefix: PathLike = "",
        writer_path_prefix: PathLike = "",
        mode: str = "auto",
        shuffle_on_read: bool = False,
        seed: int = 0,
        snapshot_name: str = "",
    ) -> Dataset:
        """Stores the outputs under `path` on the first pass, and reads them from there afterwards.

        A change to the input files, the vocabulary, a parameter or a function makes a new snapshot.
        `snapshot_name` stands in for whatever cannot be fingerprinted. `mode` is "auto", "read",
        "write" or "passthrough". `shuffle_on_read` adds `shuffle(seed=seed)`.
        """
        from pipeline.snapshot.stage import add_snapshot

        stored = self._then(
            add_snapshot(
                self._stage,
                path,
                compression=compression,
                shard_size_bytes=shard_size_bytes,
                pending_snapshot_expiry_seconds=pending_snapshot_expiry_seconds,
                num_reader_threads=num_reader_threads,
                reader_buffer_size=reader_buffer_size,
                num_writer_threads=num_writer_threads,
                writer_buffer_size=writer_buffer_size,
                reader_path_prefix=reader_path_prefix,
                writer_path_prefix=writer_path_prefix,
                mode=mode,
                snapshot_name=snapshot_name,
            )
        )
        return stored.shuffle(seed=seed) if shuffle_on_read else stored

    def build(self, executor: Executor | None = None, *, progress: bool = True) -> Dataset:
        """Writes the recipe's missing snapshots now, here or on `executor`, and returns itself.

        `executor` is any `concurrent.futures.Executor`, or a Dask `Client`.
        """
        from pipeline.snapshot.stage import build_snapshots

        with Workers(self._ahead.threads) as workers:
            build_snapshots(self._planned(workers), workers, executor, progress)
        return self

    @printed_as_called
    def prefetch(self, buffer_size: int | None = None, *, threads: int | None = None) -> Dataset:
        """Sets, for the whole recipe, how far and with how many threads it works ahead.

        By default it keeps 32 MiB ready and uses the process's CPUs, up to 4. `buffer_size` counts
        outputs. With `threads=0`, all work happens in the caller's thread, when it asks.
        """
        given = {
            "outputs": optional_whole("buffer_size", buffer_size),
            "threads": optional_whole("threads", threads, 0),
        }
        changes: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
        return Dataset(self._stage, self._ahead._replace(**changes))

    # Shape.

    @printed_as_called
    def pack(
        self,
        lengths: Mapping[str, int],
        *,
        strategy: str = "dense",
        aligned: Mapping[str, str] | None = None,
        overlong: str = "error",
        keep_eos: bool = False,
        max_segments: int | None = None,
        pad_values: Mapping[str, float] | None = None,
    ) -> Dataset:
        """Packs examples into rows of `{column: length}`, with segment ids and positions.

        `strategy` is "dense", "ordered" (keeps the order) or "concat" (cuts across examples).
        `aligned` names per-token side columns, as in `{"loss_weights": "ids"}`. Other columns
        have one value a segment; `max_segments` caps those, and so fixes their shape.
        `overlong` is "error", "drop", "truncate" or "split". With `keep_eos`, truncation keeps each
        sequence's last token. After a `map` of packed rows, each segment is an example again, or
        each row if the function returned no segment ids.
        """
        from pipeline.stages.shape.pack import Pack
        from pipeline.stages.shape.unpack import as_examples

        if not isinstance(lengths, Mapping) or not lengths:
            raise TypeError("pack needs a row length for each column, as in pack({'text': 512})")
        widths = {name: whole(f"the length of {name!r}", size) for name, size in lengths.items()}
        segments = optional_whole("max_segments", max_segments)
        return self._then(
            Pack(
                as_examples(self._stage),
                widths,
                strategy,
                by_column("aligned", aligned),
                overlong,
                segments,
                _fills(pad_values),
                bool(keep_eos),
            )
        )

    @printed_as_called
    def bucket(
        self,
        upper_bounds: Sequence[float] | None = None,
        batch_limits: Sequence[int] | int | None = None,
        *,
        max_tokens: float | None = None,
        by: str | Sequence[str] | None = None,
        overlong: str = "error",
        keep_eos: bool = False,
        num_buckets: int | None = None,
        pad_to: str = "bound",
        flush_every_n: int = 0,
        adjust_every_n: int = 0,
        drop_remainder: bool = False,
        pad_remainder: bool = False,
        pad_values: Mapping[str, float] | None = None,
    ) -> Dataset:
        """Batches examples of similar length: the longest of the columns `by`, or of all.

        A batch holds `batch_limits` examples, or `max_tokens // bound`. Without the inclusive
        `upper_bounds`, `num_buckets` (10) are chosen to minimise padding. `pad_to` is "bound" or
        "longest". With `flush_every_n`, all buckets leave after every so many examples; with
        `adjust_every_n`, all bounds but the last are chosen anew.

        `by` may also name a column of single numbers, such as durations. The bounds and
        `max_tokens` are then in its unit. `overlong` and `keep_eos` are as in `pack`.
        """
        from pipeline.stages.shape.bucket import Bucket
        from pipeline.stages.shape.unpack import as_examples

        return self._then(
            Bucket(
                as_examples(self._stage),
                None if upper_bounds is None else _each(positive, "upper_bounds", upper_bounds),
                _each(whole, "batch_limits", batch_limits)
                if isinstance(batch_limits, Iterable)
                else optional_whole("batch_limits", batch_limits),
                None if max_tokens is None else positive("max_tokens", max_tokens),
                None if by is None else _names(by),
                overlong,
                optional_whole("num_buckets", num_buckets),
                pad_to,
                whole("flush_every_n", flush_every_n, 0),
                adjust_every_n=whole("adjust_every_n", adjust_every_n, 0),
                keep_eos=bool(keep_eos),
                drop_remainder=bool(drop_remainder),
                pad_remainder=bool(pad_remainder),
                pad_values=_fills(pad_values),
            )
        )

    @printed_as_called
    def batch(
        self,
        size: int,
        drop_remainder: bool = False,
        *,
        pad_remainder: bool = False,
        pad_values: Mapping[str, float] | None = None,
    ) -> Dataset:
        """Stacks `size` consecutive outputs, padding sequences to the longest in the batch."""
        from pipeline.stages.shape.batch import Batch

        return self._then(
            Batch(
                self._stage,
                whole("the batch size", size),
                drop_remainder=bool(drop_remainder),
                pad_remainder=bool(pad_remainder),
                pad_values=_fills(pad_values),
            )
        )

    @printed_as_called
    def unbatch(self) -> Dataset:
        """The examples of each batch, without padding; for batches of packed rows, those rows."""
        from pipeline.stages.prepare.unbatch import Unbatch

        return self._then(Unbatch(self._stage))


def _call_options(seed: int | None, threads: int | None) -> tuple[int | None, int | None]:
    return optional_whole("seed", seed, None), optional_whole("threads", threads, 0)


def _processes(count: int | None) -> int | None:
    return optional_whole("processes", count, 0)


def _column_set(names: str | Iterable[str] | None) -> tuple[str, ...] | None:
    return None if names is None else tuple(sorted(set(_names(names))))


def _names(names: str | Iterable[str]) -> tuple[str, ...]:
    if not isinstance(names, Iterable):
        raise TypeError(f"expected a name or a list of names, not {names!r:.80}")
    return (names,) if isinstance(names, str) else tuple(names)


def _each(check: Callable[[str, Any], Any], name: str, values: Iterable[Any]) -> tuple[Any, ...]:
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of numbers, not {values!r}")
    return tuple(check(f"each of {name}", value) for value in values)


def _fills(pad_values: Mapping[str, float] | None) -> dict[str, Any]:
    given = by_column("pad_values", pad_values)
    return {name: np.asarray(value).item() for name, value in given.items()}
