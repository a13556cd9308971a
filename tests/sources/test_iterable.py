from itertools import count

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, column
from sources.saving import rows_and_error, rows_of

from pipeline.readers import from_iterable


@pytest.fixture(autouse=True)
def few_rows_a_piece(monkeypatch):
    monkeypatch.setattr("pipeline.sources.iterable._PIECE_ROWS", 3)


def test_a_generator_may_fill_one_dict_and_array_again():
    def examples():
        example = {"ids": np.zeros(2, np.int32)}
        for i in range(7):
            example["ids"][:], example["text"] = i, str(i)
            yield example

    assert rows_of(from_iterable(examples)) == [[[i, i], str(i)] for i in range(7)]
    assert_resumes_everywhere(from_iterable(examples).repeat(2))


def test_the_first_examples_settle_the_dtypes():
    examples = [{"x": 0.5, "ids": [1]}] * 3 + [{"x": 1, "ids": []}] * 3
    blocks = list(from_iterable(lambda: examples).blocks())
    assert [(block["x"].dtype, block["ids"].dtype) for block in blocks] == [(float, int)] * 2


@pytest.mark.parametrize("good", [1, 4])
@pytest.mark.parametrize(
    ("example", "cause"),
    [({"t": None}, "'t' is None"), ({"u": "a"}, "columns ['u']"), ("a", "not a dict")],
)
def test_an_odd_example_is_an_error_after_the_others(good, example, cause):
    rows, error = rows_and_error(from_iterable(lambda: [{"t": "a"}] * good + [example]))
    assert len(rows) == good and f"example {good}: " in error and cause in error


def test_a_fraction_is_not_rounded_into_whole_numbers():
    rows, error = rows_and_error(from_iterable(lambda: [{"x": 1}] * 4 + [{"x": 0.5}]))
    assert rows == [[1]] * 4 and "example 4: 'x' is 0.5" in error


def test_the_generators_own_error_comes_in_its_turn():
    examples = iter(from_iterable(lambda: ({"x": 6 // (4 - i)} for i in count())))
    assert [next(examples)["x"] for _ in range(4)] == [1, 2, 3, 6]
    with pytest.raises(ZeroDivisionError):
        next(examples)


def test_an_endless_generator_is_closed():
    closed = []

    def examples():
        try:
            yield from ({"i": i} for i in count())
        finally:
            closed.append(True)

    assert column(from_iterable(examples).take(4), "i") == [0, 1, 2, 3] and closed
    with pytest.raises(TypeError, match="without calling it"):
        from_iterable(examples())
