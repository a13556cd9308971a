"""Every stage that generated recipes draw on, each with its oracle in plain Python.

An oracle says what a stage must make of the outputs of the recipe before it. Each prefix of a
recipe is checked in turn, starting from the source's known examples, so the whole recipe is.

To add a stage, write a subclass of `Stage`. `Select` is a short one to start from.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from promises import functions
from promises.outputs import contents, flat, require, require_same
from promises.recipes import (
    LONGEST,
    MOST_BRANCHINGS,
    NUMBERS_A_SOURCE,
    STRETCH,
    Recipe,
    Source,
    word_tokenizer,
)

import pipeline

STAGES = []


class Stage:
    """A subclass is a frozen dataclass of the stage's parameters.

    In the methods, `recipe` is the recipe before this stage and `work` is the `Workspace`.
    `before` and `after` are lists of outputs, and an output is a tuple of `Example`s.
    """

    weight = 2  # How often it is drawn.

    def __init_subclass__(cls):
        STAGES.append(dataclass(frozen=True)(cls))

    @classmethod
    def draw(cls, rng):
        return cls()

    def fits(self, facts):
        """Whether the stage is legal after a recipe with these `Facts`."""
        return True

    def changes(self, facts, recipe):
        """The facts that differ after this stage."""
        return {}

    def apply(self, dataset, recipe, work):
        raise NotImplementedError

    def expected(self, before, recipe):
        """The outputs, in order. A stage that has a choice overrides `check` instead."""
        return before

    def check(self, before, after, recipe, work):
        _require_outputs(after, self.expected(before, recipe), recipe.facts)


def _require_outputs(after, expected, facts):
    if facts.endless:  # Both are cut short, and the last expected output may be incomplete.
        common = max(0, min(len(after), len(expected) - 1))
        require(after or not common, "an endless recipe goes on")
        after, expected = after[:common], expected[:common]
    require_same(after, expected, "gives the expected outputs")


def _require_examples(after, expected, some_dropped=False):
    found, expected = Counter(flat(after)), Counter(expected)
    require_same(found, expected & found if some_dropped else expected, "keeps the examples")


def _each(outputs, change):
    return [tuple(map(change, output)) for output in outputs]


def _cut_by_place(facts):
    """The changes for a stage that keeps an output for its place or for its neighbours."""
    return {
        "cuts": facts.cuts + 1,
        "same_members": facts.same_members and facts.same_order,
        "loose_members": facts.loose_members or facts.loose_rows,
    }


def _seed(rng):
    return rng.randrange(3)


# Row by row.


class Map(Stage):
    threads: int | None = None
    blocks: bool = False

    @classmethod
    def draw(cls, rng):
        return cls(rng.choice([None, None, None, 2]), rng.random() < 0.4)

    def fits(self, facts):
        return not (self.blocks and facts.level == "rows")

    def apply(self, dataset, recipe, work):
        function = partial(functions.with_double, recipe.new_column("double"))
        return (dataset.map_blocks if self.blocks else dataset.map)(function, threads=self.threads)

    def expected(self, before, recipe):
        return _each(before, lambda each: each.with_column(recipe.new_column("double"), 2 * each.x))


class SeededMap(Stage):
    seed: int = 0
    blocks: bool = False

    @classmethod
    def draw(cls, rng):
        return cls(_seed(rng), rng.random() < 0.3)

    def fits(self, facts):
        return not (self.blocks and facts.level == "rows")

    def changes(self, facts, recipe):
        return {"draws": (*facts.draws, recipe.new_column("draw"))}

    def apply(self, dataset, recipe, work):
        function = partial(functions.with_draw, recipe.new_column("draw"))
        return (dataset.map_blocks if self.blocks else dataset.map)(function, seed=self.seed)


class MapBlocksOfRows(Stage):
    weight = 1

    def fits(self, facts):
        return facts.level == "rows"

    def apply(self, dataset, recipe, work):
        return dataset.map_blocks(functions.unchanged)


class DropMarks(Stage):
    """A function that keeps only what a model takes. A later `shard` may refuse to pad it."""

    def fits(self, facts):
        return facts.level == "batches" and not (facts.packed or facts.padded)

    def changes(self, facts, recipe):
        return {"unmarked": True, "draws": ()}

    def apply(self, dataset, recipe, work):
        return dataset.map(partial(functions.only, ("x", recipe.facts.column)))

    def expected(self, before, recipe):
        return _each(before, lambda each: each._replace(columns=()))


class Filter(Stage):
    divisor: int
    blocks: bool = False

    @classmethod
    def draw(cls, rng):
        return cls(rng.randint(2, 5), rng.random() < 0.3)

    def fits(self, facts):
        return not facts.endless and (facts.level == "examples" or not self.blocks)

    def changes(self, facts, recipe):
        changes = {"filtered": True, "draws_by_block": facts.draws_by_block or self.blocks}
        return changes | ({} if facts.level == "examples" else _cut_by_place(facts))

    def apply(self, dataset, recipe, work):
        if self.blocks:
            return dataset.map_blocks(partial(functions.indivisible_rows, self.divisor))
        return dataset.filter(partial(functions.indivisible, self.divisor))

    def expected(self, before, recipe):
        return [output for output in before if sum(each.x for each in output) % self.divisor]


class SeededFilter(Stage):
    weight = 1
    seed: int = 0

    @classmethod
    def draw(cls, rng):
        return cls(_seed(rng))

    def fits(self, facts):
        # Draws that go by the block differ from recipe to recipe, so no other can be the oracle.
        return not facts.endless and not facts.draws_by_block

    def changes(self, facts, recipe):
        return _cut_by_place(facts) | {"filtered": True, "same_members": False, "same_order": False}

    def apply(self, dataset, recipe, work):
        return dataset.filter(functions.lucky, seed=self.seed)

    def check(self, before, after, recipe, work):
        rest = iter(before)
        require(all(output in rest for output in after), "keeps some outputs, in order")
        require(len(before) < 60 or 0 < len(after) < len(before), "draws for each output")


class Select(Stage):
    weight = 1

    def fits(self, facts):
        return not facts.unmarked

    def changes(self, facts, recipe):
        return {"draws": ()}

    def apply(self, dataset, recipe, work):
        facts = recipe.facts
        has_segments = facts.tokenized and facts.level != "examples"
        return dataset.select("x", facts.column, [f"{facts.column}_segment_ids"] * has_segments)

    def expected(self, before, recipe):
        return _each(before, lambda each: each._replace(columns=()))


class Rename(Stage):
    weight = 1

    def changes(self, facts, recipe):
        return {"column": "ids" if facts.column == "text" else "text"}

    def apply(self, dataset, recipe, work):
        return dataset.rename({recipe.facts.column: recipe.then(self).facts.column})


class Enumerate(Stage):
    def apply(self, dataset, recipe, work):
        stem = "index" if recipe.facts.level == "examples" else "step"
        return dataset.enumerate(recipe.new_column(stem))

    def check(self, before, after, recipe, work):
        if recipe.facts.level == "examples":
            name = recipe.new_column("index")
            before = [(each.with_column(name, i),) for i, each in enumerate(flat(before))]
        else:
            steps = [
                int(each[recipe.new_column("step")]) for each in work.delivered(recipe.then(self))
            ]
            require_same(steps, list(range(len(after))), "numbers the outputs")
        _require_outputs(after, before, recipe.facts)


class Tokenize(Stage):
    weight = 8

    def fits(self, facts):
        return facts.level == "examples" and not facts.tokenized

    def changes(self, facts, recipe):
        return {"tokenized": True}

    def apply(self, dataset, recipe, work):
        return dataset.tokenize(word_tokenizer(), eos=False)


# Order.


class Shuffle(Stage):
    weight = 6
    seed: int = 0
    buffer_size: int | None = None

    @classmethod
    def draw(cls, rng):
        return cls(_seed(rng), rng.choice([None, None, None, 1, 4, 100]))

    def changes(self, facts, recipe):
        return {"shuffled": True, "same_order": False}

    def apply(self, dataset, recipe, work):
        return dataset.shuffle(seed=self.seed, buffer_size=self.buffer_size)

    def check(self, before, after, recipe, work):
        facts = recipe.facts
        if facts.endless or facts.loose_members:
            return
        _require_examples(after, flat(before))
        if not facts.loose_rows:
            require_same(Counter(after), Counter(before), "keeps each output whole")
        if self.buffer_size is None and len(set(before)) > 20:
            require(after != before, "changes the order")


class Repeat(Stage):
    weight = 5
    count: int | None = None

    @classmethod
    def draw(cls, rng):
        return cls(rng.choice([None] * 5 + [2] * 8 + [3] * 4 + [1] * 2 + [0]))

    def fits(self, facts):
        return not facts.endless and (self.count is not None or not facts.filtered)

    def changes(self, facts, recipe):
        return {
            "endless": self.count is None,
            "loose_members": facts.loose_members or (facts.loose_rows and not facts.same_members),
        }

    def apply(self, dataset, recipe, work):
        return dataset.repeat(self.count)

    def check(self, before, after, recipe, work):
        facts, endless = recipe.facts, self.count is None
        if facts.same_order:
            expected = (before * STRETCH)[:STRETCH] if endless else before * self.count
            require_same(after, expected, "repeats the outputs")
        elif endless:
            twice = work.outputs(recipe.then(Repeat(2)))[:STRETCH]
            require_same(after[: len(twice)], twice, "starts as a finite repeat does")
        elif self.count:
            require_same(after[: len(before)], before, "starts with the first pass")
            if facts.same_members:
                expected = contents(before * self.count)
                require_same(contents(after), expected, "has the same examples in each pass")


class Cut(Stage):
    """`take`, or `skip`."""

    weight = 5
    takes: bool
    count: int

    @classmethod
    def draw(cls, rng):
        return cls(rng.random() < 0.5, rng.randint(0, rng.choice([3, 3, 10, 25])))

    def changes(self, facts, recipe):
        if facts.endless:
            return _cut_by_place(facts) | {"endless": not self.takes}
        # After a shuffle each pass has a new order, even if a snapshot stands in between.
        changes = {"cuts": facts.cuts + 1, "same_order": facts.same_order and not facts.shuffled}
        return changes | {"same_members": True, "loose_members": False}

    def apply(self, dataset, recipe, work):
        return dataset.take(self.count) if self.takes else dataset.skip(self.count)

    def expected(self, before, recipe):
        return before[: self.count] if self.takes else before[self.count :]

    def check(self, before, after, recipe, work):
        if recipe.facts.endless or not recipe.facts.shuffled:
            super().check(before, after, recipe, work)
            return
        other = work.outputs(recipe.then(replace(self, takes=not self.takes)))
        taken, skipped = (after, other) if self.takes else (other, after)
        require(len(taken) == min(self.count, len(before)), "takes so many", len(taken))
        require_same(contents(taken + skipped), contents(before), "take and skip partition")
        self._check_other_ways_to_the_split(after, recipe, work)

    def _check_other_ways_to_the_split(self, after, recipe, work):
        """The members depend only on the seed and on the examples' order in the source."""
        neutral = (Map, SeededMap, Select, Rename, Enumerate, Tokenize, Snapshot)
        *filters, last = [stage for stage in recipe.stages if not isinstance(stage, neutral)]
        if not isinstance(last, Shuffle) or last.buffer_size:
            return
        if not all(isinstance(stage, Filter) for stage in filters):
            return
        size, part = recipe.source.size, recipe.source.part
        ways = [Recipe(Source(kind, size, part=part)) for kind in Source.KINDS]
        ways += [ways[1].then(Tokenize()), ways[1].then(Tokenize(), Snapshot())]
        for way in ways:
            found = contents(work.outputs(way.then(*filters, last, self)))
            require_same(found, contents(after), "a split is the same however the data is read")


