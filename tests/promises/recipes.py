"""A recipe as plain data, and the workspace that turns it into a dataset and runs it."""

import gzip
import random
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
from promises import functions
from promises.outputs import Example, examples_in

import pipeline

LONGEST = 7  # No example has more tokens.
STRETCH = 20  # So many outputs of an endless recipe are looked at.
MOST_BRANCHINGS = 3
NUMBERS_A_SOURCE = 100


@dataclass(frozen=True)
class Facts:
    """What follows from a recipe's text. It decides which stages are legal, and what they owe."""

    tokenized: bool
    column: str = "text"
    level: str = "examples"
    packed: bool = False
    bucketed: bool = False
    padded: bool = False  # Some rows or batches may be padding.
    unmarked: bool = False  # A function has dropped the segment ids and the mask.
    endless: bool = False
    filtered: bool = False  # A pass may be filtered to nothing, and an endless repeat then spins.
    shuffled: bool = False
    same_order: bool = True  # Every pass has the same order.
    same_members: bool = True  # Every pass has the same examples.
    loose_rows: bool = False  # A later shuffle may change which examples share a row.
    loose_members: bool = False  # A later shuffle may change which examples there are.
    cuts: int = 0  # The stages so far that drop an output for its place, not for its content.
    draws_by_block: bool = False  # A `map_blocks` has dropped rows.
    branchings: int = 0
    draws: tuple = ()  # The columns of random draws that must be new in each pass.


@dataclass(frozen=True)
class Source:
    kind: str
    size: int
    files: int = 1
    tokenized: bool = False
    part: int = 0  # Each branch of a mixture has its own part of the numbers.

    KINDS = ("arrays", "text", "gzip", "generator")

    @classmethod
    def draw(cls, rng):
        kind = rng.choice(cls.KINDS)
        size = rng.randint(1, rng.choice([5, 12, 12, 20, 20, 50]))
        if kind in ("text", "gzip"):
            return cls(kind, size, files=rng.choice([1, 1, 1, 1, 2, 2, 3, 4, 18]))
        return cls(kind, size, tokenized=rng.random() < 0.7)

    def examples(self):
        first, rng = 1 + self.part * NUMBERS_A_SOURCE, random.Random(self.part)
        lengths = {x: int(rng.random() * (LONGEST + 1)) for x in range(first, first + self.size)}
        return [Example(x, tuple(range(10 * x, 10 * x + n))) for x, n in lengths.items()]

    def dataset(self, folder):
        numbers = [each.x for each in self.examples()]
        sequences = [each.tokens for each in self.examples()]
        if not self.tokenized:
            sequences = [" ".join(f"w{token}" for token in tokens) for tokens in sequences]
        if self.kind == "generator":
            examples = partial(functions.examples, numbers, sequences, self.tokenized)
            return pipeline.from_iterable(examples)
        if self.kind == "arrays":
            if self.tokenized:
                values = np.array([token for tokens in sequences for token in tokens], np.int32)
                sequences = pipeline.Ragged(values, np.cumsum([0, *map(len, sequences)]))
            return pipeline.from_arrays({"x": np.array(numbers), "text": sequences})
        lines = [f"{x}\t{text}\n" for x, text in zip(numbers, sequences, strict=True)]
        paths = []
        for i in range(self.files):
            data = "".join(lines[self.size * i // self.files : self.size * (i + 1) // self.files])
            name = f"{self.part}-{self.size}-{i}-of-{self.files}.tsv"
            paths.append(folder / (f"{name}.gz" if self.kind == "gzip" else name))
            compress = partial(gzip.compress, mtime=0) if self.kind == "gzip" else bytes
            paths[-1].write_bytes(compress(data.encode()))
        return pipeline.read_tsv(paths, ["x", "text"], dtypes={"x": int}, header=False)


@dataclass(frozen=True)
class Recipe:
    source: Source
    stages: tuple = ()

    def __str__(self):
        return " | ".join(map(_without_defaults, (self.source, *self.stages)))

    def then(self, *stages):
        return Recipe(self.source, (*self.stages, *stages))

    def prefix(self, count):
        return Recipe(self.source, self.stages[:count])

    def with_stage(self, at, *stages):
        """The recipe with these stages, or none, in place of the one at that index."""
        return self.prefix(at).then(*stages, *self.stages[at + 1 :])

    def branch(self, size):
        """The same stages on other examples, which gives a second dataset with the same columns."""
        part = self.source.part + 2**self.facts.branchings
        return Recipe(replace(self.source, size=size, part=part), self.stages)

    def new_column(self, stem):
        return f"{stem}{len(self.stages)}"

    @property
    def facts(self):
        """The facts after the last stage, or None if some stage is not legal where it stands."""
        return _facts_of(self)


@lru_cache(1000)
def _facts_of(recipe):
    if not recipe.stages:
        return Facts(recipe.source.tokenized)
    before, stage = recipe.prefix(-1), recipe.stages[-1]
    if before.facts is None or not stage.fits(before.facts):
        return None
    return replace(before.facts, **stage.changes(before.facts, before))


def _without_defaults(stage):
    given = (f"{k}={v!r}" for k, v in vars(stage).items() if getattr(type(stage), k, ...) != v)
    return f"{type(stage).__name__}({', '.join(given)})"


class Workspace:
    """Builds and runs recipes in a folder, and remembers what they delivered."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.snapshots = self.folder / "snapshots"
        self.source = cache(lambda source: source.dataset(self.folder))
        self.dataset = cache(self._dataset)
        self.delivered = cache(self._delivered)
        self.outputs = cache(self._outputs)

    def forget_snapshots(self):
        """Datasets that are built from now on have to write their snapshots again."""
        self.snapshots = Path(mkdtemp(dir=self.folder))
        self.dataset.cache_clear()

    def _dataset(self, recipe):
        if not recipe.stages:
            return self.source(recipe.source).prefetch(threads=0)
        before = recipe.prefix(-1)
        return recipe.stages[-1].apply(self.dataset(before), before, self)

    def _delivered(self, recipe):
        with iter(self.dataset(recipe)) as iterator:
            return list(islice(iterator, STRETCH if recipe.facts.endless else None))

    def _outputs(self, recipe):
        return [examples_in(output, recipe.facts) for output in self.delivered(recipe)]


@cache
def word_tokenizer():
    """A tokenizer that turns the word `w123` into the id 123."""
    count = 10 * NUMBERS_A_SOURCE * 2**MOST_BRANCHINGS
    words = ["<unk>", "<s>", "</s>", *(f"w{token}" for token in range(3, count))]
    with TemporaryDirectory() as folder:
        path = Path(folder) / "words.txt"
        path.write_text("".join(f"{word}\n" for word in words))
        return pipeline.VocabFileTokenizer(path, load_token_ids_from_vocab=False)
