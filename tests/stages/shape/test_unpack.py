import numpy as np
import pytest
from helpers import column, sequences_of

from pipeline import from_arrays, unpack

EXAMPLES = from_arrays({"ids": sequences_of([2, 1, 3])})


@pytest.mark.parametrize("examples", [EXAMPLES, EXAMPLES.enumerate()])
def test_results_for_each_row_come_back_whole_and_without_padding_rows(examples):
    (batch,) = examples.batch(4, pad_remainder=True)
    beams = np.arange(4 * 2 * 9).reshape(4, 2, 9)
    results = {"beams": beams, "text": ["a", "bc", "d", "padding"], "ragged": [[1], [], [2, 3]]}
    found = unpack(batch, {"twice": 2 * batch["ids"]}, per_example=results)
    assert column(found, "beams") == beams[:3].tolist()
    assert column(found, "text") == ["a", "bc", "d"]
    assert column(found, "ragged") == [[1], [], [2, 3]]
    assert column(found, "twice") == [[2, 4], [6], [8, 10, 12]]


@pytest.mark.parametrize("examples", [EXAMPLES, EXAMPLES.enumerate()])
def test_results_for_each_segment(examples):
    (batch,) = examples.pack({"ids": 3}, strategy="ordered").batch(3, pad_remainder=True)
    scores = np.array([[0.5, 0.25], [1.0, 9.0], [9.0, 9.0]])
    found = unpack(batch, per_example={"score": scores, "text": ["ab", "cd", "ef"]})
    assert column(found, "score") == [0.5, 0.25, 1.0]
    assert column(found, "text") == ["ab", "cd", "ef"]


@pytest.mark.parametrize("wrong", [np.zeros(2), np.zeros((2, 1)), 0.5, "abc"])
def test_results_of_another_shape_are_refused(wrong):
    (batch,) = EXAMPLES.pack({"ids": 3}, strategy="ordered").batch(2)
    with pytest.raises(ValueError, match=r"\[2, 2, \.\.\.\].* 3 examples"):
        unpack(batch, per_example={"score": wrong})
