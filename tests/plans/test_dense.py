import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.columns.hashing import uniform
from pipeline.plans.dense import plan_dense
from pipeline.plans.first_fit import first_fit

COUNT = 12_000


def slow_first_fit(lengths, widths):
    rows, row_of = [], []
    for length in lengths:
        row = next((row for row, used in enumerate(rows) if (used + length <= widths).all()), None)
        if row is None:
            row = len(rows)
            rows.append(0)
        rows[row] = rows[row] + length
        row_of.append(row)
    return row_of


def rows_in_grain(lengths, widths, bins=128):
    """Grain's first fit, which emits all its bins when an example fits none."""
    room, emitted = np.tile(widths[:, None], bins), 0
    for length in lengths[:, :, None]:
        fits = (room >= length).all(axis=0)
        if not fits.any():
            room[:], emitted = widths[:, None], emitted + bins
        room[:, fits.argmax()] -= length[:, 0]
    return emitted + (room < widths[:, None]).any(axis=0).sum()


def checked_rows(lengths, widths):
    """Plans, checks every promise, and returns the number of rows."""
    before = lengths.copy()
    order, offsets = plan_dense(lengths, widths)
    assert order.dtype == offsets.dtype == np.int64
    assert np.array_equal(np.sort(order), np.arange(len(lengths)))
    assert offsets[0] == 0 and offsets[-1] == len(lengths) and (np.diff(offsets) > 0).all()
    if len(lengths):
        assert (np.add.reduceat(lengths[order], offsets[:-1]) <= widths).all()
    assert np.array_equal(lengths, before)
    return len(offsets) - 1


def between(low, high, seed=0):
    return low + (uniform(np.arange(COUNT), seed) * (high + 1 - low)).astype(np.int64)


def sentences(seed=0):
    """Lengths with a long tail, like those of tokenized sentences."""
    return 4 + between(2, 12, seed) * between(1, 6, seed + 100) + 170 // between(1, 60, seed + 200)


def translations():
    return [sentences() * between(55, 105, 1) // 100, sentences()]


@st.composite
def problems(draw, most):
    """Mixes of up to three ranges of lengths. The widths lie around the dtypes' limits."""
    sizes = st.sampled_from([1, 2, 7, 126, 127, 128, 256, 32_766, 32_767, 2**17, 2**31, 2**40])
    widths = np.array(draw(st.lists(sizes, min_size=1, max_size=4)))
    generator = np.random.default_rng(draw(st.integers(0, 1000)))
    shares = st.sampled_from([0, 0.001, 0.02, 0.1, 0.3, 0.5, 0.7, 1])
    parts = []
    for _ in range(draw(st.integers(1, 3))):
        ends = np.array([sorted([draw(shares), draw(shares)]) for _ in widths]).T
        low, high = (ends * widths).astype(np.int64)
        count = draw(st.integers(0, most // 3) | st.just(most // 3))
        parts.append(generator.integers(low, high + 1, (count, len(widths))))
    return np.concatenate(parts), widths


@given(problems(most=90))
def test_first_fit_equals_the_obvious_one(problem):
    assert first_fit(*problem).tolist() == slow_first_fit(*problem)


@given(problems(most=6000))
def test_every_example_is_placed_once_in_a_row_that_holds_it(problem):
    checked_rows(*problem)


@given(problems(most=1500))
def test_small_inputs_take_no_more_rows_than_first_fit(problem):
    assert checked_rows(*problem) <= len(set(first_fit(*problem).tolist()))


def test_first_fit_wins_where_longest_first_would_lose():
    lengths = np.array([[3], [2], [2], [3], [2], [2]])
    assert checked_rows(lengths, np.array([7])) == 2


def test_no_examples_make_no_rows():
    assert checked_rows(np.zeros((0, 2), np.int64), np.array([4, 4])) == 0


@pytest.mark.parametrize("count", [1, 5000])
def test_empty_examples_cost_no_row_of_their_own(count):
    empty = np.zeros((count, 1), np.int64)
    assert checked_rows(empty, np.array([8])) == 1
    assert checked_rows(np.concatenate([empty, np.full((count, 1), 8)]), np.array([8])) == count


def test_a_wave_may_have_one_example_to_spare():
    for place in range(500):
        lengths = np.zeros((501, 1), np.int64)
        lengths[[place, 500], 0] = 1, 100
        assert checked_rows(lengths, np.array([100])) == 2


def test_sentence_pairs_leave_almost_no_padding():
    lengths = np.stack(translations(), axis=1)
    assert lengths[:, 1].sum() / (256 * checked_rows(lengths, np.array([256, 256]))) >= 0.997


CORPORA = {
    "one column": ([sentences()], 512),
    "translations": (translations(), 256),
    "sorted": ([np.sort(column) for column in translations()], 256),
    "equally full": ([sentences() + between(0, 8, seed) for seed in (1, 2)], 256),
    "uncorrelated": ([sentences(1), sentences(2)], 256),
    "anti-correlated": ([between(1, 63), 64 - between(1, 63)], 256),
    "three columns": ([sentences(1), sentences(2), sentences(3)], 256),
    "large examples": ([between(1, 512)], 512),
    "large pairs": ([between(1, 256, 1), between(1, 256, 2)], 256),
    "one length": ([between(30, 30)], 256),
    "three lengths": ([50 + 40 * between(0, 2)], 256),
    "narrow range": ([between(40, 60)], 256),
    "tiny and huge": ([np.where(between(0, 49, 1), between(1, 5), between(100, 500))], 512),
    "documents": ([np.minimum(sentences() ** 2 + between(30, 99, 1), 8192)], 8192),
    "documents in long rows": ([sentences() ** 2], 131_072),
    "sentences in long rows": ([sentences(1), sentences(2)], 8192),
}


@pytest.mark.parametrize("name", CORPORA)
def test_rows_are_no_more_than_grains(name):
    columns, width = CORPORA[name]
    lengths, widths = np.stack(columns, axis=1), np.full(len(columns), width)
    assert checked_rows(lengths, widths) <= rows_in_grain(lengths, widths)


def test_the_plan_is_the_same_on_every_machine():
    # Saved iterator states count the rows of a plan, so a new digest makes them stale.
    digest = hashlib.sha256()
    for columns, width in CORPORA.values():
        plan = plan_dense(np.stack(columns, axis=1), np.full(len(columns), width))
        digest.update(np.concatenate(plan).astype("<i8").tobytes())
    assert digest.hexdigest()[:16] == "96045316070b06ab"
