import pytest
from helpers import assert_resumes_everywhere

import pipeline


@pytest.mark.parametrize(
    ("side", "off"), [("loss_weights", 0), ("completion_mask", 0), ("labels", -100)]
)
@pytest.mark.parametrize("shape", ["pack", "bucket"])
def test_truncation_drops_and_counts_what_has_nothing_left_to_learn(side, off, shape):
    ids = [[1] * 6, [2] * 6, [3] * 2]
    source = pipeline.from_arrays(
        {"ids": ids, side: [[off] * 4 + [1] * 2, [off] * 3 + [1] * 3, [off, 1]]}
    )
    if shape == "pack":
        batches = source.pack({"ids": 4}, aligned={side: "ids"}, overlong="truncate").batch(1)
    else:
        batches = source.bucket([4], 1, overlong="truncate")
    iterator = iter(batches)
    assert sorted(batch["ids"][0, 0] for batch in iterator) == [2, 3]
    stats = iterator.stats
    assert stats["filtered"] == {"nothing_to_learn": 1}
    assert (stats["examples_truncated"], stats["truncated_tokens"]["ids"]) == (1, 2)
    assert_resumes_everywhere(batches)
