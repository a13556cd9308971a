"""The stage: an immutable description that opens a cursor at any saved position."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from pipeline.columns.hashing import scramble
from pipeline.columns.table import Columns, Table
from pipeline.columns.values import Kind, Spec, spec_of_batches
from pipeline.engine.block import START, Block, Counts, Cursor, Position, Steps
from pipeline.engine.threads import Workers
from pipeline.errors import DataError

Level = Literal["examples", "rows", "batches"]  # What one output is; "rows" are packed ones.
Kinds = Mapping[str, Kind]

# Field metadata for what cannot change the output, such as a number of threads.
SETTING = MappingProxyType({"setting": True})


class Request(NamedTuple):
    """What a stage is asked for. A stage passes upstream the parts that it can honour so."""

    workers: Workers
    epoch: int = 0  # The pass, as the randomness of examples sees it.
    order_epoch: int = 0  # The pass, as shuffling sees it. `take` and `skip` hold it at 0.
    shuffle_seed: int | None = None  # Asks the source to permute its chunks. A hint.
    chunks: range | None = None  # Asks for these of `Stage.chunks` only. Binding.
    sharded: bool = False  # A later `shard` divides this output among processes.
    window_by_window: bool = False  # A later stage takes even a small step for one window.

    def in_order(self) -> Request:
        return self._replace(shuffle_seed=None)


@dataclass(frozen=True, eq=False, repr=False)
class Stage(ABC):
    """Subclasses are frozen dataclasses that write `steps`.

    `steps` may be a generator because it saves nothing in its frame: every step carries the
    state from which a fresh call goes on.
    """

    name: ClassVar[str]  # As the user spells it.

    @abstractmethod
    def steps(self, request: Request, state: Any) -> Steps:
        """The output after `state`, which is None at the start and may have been through JSON."""

    def advanced(self, state: Any, rows: int) -> Any:
        """The state after so many more rows of the step that follows `state`, or None if those
        must be made again and skipped.

        It lets a snapshot seek, and a position reach a `shard`, which alone knows what a row stood
        for when there was another number of ranks. `state` is None at the start.
        """
        return None

    def open(self, request: Request, position: Position | None = None) -> Cursor:
        state, skip = position or START
        if skip and (later := self.advanced(state, skip)) is not None:
            state, skip = later, 0
        steps, start = self.steps(request, state), (state, 0)
        watch = _IdleWatch(self) if self.endless else None
        try:
            while True:
                request.workers.check()
                with request.workers.timed(self.name):
                    step = next(steps, None)
                if step is None:
                    return
                rows = len(step.table)
                end = (start[0], start[1] + rows) if step.state is None else (step.state, 0)
                block, start = Block(step.table, start, end, step.counts, step.ends_pass), end
                if watch:
                    watch.see(block)
                if skip > rows:
                    skip -= rows
                elif skip:
                    rest, skip = block.tail(skip), 0
                    yield rest
                else:
                    yield block
        finally:
            if hasattr(steps, "close"):
                steps.close()

    # What is known without reading.

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return ()

    @property
    def level(self) -> Level:
        return "examples"

    @property
    def kinds(self) -> Kinds | None:
        """The columns, when known. They let a wrong recipe fail where it is written."""
        return None

    @property
    def length(self) -> int | None:
        return None

    @property
    def endless(self) -> bool:
        return False

    @property
    def chunks(self) -> range | None:
        """The source's chunks, if the output is just that of each chunk in turn."""
        return None

    @property
    def fills(self) -> Mapping[str, Any]:
        """The `pad_values` given so far, which rows of padding added later must have too."""
        return {name: fill for stage in self.inputs for name, fill in stage.fills.items()}

    @property
    def makes_windows(self) -> bool:
        """Whether each block is a whole window, with borders that follow from the recipe."""
        return False

    def slice(self, start: int, stop: int) -> Table | None:
        """The outputs in a range that lies within `length`, if they can be reached directly."""
        return None

    def built(self, workers: Workers) -> Stage:
        """For a stage that stores its output, the source that reads it. Otherwise this stage."""
        return self

    def present(self, row: dict[str, Any]) -> Any:
        """An output, or a spec, in the form that users see. Inside, columns are always flat."""
        return self.inputs[0].present(row) if self.inputs else row

    def outputs(self, table: Table) -> Iterator[Any]:
        """The rows of one of this stage's tables, as users see them."""
        rows = table.gather().rows()
        return map(self.present, rows) if self._presents else rows

    @cached_property
    def _presents(self) -> bool:
        return any(type(stage).present is not Stage.present for stage in self.lineage())

    def lineage(self) -> Iterator[Stage]:
        """Every stage of the recipe, sources first and this one last."""
        for stage in self.inputs:
            yield from stage.lineage()
        yield self

    def parameters(self) -> dict[str, Any]:
        """What decides the output, apart from `inputs` and `functions`, in JSON's types."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if not f.metadata}
        return {
            name: value.identity() if hasattr(value, "identity") else value
            for name, value in values.items()
            if not isinstance(value, Stage) and not callable(value)
        }

    def state_parameters(self, later: Sequence[Stage]) -> dict[str, Any]:
        """The parameters that saved state depends on, given the stages after this one."""
        return self.parameters()

    def functions(self) -> list[Callable[..., Any]]:
        """The user's code that this stage runs."""
        return [value for f in fields(self) if callable(value := getattr(self, f.name))]

    def refreshed(self) -> Stage:
        """This recipe on its files as they are now. Every new iterator starts with it."""
        changes = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if hasattr(value, "refreshed") and (fresh := value.refreshed()) is not value:
                changes[field.name] = fresh
        return replace(self, **changes) if changes else self

    def recipe(self) -> list[str]:
        """The calls that made this stage, from the source on."""
        return [repr(self)]

    def __repr__(self) -> str:
        shown = [getattr(f, "__name__", type(f).__name__) for f in self.functions()]
        for field in fields(self):
            value = getattr(self, field.name)
            hidden = not field.repr or isinstance(value, Stage) or callable(value)
            if not hidden and value != field.default and value != {}:
                shown.append(f"{field.name}={value!r}")
        return f"{self.name}({', '.join(shown)})"

    # For subclasses.

    def seed_for(self, seed: int, *salts: int) -> int:
        """A seed that two stages of one kind do not share, and that other stages do not move."""
        rank = sum(stage.name == self.name for stage in self.lineage())
        name = int.from_bytes(self.name.encode()[:8], "little")
        return int(scramble(np.array(seed % 2**64, np.uint64), name, rank, *salts)[0])

    def row_seeds(self, seed: int, table: Table) -> np.ndarray:
        """A uint64 for each row that depends on the seed, this stage, the pass and the example."""
        return scramble(np.full(len(table), self.seed_for(seed), np.uint64), *table.keys.T)

    def locate(self, key: np.ndarray) -> str:
        """Where the example with this key lies, such as "train.tsv, line 7"."""
        return self.inputs[0].locate(key)

    def bad_row(self, table: Table, row: int, cause: str) -> DataError:
        return DataError(f"{self.locate(table.take(slice(row, row + 1)).keys[0])}: {cause}")

    def spec(self) -> dict[str, Spec]:
        """Reads as far as the first output."""
        with Workers() as workers, closing(self.open(Request(workers))) as blocks:
            table = next((block.table for block in blocks if len(block.table)), None)
        if table is None:
            raise DataError("the dataset is empty, so its columns have no known dtypes or shapes")
        if self.level != "batches" or not isinstance(table, Columns):
            return table.spec()
        given = [spec for stage in self.inputs for spec in stage.spec().values()]
        return spec_of_batches(list(table.rows()), given)


