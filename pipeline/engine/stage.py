"""The stage: an immutable description of one step of a recipe, which opens at any position."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import numpy as np

from pipeline.columns.hashing import scramble
from pipeline.columns.table import SPAN, Columns, Table
from pipeline.columns.values import Spec, spec_of_batches
from pipeline.engine.block import START, Counts, Cursor, Position, Steps
from pipeline.engine.cursor import blocks_of, never_idle
from pipeline.engine.facts import Facts
from pipeline.engine.fields import counted_fields
from pipeline.engine.threads import Workers
from pipeline.errors import DataError


class Request(NamedTuple):
    """What a stage is asked for. Most stages pass it on to their input as it is."""

    workers: Workers
    epoch: int = 0  # The number of the pass, for the random draws of each example.
    order_epoch: int = 0  # The number of the pass, for shuffling. `take` and `skip` hold it at 0.
    redraw: int = 0  # The number of the pass for all but filters, while `epoch` is held at 0.
    shuffle_seed: int | None = None  # Asks the source for its chunks in a random order.
    chunks: range | None = None  # Asks for only these of `Stage.chunks`.
    sharded: bool = False  # A later `shard` keeps only a part, so values should be copied late.
    # Is told of the rows that resuming skips, because they were delivered before.
    on_skip: Callable[[Table], None] | None = None

    def in_order(self) -> Request:
        return self._replace(shuffle_seed=None)


@dataclass(frozen=True, eq=False, repr=False)
class Stage(ABC):
    """A subclass is a frozen dataclass with a `name`, `describe` and `steps`.

    The other methods have defaults that suit most stages. docs/architecture.md has an example.
    """

    name: ClassVar[str]  # As the user spells it.

    @abstractmethod
    def describe(self) -> Facts:
        """What other stages may know about this one. They read it as `facts`."""

    @abstractmethod
    def steps(self, request: Request, state: Any) -> Steps:
        """The output after `state`, which is None at the start and may have been through JSON.

        Every step carries the state from which a new call would go on, so this may be a generator.
        """

    def advanced(self, state: Any, rows: int) -> Any:
        """The state that lies `rows` rows after `state`, or None if they must be made and skipped.

        `state` is None at the start, and the rows may span any number of steps.
        """
        return None

    def parameters(self) -> dict[str, Any]:
        """What decides the output, apart from the inputs and the functions, in JSON's types."""
        values = {f.name: getattr(self, f.name) for f in counted_fields(self)}
        return {
            name: value.identity() if hasattr(value, "identity") else value
            for name, value in values.items()
            if not isinstance(value, Stage) and not callable(value)
        }

    def functions(self) -> list[Callable[..., Any]]:
        """The user's code that this stage runs."""
        return [value for f in fields(self) if callable(value := getattr(self, f.name))]

    def locate(self, key: np.ndarray) -> str:
        """Where the example with this key lies, such as "train.tsv, line 7"."""
        return self.inputs[0].locate(key)

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return ()

    # These two may have to open files, so they are worked out on demand and are not in `facts`.

    @property
    def length(self) -> int | None:
        """The number of outputs, if it is known without going through them."""
        return self.inputs[0].length if self.facts.keeps_rows else None

    @property
    def chunks(self) -> range | None:
        """The source's chunks, if the output is just what is made of each chunk in turn."""
        return self.inputs[0].chunks if self.facts.by_row else None

    def refreshed(self) -> Stage:
        """This recipe on its files as they are now. Every new iterator starts with it."""
        changes = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if hasattr(value, "refreshed") and (fresh := value.refreshed()) is not value:
                changes[field.name] = fresh
        return replace(self, **changes) if changes else self

    def spec(self) -> dict[str, Spec]:
        """The dtypes and shapes of the first output, which it reads."""
        with Workers() as workers, closing(self.open(Request(workers))) as blocks:
            table = next((block.table for block in blocks if len(block.table)), None)
        if table is None:
            raise DataError("the dataset is empty, so its columns have no known dtypes or shapes")
        if self.facts.level != "batches" or not isinstance(table, Columns):
            return table.spec()
        given = [spec for stage in self.inputs for spec in stage.spec().values()]
        return spec_of_batches(list(table.rows()), given)

    # The rest is for use, and no subclass overrides it.

    @cached_property
    def facts(self) -> Facts:
        return self.describe()

    def open(self, request: Request, position: Position | None = None) -> Cursor:
        """The blocks that follow `position`. Starting and resuming both come through here."""
        start = position or START
        if start[1] and (later := self.advanced(*start[:2])) is not None:
            start = later, 0
        if self.facts.input_order == "needed":
            request = request.in_order()
        steps = self.steps(request, start[0])
        try:
            workers, on_skip = request.workers, request.on_skip
            blocks = blocks_of(
                steps, start, self.name, workers, self.locate, on_skip, self._digest_step()
            )
            yield from never_idle(blocks, self.name) if self.facts.endless else blocks
        finally:
            if hasattr(steps, "close"):
                steps.close()

    def _digest_step(self) -> int:
        """The distance between the rows that a landmark digests, or 0 for none."""
        if self._follows_function():
            return 1
        # Large files are digested only in part. A shuffle's window has lines from all over them.
        return 64 if self.facts.makes_windows and self.facts.level == "examples" else 0

    def _follows_function(self) -> bool:
        """Whether editing a user's function could change which examples the rows hold."""
        if isinstance(self, Storing) and self.stores:
            return False  # Its keys are only row numbers, so its content is compared instead.
        return bool(self.functions()) or any(each._follows_function() for each in self.inputs)

    def lineage(self) -> Iterator[Stage]:
        """Every stage of the recipe, sources first and this one last."""
        for stage in self.inputs:
            yield from stage.lineage()
        yield self

    def seed_for(self, seed: int, *salts: int) -> int:
        """A seed that two stages of one kind do not share, and that other stages do not move."""
        rank = sum(stage.name == self.name for stage in self.lineage())
        name = int.from_bytes(self.name.encode()[:8], "little")
        return int(scramble(np.array(seed % 2**64, np.uint64), name, rank, *salts)[0])

    def row_seeds(self, seed: int, table: Table) -> np.ndarray:
        """A uint64 for each row that depends on the seed, this stage, the pass and the example."""
        return scramble(np.full(len(table), self.seed_for(seed), np.uint64), *table.keys.T[:SPAN])

    def bad_row(self, table: Table, row: int, cause: str) -> DataError:
        return DataError(f"{self.locate(table.take(slice(row, row + 1)).keys[0])}: {cause}")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "facts"}

    def __repr__(self) -> str:
        shown = [getattr(f, "__name__", type(f).__name__) for f in self.functions()]
        for field in fields(self):
            value = getattr(self, field.name)
            hidden = not field.repr or isinstance(value, Stage) or callable(value)
            if not hidden and value != field.default and value != {}:
                shown.append(f"{field.name}={value!r}")
        return f"{self.name}({', '.join(shown)})"


