"""What the outputs held: the counts of `stats["delivered"]`, and `origins`."""

import re
from typing import Any

import numpy as np

from pipeline.columns.layout.members import BEGUN, TOKENS
from pipeline.columns.table import SOURCE
from pipeline.engine.block import NO_COUNTS, Counts
from pipeline.engine.stage import Stage
from pipeline.planner.walking import stores
from pipeline.stages.order.combining import Combining
from pipeline.stages.order.mix import Mix

# The forms in which `Stage.locate` names a place.
_PLACE = re.compile(
    r"(?P<stored>the snapshot in )?(?P<path>.*), (?:the \w+ at )?(?P<unit>\w+) (?P<number>\d+)",
    re.DOTALL,
)


def last_mixture(stage: Stage) -> Mix | None:
    """The mixture whose sources the keys of this stage's examples tell apart, if there is one."""
    stage = _keyed_by(stage)
    return stage if isinstance(stage, Mix) else None


def _keyed_by(stage: Stage) -> Stage:
    while len(stage.inputs) == 1 and not (stores(stage) or isinstance(stage, Mix)):
        stage = stage.inputs[0]
    return stage


def delivered_counts(records: np.ndarray, mixture: Mix | None) -> Counts:
    """The examples and tokens in these records, in all and for each source."""
    if not len(records):
        return NO_COUNTS
    counts, columns = {}, {"examples": records[:, BEGUN], "tokens": records[:, TOKENS]}
    for name, column in columns.items():
        counts[f"delivered/{name}"] = int(column.sum())
        if mixture is not None:
            totals = np.bincount(records[:, SOURCE] % len(mixture.sources), column)
            for source in np.flatnonzero(totals).tolist():
                counts[f"delivered_{name}_by_source/{mixture.name_of(source)}"] = int(
                    totals[source]
                )
    return counts


def origin_of(stage: Stage, record: np.ndarray) -> dict[str, Any]:
    """Such as `{"source": "web", "file": "/data/a.jsonl", "line": 7}`."""
    key, names = record[:BEGUN].copy(), []
    while isinstance(stage := _keyed_by(stage), Combining):
        index, key = stage.source_of(key)
        names += [stage.name_of(index)] if isinstance(stage, Mix) else []
        stage = stage.sources[index]
    origin: dict[str, Any] = {}
    if names:
        origin["source"] = names[0] if len(names) == 1 else "/".join(map(str, names))
    if not (place := _PLACE.fullmatch(text := stage.locate(key))):
        return {**origin, "place": text}
    if place["path"] != stage.name:  # Data in memory has no path.
        origin["snapshot" if place["stored"] else "file"] = place["path"]
    return {
        **origin,
        place["unit"] if place["unit"] in ("line", "byte") else "row": int(place["number"]),
    }
