import numpy as np
import pytest
from helpers import column, sequences_of

from pipeline import from_arrays, maxtext_inputs, t5x_inputs, unpack, with_decoder_inputs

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


@pytest.mark.parametrize(("lengths", "rows"), [([3, 3], 2), ([1, 2], 2)])
def test_a_flat_list_comes_back_whole_when_there_are_as_many_examples_as_rows(lengths, rows):
    packed = from_arrays({"ids": sequences_of(lengths)}).enumerate().pack({"ids": 3})
    (batch,) = packed.batch(rows, pad_remainder=True)
    generated = [[7, 7, 2], [8, 8, 8, 2]]
    scores = np.where(batch["example_mask"], 0.5, 9.0)
    found = unpack(batch, per_example={"generated": generated, "score": scores})
    assert column(found, "generated") == generated
    assert column(found, "score") == [0.5, 0.5]


@pytest.mark.parametrize("convert", [t5x_inputs, maxtext_inputs, with_decoder_inputs])
def test_after_a_converter_neither_padding_nor_a_packed_row_passes_for_an_example(convert):
    examples = EXAMPLES.map(
        lambda e: {"src": e["ids"], "tgt": e["ids"]} if convert is t5x_inputs else e
    )
    (batch,) = examples.batch(4, pad_remainder=True).map(convert)
    assert column(unpack(batch, per_example={"text": [*"abcd"]}), "text") == [*"abc"]
    (batch,) = examples.pack(dict.fromkeys(examples.spec, 8)).batch(1).map(convert)
    with pytest.raises(ValueError, match="no segment ids of its own"):
        unpack(batch)