@dataclass(frozen=True, eq=False, repr=False)
class Transform(Stage):
    """A stage with one input."""

    upstream: Stage

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return (self.upstream,)

    def describe(self) -> Facts:
        return self.upstream.facts.inherited()


@runtime_checkable
class Indexable(Protocol):
    """A stage that may be able to reach any of its outputs directly."""

    def slice(self, start: int, stop: int) -> Table | None:
        """The outputs in a range that lies within `length`, or None if it cannot reach them."""


class Storing(ABC):
    """A stage that may keep its output on disk."""

    @property
    @abstractmethod
    def stores(self) -> bool:
        """False if it is set to pass its input through."""

    @property
    @abstractmethod
    def written_so_far(self) -> dict[int, str]:
        """While it is being written, a digest of the rows so far, under their number."""

    @abstractmethod
    def reading_as_source(self, workers: Workers) -> Stage:
        """This stage, written now if need be, so that it has chunks and keys as a source has."""

    @abstractmethod
    def as_source(self, workers: Workers | None) -> Stage | None:
        """The source that reads what it stored, which `workers` write first if need be.

        It is None if nothing is stored, or nothing yet and there are no `workers`.
        """


@runtime_checkable
class Settling(Protocol):
    """A stage that decides something once, from its first rows, such as its columns' dtypes."""

    @property
    def settled(self) -> dict[str, Any]:
        """The decisions, in JSON's types. The iterator saves and restores them with its state."""


class Evidence(NamedTuple):
    """What a snapshot that release 0.3.0 wrote tells about one of the stages above it."""

    counts: Counts
    stored: Callable[[], Iterator[Columns]]
    later: tuple[Stage, ...]  # The stages between that one and the snapshot.


@runtime_checkable
class Revised(Protocol):
    """A stage that treats some data in another way than it did in release 0.3.0."""

    def unrevised(self) -> Stage:
        """The stage as 0.3.0 ran it, for a run that began then, or `self` if that is the same."""

    def has_changed(self, evidence: Evidence) -> bool:
        """Whether it met such data when the snapshot was written. In doubt, it says True."""


def tables_from(stage: Stage) -> Iterator[Columns]:
    """The output of one pass, for a check that needs no position."""
    with Workers() as workers, closing(stage.open(Request(workers))) as blocks:
        yield from (block.table.gather() for block in blocks if len(block.table))


def slice_of(stage: Stage, start: int, stop: int) -> Table | None:
    return stage.slice(start, stop) if isinstance(stage, Indexable) else None


def outputs_of(stage: Stage, table: Table) -> list[Any]:
    """The rows of one of the stage's tables, as users see them. Inside, columns are always flat."""
    rows, present = table.gather().rows(), stage.facts.present
    return list(map(present, rows) if present else rows)


def with_inputs(stage: Stage, inputs: Sequence[Stage]) -> Stage:
    """The stage, reading from other inputs. One that has several keeps them in `sources`."""
    if tuple(inputs) == stage.inputs:
        return stage
    changes: dict[str, Any] = (
        {"upstream": inputs[0]} if isinstance(stage, Transform) else {"sources": tuple(inputs)}
    )
    return replace(stage, **changes)
