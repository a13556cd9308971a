import numpy as np
import pytest
from helpers import column, counts_of

from pipeline import DataError, from_arrays

NUMBERS = from_arrays({"x": np.arange(5, dtype=np.int8)})


def test_remainders_and_their_lengths():
    kept, dropped = NUMBERS.batch(2), iter(NUMBERS.batch(2, drop_remainder=True))
    padded = NUMBERS.batch(2, pad_remainder=True)
    assert column(kept, "x") == [[0, 1], [2, 3], [4]]
    assert column(dropped, "x") == [[0, 1], [2, 3]]
    assert counts_of(dropped)["filtered"] == {"remainder": 1}
    assert column(padded, "x")[-1] == [4, 0]
    assert column(padded, "example_mask") == [[True, True], [True, True], [True, False]]
    assert [len(kept), len(NUMBERS.batch(2, True)), len(padded)] == [3, 2, 3]
    assert (kept.spec["x"], padded.spec["x"]) == ((np.int8, (None,)), (np.int8, (2,)))


def test_batches_run_across_passes_and_a_huge_size_collects_everything():
    assert column(NUMBERS.repeat(2).batch(4), "x") == [[0, 1, 2, 3], [4, 0, 1, 2], [3, 4]]
    assert column(NUMBERS.batch(10**12), "x") == [[0, 1, 2, 3, 4]]
    assert list(NUMBERS.take(0).batch(3)) == []


def test_sequences_are_padded_to_the_longest_and_masked_by_length():
    first, second = from_arrays({"ids": [[0, 7], [0], [1, 2, 3]], "s": ["a", "b", "c"]}).batch(2)
    assert first["ids"].tolist() == [[0, 7], [0, 0]]
    assert first["ids_segment_ids"].tolist() == [[1, 1], [1, 0]]
    assert first["ids_segment_pos"].tolist() == [[0, 1], [0, 0]]
    assert (first["s"].tolist(), second["ids"].shape) == (["a", "b"], (1, 3))


def test_a_shape_error_names_the_column():
    images = NUMBERS.map(lambda e: {"image": np.zeros((3, 2) if e["x"] else (2, 3))})
    with pytest.raises(DataError, match=r"'image'.*3\).*2\)"):
        list(images.batch(2))


def test_a_shuffle_after_batching_keeps_each_batch_whole():
    batches = from_arrays({"x": range(100)}).batch(10)
    shuffled = column(batches.shuffle(), "x")
    assert shuffled != column(batches, "x") == sorted(shuffled)


@pytest.mark.parametrize("size", [0, -1, 2.5, "2"])
def test_wrong_sizes(size):
    with pytest.raises((TypeError, ValueError), match="batch size"):
        NUMBERS.batch(size)


def test_the_spec_after_a_function_fixes_only_sizes_that_it_keeps():
    batches = from_arrays({"x": np.eye(4)}).batch(2, drop_remainder=True)
    spec = batches.map(lambda b: {"same": b["x"] + 1, "ones": b["x"][b["x"] > 0][None]}).spec
    assert (spec["same"].shape, spec["ones"].shape) == ((2, 4), (None, None))


def test_indexing():
    batches = NUMBERS.rename(x="y").batch(2)
    assert (NUMBERS[3], batches[1]["y"].tolist(), batches[-1]["y"].tolist()) == (
        {"x": 3},
        [2, 3],
        [4],
    )
    with pytest.raises(IndexError):
        batches[3]
    with pytest.raises(TypeError, match="only be read in order"):
        NUMBERS.shuffle()[0]