@dataclass(frozen=True, eq=False, repr=False)
class Transform(Stage):
    """A stage with one input."""

    upstream: Stage

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return (self.upstream,)

    @property
    def level(self) -> Level:
        return self.upstream.level

    @property
    def kinds(self) -> Kinds | None:
        return self.upstream.kinds

    @property
    def endless(self) -> bool:
        return self.upstream.endless

    def recipe(self) -> list[str]:
        return [*self.upstream.recipe(), repr(self)]


class _IdleWatch:
    """Turns an endless search for an example that passes the filters into an error."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._passes, self._filtered = stage, 0, Counter[str]()

    def see(self, block: Block) -> None:
        if len(block.table):
            self._passes, self._filtered = 0, Counter()
            return
        self._filtered.update(filtered := filtered_counts(block.counts))
        # `batch` and `mix` run on over the end of a pass, but its count comes through.
        counted = any(count and key.startswith("passes") for key, count in block.counts.items())
        self._passes += block.ends_pass or (counted and bool(filtered))
        # A random filter on a tiny input may leave many passes empty by chance.
        if self._passes >= 1000 or (self._passes >= 3 and self._filtered.total() > 1_000_000):
            cause = f": every example is filtered out ({', '.join(self._filtered)})"
            raise DataError(
                f"{self._stage.name} gets nothing from pass after pass of an endless dataset"
                + (cause if self._filtered else "")
            )


def filtered_counts(counts: Counts) -> dict[str, int]:
    """The counts of filtered examples, by reason."""
    parts = ((key.partition("/"), count) for key, count in counts.items())
    return {reason: count for (group, _, reason), count in parts if group == "filtered" and count}
