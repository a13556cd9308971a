"""What a manifest tells of its snapshot, for `read_snapshot` and `pipeline snapshot describe`."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from pipeline.columns import Ragged
from pipeline.columns.table import Columns
from pipeline.engine.block import add_counts
from pipeline.snapshot.fingerprint.recipe import Recipe
from pipeline.snapshot.format.manifest import Manifest
from pipeline.snapshot.source import Stored
from pipeline.snapshot.store.catalog import MOST_LISTED_INPUTS
from pipeline.sources.samples import RunningDigest, digest_of_parts
from pipeline.tokenizers.base import Tokenizer


def about_recipe(recipe: Recipe, run: str) -> dict[str, Any]:
    parts, layout = recipe.parts, recipe.stage.facts.layout
    sources = [stage.manifest.about for stage in parts.stages if isinstance(stage, Stored)]
    tokenizers = [each for about in sources for each in about.get("tokenizers", ())]
    tokenizers += map(_described, parts.tokenizers)
    return {
        "run": run,
        "created": time.time(),
        "name": recipe.name,
        "recipe": recipe.outline(),
        "stages": [stage.name for stage in recipe.stage.lineage()],
        "padded": layout.padded_batches or layout.has_fillers,
        "fills": {name: np.asarray(fill).tolist() for name, fill in layout.fills.items()},
        "inputs": [file.path for file in parts.files[:MOST_LISTED_INPUTS]],
        "tokenizers": list({repr(each): each for each in tokenizers}.values()),
    }


def _described(tokenizer: Any) -> dict[str, Any]:
    if isinstance(tokenizer, Tokenizer):
        size, suffix = getattr(tokenizer, "vocab_size", None), "_id"
        vocabulary = tokenizer.identity().get("vocabulary", "")
    else:
        size, suffix, vocabulary = len(tokenizer), "_token_id", tokenizer.name_or_path
    numbers = {f"{n}_id": getattr(tokenizer, n + suffix) for n in ("pad", "bos", "eos", "unk")}
    numbers["vocab_size"] = size
    return {
        "class": type(tokenizer).__name__.lstrip("_"),
        "vocabulary": str(vocabulary),
        **{name: None if number is None else int(number) for name, number in numbers.items()},
    }


class Tally:
    """What a writer notes of the rows that pass through it."""

    def __init__(self) -> None:
        self.tokens, self.digest = Counter[str](), RunningDigest()

    def add(self, table: Columns) -> None:
        self.tokens.update(_tokens_in(table))
        self.digest.add(table)

    def about(self) -> dict[str, Any]:
        return {"tokens": dict(self.tokens), "digests": {"rows": self.digest.text}}


def about_parts(parts: Sequence[Manifest]) -> dict[str, Any]:
    """`Tally.about` for a snapshot that was built in parts."""
    tokens = add_counts(*(part.about["tokens"] for part in parts))
    digest = digest_of_parts(part.about["digests"]["rows"].encode() for part in parts)
    return {"tokens": dict(tokens), "digests": {"parts": digest}}


def _tokens_in(table: Columns) -> Counter[str]:
    """The tokens in each column of integer sequences, or of packed rows without their padding."""
    columns, tokens = table.columns, Counter[str]()
    for name, column in columns.items():
        segments: Any = columns.get(f"{name}_segment_ids")
        if segments is not None:
            is_flat = isinstance(segments, np.ndarray) and segments.dtype != object
            arrays: Any = [segments] if is_flat else segments
            tokens[name] = int(sum(np.count_nonzero(array) for array in arrays))
        elif table.kinds[name] == "sequence" and column.dtype.kind in "iu":
            tokens[name] = int(cast(Ragged, column).lengths.sum())
    return tokens