class Mix(Stage):
    weight = 3
    size: int
    weights: tuple = (1, 1)
    seed: int = 0
    by: str = "examples"
    stop: str = "all"
    repeat_other: bool = False
    source_column: bool = False

    @classmethod
    def draw(cls, rng):
        return cls(
            rng.randint(1, 12),
            rng.choice([(1, 1), (3, 1), (1, 4)]),
            _seed(rng),
            rng.choice(["examples", "examples", "tokens"]),
            rng.choice(["all", "all", "first"]),
            rng.random() < 0.15,
            rng.random() < 0.3,
        )

    def fits(self, facts):
        return (
            facts.branchings < MOST_BRANCHINGS
            and (self.by == "examples" or (facts.tokenized and not facts.unmarked))
            and (not self.repeat_other or Repeat().fits(facts))
            and (not self.source_column or facts.level == "examples")
        )

    def changes(self, facts, recipe):
        changes = {"branchings": facts.branchings + 1, "same_order": False}
        if self.stop == "all":
            return changes | {"endless": facts.endless or self.repeat_other}
        return changes | {"cuts": facts.cuts + 1, "same_members": False, "loose_members": True}

    def _other(self, recipe):
        return recipe.branch(self.size).then(*[Repeat()] * self.repeat_other)

    def apply(self, dataset, recipe, work):
        return pipeline.mix(
            [dataset, work.dataset(self._other(recipe))],
            self.weights,
            seed=self.seed,
            by=self.by,
            stop=self.stop,
            source_column=recipe.new_column("source") if self.source_column else None,
        )

    def check(self, before, after, recipe, work):
        other, whole = self._other(recipe), []
        for index, branch in enumerate([recipe, other]):
            expected = flat(work.outputs(branch))
            if self.source_column:
                expected = [e.with_column(recipe.new_column("source"), index) for e in expected]
            bit = 2**recipe.facts.branchings  # It tells the two branches' numbers apart.
            found = [
                each for each in flat(after) if bool(each.x // NUMBERS_A_SOURCE & bit) == index
            ]
            whole.append(len(found) == len(expected))
            if branch.facts.endless:
                found = found[: len(expected)]
            require_same(found, expected[: len(found)], "keeps each dataset's order")
        if not recipe.then(self).facts.endless and all(map(work.outputs, (recipe, other))):
            require((all if self.stop == "all" else any)(whole), "goes on to the end")


class Snapshot(Stage):
    def fits(self, facts):
        return not facts.endless

    def changes(self, facts, recipe):
        fixed = {"same_order": True, "same_members": True, "draws": ()}
        return fixed | {"loose_rows": False, "loose_members": False}

    def apply(self, dataset, recipe, work):
        return dataset.snapshot(work.snapshots / recipe.new_column(f"{recipe.source.part}-"))


class Shard(Stage):
    weight = 5
    ranks: int
    rank: int
    drop_remainder: bool = False

    @classmethod
    def draw(cls, rng):
        ranks = rng.choice([1, 2, 2, 2, 2, 3, 3, 3, 5, 8])
        return cls(ranks, rng.randrange(ranks), rng.random() < 0.2)

    def fits(self, facts):
        # Under an endless repeat, a rank that is dealt no examples may raise.
        return not (facts.endless and facts.level == "examples" and self.drop_remainder)

    def changes(self, facts, recipe):
        padded = facts.padded or facts.level != "examples"
        filtered = facts.filtered or self.drop_remainder
        fixed = {"loose_rows": False, "loose_members": False}
        return _cut_by_place(facts) | fixed | {"padded": padded, "filtered": filtered}

    def apply(self, dataset, recipe, work):
        return dataset.shard(self.ranks, self.rank, drop_remainder=self.drop_remainder)

    def check(self, before, after, recipe, work):
        facts = recipe.facts
        recipes = [recipe.then(replace(self, rank=rank)) for rank in range(self.ranks)]
        parts = [work.outputs(each) for each in recipes]
        if not facts.endless:
            _require_examples(
                [o for part in parts for o in part], flat(before), self.drop_remainder
            )
        if facts.level != "examples" or self.drop_remainder:
            require(len(set(map(len, parts))) == 1, "takes equal steps", list(map(len, parts)))
        if facts.level == "batches":
            for step in zip(*map(work.delivered, recipes), strict=True):
                shapes = [{name: np.shape(value) for name, value in each.items()} for each in step]
                require(shapes.count(shapes[0]) == self.ranks, "has one shape a step", shapes)
        if facts.level != "examples" and not facts.bucketed:
            dealt = [output for step in zip(*parts, strict=True) for output in step]
            if not facts.endless:
                rounds = (len(before) + (self.ranks - 1) * (not self.drop_remainder)) // self.ranks
                before = (before + [()] * self.ranks)[: rounds * self.ranks]
            _require_outputs(dealt, before, facts)


# Shape.


def _fitted(examples, room, overlong):
    fitted = []
    for each in examples:
        if len(each.tokens) <= room:
            fitted.append(each)
        elif overlong != "drop":
            starts = range(0, len(each.tokens), room) if overlong == "split" else [0]
            fitted += [each._replace(tokens=each.tokens[at : at + room]) for at in starts]
    return fitted


def _can_fit(facts, room, overlong):
    if facts.level != "examples" or not facts.tokenized:
        return False
    return (
        room >= LONGEST
        or overlong in ("truncate", "split")
        or (overlong == "drop" and not facts.endless)
    )


class Pack(Stage):
    weight = 7
    length: int
    strategy: str = "dense"
    overlong: str = "error"
    max_segments: int | None = None

    @classmethod
    def draw(cls, rng):
        length, strategy = rng.randint(3, 16), rng.choice(["dense", "dense", "ordered", "concat"])
        if strategy == "concat":
            return cls(length, strategy)
        overlong = rng.choice(["error", "drop", "truncate", "split"])
        return cls(length, strategy, overlong, rng.choice([None, None, 1, 3]))

    def fits(self, facts):
        return _can_fit(facts, self.length, "split" if self.strategy == "concat" else self.overlong)

    def changes(self, facts, recipe):
        changes = {"level": "rows", "packed": True}
        changes["filtered"] = facts.filtered or self.overlong == "drop"
        if self.strategy == "dense":
            return changes | {"same_order": False, "loose_rows": True}
        return changes

    def apply(self, dataset, recipe, work):
        return dataset.pack(
            {recipe.facts.column: self.length},
            strategy=self.strategy,
            overlong=self.overlong,
            max_segments=self.max_segments,
        )

    def check(self, before, after, recipe, work):
        facts, column = recipe.facts, recipe.facts.column
        for row in work.delivered(recipe.then(self)):
            require(row[column].shape == (self.length,), "rows have their length")
            require(self.max_segments in (None, len(row["x"])), "rows have max_segments slots")
        require(all(after), "no row is empty")
        fitted = _fitted(flat(before), self.length, self.overlong)
        if self.strategy == "concat":
            found, expected = (
                [
                    (token, each.columns)
                    for each in flat(outputs)
                    for token in each.tokens or [each.x]
                ]
                for outputs in (after, before)
            )
            _require_outputs(found, expected, facts)
        elif self.strategy == "ordered":
            _require_outputs(flat(after), fitted, facts)
        elif not facts.endless:
            _require_examples(after, fitted)


class Bucket(Stage):
    weight = 4
    bounds: tuple | None = None
    limit: int | None = None
    max_tokens: int | None = None
    overlong: str = "error"
    pad_to: str = "bound"
    flush_every_n: int = 0
    remainder: str = "keep"

    @classmethod
    def draw(cls, rng):
        bounds = rng.choice([None, (2, 4, 8), (3, 7), (2, 5), (4,)])
        limit = rng.choice([None, rng.randint(1, 4)])
        return cls(
            bounds,
            limit,
            None if limit else rng.randint(8, 24),
            rng.choice(["error", "drop", "truncate", "split"]) if bounds else "error",
            rng.choice(["bound", "longest"]),
            rng.choice([0, 0, 0, 9]),
            rng.choice(["keep", "keep", "keep", "pad", "drop"]),
        )

    @property
    def _room(self):
        return self.bounds[-1] if self.bounds else LONGEST

    def fits(self, facts):
        spins = facts.endless and self.remainder == "drop"
        return _can_fit(facts, self._room, self.overlong) and not spins

    def changes(self, facts, recipe):
        changes = _batching_changes(facts, self.remainder) | {"bucketed": True}
        return changes | ({"filtered": True} if self.overlong == "drop" else {})

    def apply(self, dataset, recipe, work):
        return dataset.bucket(
            self.bounds,
            self.limit,
            max_tokens=self.max_tokens,
            overlong=self.overlong,
            pad_to=self.pad_to,
            flush_every_n=self.flush_every_n,
            drop_remainder=self.remainder == "drop",
            pad_remainder=self.remainder == "pad",
        )

    def check(self, before, after, recipe, work):
        if not recipe.facts.endless:
            fitted = _fitted(flat(before), self._room, self.overlong)
            _require_examples(after, fitted, self.remainder == "drop")
        for batch in work.delivered(recipe.then(self)):
            ids = batch[recipe.facts.column]
            fits = len(ids) <= self.limit if self.limit else ids.size <= self.max_tokens
            require(fits, "keeps to its limit", ids.shape)
        for batch in after if self.bounds else ():
            buckets = {sum(len(each.tokens) > bound for bound in self.bounds) for each in batch}
            require(len(buckets) == 1, "a batch comes from one bucket", batch)


class Batch(Stage):
    weight = 6
    size: int
    remainder: str = "keep"

    @classmethod
    def draw(cls, rng):
        return cls(rng.randint(1, 5), rng.choice(["keep", "keep", "keep", "pad", "drop"]))

    def fits(self, facts):
        return facts.level != "batches"

    def changes(self, facts, recipe):
        return _batching_changes(facts, self.remainder)

    def apply(self, dataset, recipe, work):
        drops, pads = self.remainder == "drop", self.remainder == "pad"
        return dataset.batch(self.size, drop_remainder=drops, pad_remainder=pads)

    def expected(self, before, recipe):
        groups = [before[at : at + self.size] for at in range(0, len(before), self.size)]
        return [tuple(flat(g)) for g in groups if len(g) == self.size or self.remainder != "drop"]

    def check(self, before, after, recipe, work):
        super().check(before, after, recipe, work)
        if self.remainder != "keep":
            heights = {len(batch["x"]) for batch in work.delivered(recipe.then(self))}
            require(heights <= {self.size}, "batches are full", heights)


def _batching_changes(facts, remainder):
    changes = _cut_by_place(facts) | {"filtered": True} if remainder == "drop" else {}
    padded = facts.padded or remainder == "pad"
    return changes | {"level": "batches", "padded": padded, "loose_rows": False}


# Preparing.


class Split(Stage):
    part: str = "a"
    seed: int = 0

    @classmethod
    def draw(cls, rng):
        return cls(rng.choice("ab"), _seed(rng))

    def fits(self, facts):
        return facts.level == "examples" and not facts.endless

    def changes(self, facts, recipe):
        return {"filtered": True}

    def apply(self, dataset, recipe, work):
        # A second split with the same seed would draw afresh, which `expected` could not follow.
        seed = self.seed + 3 * sum(isinstance(each, Split) for each in recipe.stages)
        return dataset.split({"a": 0.7, "b": 0.3}, by="x", seed=seed)[self.part]

    def expected(self, before, recipe):
        """The numbers on their own, in another order and dtype, must fall in the same part."""
        numbers = np.array(sorted({0, *(each.x for each in flat(before))}), np.uint16)
        part = self.apply(pipeline.from_arrays({"x": numbers}), recipe, None)
        members = {int(each["x"]) for each in part.prefetch(threads=0)}
        return [output for output in before if output[0].x in members]


class Deduplicate(Stage):
    divisor: int

    @classmethod
    def draw(cls, rng):
        return cls(rng.choice([2, 7, 13, 1000]))

    def fits(self, facts):
        return facts.level == "examples" and not facts.endless

    def changes(self, facts, recipe):
        return _cut_by_place(facts) | {"loose_members": False}

    def apply(self, dataset, recipe, work):
        name = recipe.new_column("remainder")
        return dataset.map(partial(functions.with_remainder, name, self.divisor)).deduplicate(name)

    def expected(self, before, recipe):
        firsts = {}
        for each in flat(before):
            firsts.setdefault(each.x % self.divisor, each)
        name = recipe.new_column("remainder")
        return [(each.with_column(name, key),) for key, each in firsts.items()]


class FlatMap(Stage):
    threads: int | None = None

    @classmethod
    def draw(cls, rng):
        return cls(rng.choice([None, None, 2]))

    def fits(self, facts):
        return facts.level == "examples" and not facts.endless

    def changes(self, facts, recipe):
        return {"filtered": True, "draws": ()}  # The copies of an example share its draws.

    def apply(self, dataset, recipe, work):
        function = partial(functions.copies, recipe.new_column("copy"))
        return dataset.flat_map(function, threads=self.threads)

    def expected(self, before, recipe):
        name = recipe.new_column("copy")
        return [(each.with_column(name, i),) for each in flat(before) for i in range(each.x % 3)]


class SeededFlatMap(SeededFilter):
    def fits(self, facts):
        return facts.level == "examples" and not facts.endless

    def apply(self, dataset, recipe, work):
        return dataset.flat_map(functions.lucky_copies, seed=self.seed)


class Concatenate(Stage):
    size: int
    repeat_other: bool = False

    @classmethod
    def draw(cls, rng):
        return cls(rng.randint(1, 12), rng.random() < 0.15)

    def fits(self, facts):
        may_repeat = not self.repeat_other or Repeat().fits(facts)
        return facts.branchings < MOST_BRANCHINGS and not facts.endless and may_repeat

    def changes(self, facts, recipe):
        return {"branchings": facts.branchings + 1, "endless": self.repeat_other}

    def _other(self, recipe):
        return recipe.branch(self.size).then(*[Repeat()] * self.repeat_other)

    def apply(self, dataset, recipe, work):
        return pipeline.concatenate([dataset, work.dataset(self._other(recipe))])

    def check(self, before, after, recipe, work):
        _require_outputs(after, before + work.outputs(self._other(recipe)), recipe.then(self).facts)


class Unbatch(Stage):
    weight = 6

    def fits(self, facts):
        # A rank whose every pass is padding would have nothing to give, for ever.
        may_spin = facts.endless and facts.padded
        return facts.level == "batches" and not facts.unmarked and not may_spin

    def changes(self, facts, recipe):
        level = "rows" if facts.packed else "examples"
        return {"level": level, "bucketed": False, "padded": False}

    def apply(self, dataset, recipe, work):
        return dataset.unbatch()

    def check(self, before, after, recipe, work):
        require(all(after), "gives no padding")
        _require_outputs(flat(after), flat(before), recipe.facts)


# Objectives. A function undoes each, so that later oracles still know the tokens. It keeps a sum of
# the noisy ids in a column, by which the checks of threads and resuming see the draws.


class MaskTokens(Stage):
    seed: int = 0

    @classmethod
    def draw(cls, rng):
        return cls(_seed(rng))

    def fits(self, facts):
        return facts.tokenized and facts.level != "batches"

    def apply(self, dataset, recipe, work):
        column, options = recipe.facts.column, {"mlm_probability": 0.5, "mask_id": 3}
        masked = dataset.mask_tokens(word_tokenizer(), column, seed=self.seed, **options)
        return masked.map(partial(functions.unmasked, column, recipe.new_column("draw")))


class CorruptSpans(Stage):
    seed: int = 0

    @classmethod
    def draw(cls, rng):
        return cls(_seed(rng))

    def fits(self, facts):
        return facts.tokenized and facts.level == "examples"

    def apply(self, dataset, recipe, work):
        column, sentinels = recipe.facts.column, (9, 8, 7, 6, 5)
        options = {"noise_density": 0.5, "mean_noise_span_length": 1.5, "sentinel_ids": sentinels}
        noisy = dataset.corrupt_spans(word_tokenizer(), column, seed=self.seed, **options)
        return noisy.map(
            partial(functions.uncorrupted, column, recipe.new_column("draw"), sentinels)
        )


class Repack(Stage):
    """A function of packed rows, and then `pack` again."""

    weight = 6

    def fits(self, facts):
        return facts.level == "rows" and not facts.padded

    def apply(self, dataset, recipe, work):
        rows = dataset.map(functions.unchanged)
        return rows.pack({recipe.facts.column: 20}, strategy="ordered")

    def check(self, before, after, recipe, work):
        _require_outputs(flat(after), flat(before), recipe.facts)


# Stages in the order of a training recipe, each with the chance that it is there.
_USUAL = [
    (SeededFilter, 0.2),
    (SeededMap, 0.3),
    (Tokenize, 1),
    (Snapshot, 0.15),
    (Shuffle, 0.5),
    (Cut, 0.25),
    (Repeat, 0.3),
    (Mix, 0.15),
    (CorruptSpans, 0.1),
    (Pack, 0.6),
    (MaskTokens, 0.1),
    (Repack, 0.15),
    (Bucket, 0.4),
    (Batch, 0.4),
    (Repeat, 0.5),
    (Shard, 0.8),
    (Batch, 0.3),
]


def generated(rng):
    """A legal recipe. Most have their stages in any order, and some in the usual one."""
    recipe = Recipe(Source.draw(rng))
    if rng.random() < 0.3:
        recipe = Recipe(replace(recipe.source, size=rng.randint(8, 30)))
        for kind, chance in _USUAL:
            if rng.random() < chance and (stage := kind.draw(rng)).fits(recipe.facts):
                recipe = recipe.then(stage)
        return recipe
    count = rng.randint(1, 7)
    while len(recipe.stages) < count:
        (kind,) = rng.choices(STAGES, [kind.weight for kind in STAGES])
        if (stage := kind.draw(rng)).fits(recipe.facts):
            recipe = recipe.then(stage)
    return recipe
