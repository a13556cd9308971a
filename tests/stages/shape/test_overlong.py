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


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("shape", ["pack", "bucket"])
def test_truncation_can_keep_eos(tmp_path, shape, stored):
    columns = {"src": [[5, 6, 7, 8, 2], [5, 2], [5, 6, 2]], "tgt": [[9, 2], [3, 4, 5, 2], [2]]}
    pairs = pipeline.from_arrays(columns).enumerate()
    pairs = pairs.snapshot(tmp_path).build(progress=False) if stored else pairs
    options = {"overlong": "truncate", "keep_eos": True}
    packed = pairs.pack({"src": 3, "tgt": 3}, **options).batch(3)
    iterator = iter(packed if shape == "pack" else pairs.bucket([3], 3, **options))
    found = sorted(pipeline.unpack(next(iterator)), key=lambda each: each["index"])
    assert [each["src"].tolist() for each in found] == [[5, 6, 2], [5, 2], [5, 6, 2]]
    assert [each["tgt"].tolist() for each in found] == [[9, 2], [3, 4, 2], [2]]
    assert iterator.stats["truncated_tokens"] == {"src": 2, "tgt": 1}


def test_a_kept_eos_keeps_its_weight_but_is_not_enough_to_learn():
    weights = [[0.0, 1.0, 1.0, 0.5], [0.0, 0.0, 1.0, 1.0]]
    examples = pipeline.from_arrays({"ids": [[5, 6, 7, 2]] * 2, "loss_weights": weights})
    options = {"aligned": {"loss_weights": "ids"}, "keep_eos": True}
    (row,) = examples.pack({"ids": 3}, overlong="truncate", **options)
    assert (row["ids"].tolist(), row["loss_weights"].tolist()) == ([5, 6, 2], [0, 1, 0.5])
    with pytest.raises(ValueError, match="needs overlong='truncate'"):
        examples.pack({"ids": 3}, **options)
