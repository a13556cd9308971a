from itertools import groupby

import numpy as np
import pytest
from helpers import column
from hypothesis import given
from hypothesis import strategies as st

from pipeline import Denoise, Mass, Ragged, from_arrays
from pipeline.columns.hashing import uniform
from pipeline.lingvo.noise import _ONE, _row_seeds, _token_draws

LENGTHS = st.lists(st.integers(0, 25), min_size=1, max_size=8)
CHANCES = st.sampled_from([0, 0.3, 0.8, 1])


def sentences(lengths, eos=True):
    """Tokens are 10 plus their place, and EOS is 2."""
    rows = [[*range(10, 9 + n), 2 if eos else 9 + n][:n] for n in lengths]
    return Ragged(np.array(sum(rows, []), np.int32), np.cumsum([0, *lengths]))  # noqa: RUF017


def slow_denoise(row, noise, seed):
    if not row or uniform(seed, 1)[0] >= noise.noise_sent_prob:
        return row
    moves, drops, blanks = np.array(_token_draws(seed, np.array([len(row)]))) / _ONE
    keys = [i + move * (noise.shuffle_tok_range + 1) for i, move in enumerate(moves)]
    keys[-1] = len(row) - 1 + noise.shuffle_tok_range
    row = [row[i] for i in sorted(range(len(row)), key=keys.__getitem__)]
    kept = [i for i, id in enumerate(row) if drops[i] >= noise.drop_tok_prob or id == 2]
    *others, last = kept or [len(row) - 1]
    return [3 if blanks[i] < noise.blank_tok_prob else row[i] for i in others] + [row[last]]


@given(LENGTHS, st.booleans(), CHANCES, st.integers(0, 4), CHANCES, CHANCES, st.integers(0, 99))
def test_denoising_equals_the_obvious_one(lengths, eos, chance, reach, drop, blank, seed):
    noise = Denoise(
        noise_sent_prob=chance, shuffle_tok_range=reach, drop_tok_prob=drop, blank_tok_prob=blank
    )
    ids, seeds = sentences(lengths, eos), _row_seeds(seed, len(lengths))
    expected = [slow_denoise(row, noise, seeds[[i]]) for i, row in enumerate(ids.tolist())]
    assert noise.apply(ids, seed).tolist() == expected
    assert ids.tolist() == sentences(lengths, eos).tolist()


def test_denoising_rates():
    ids = sentences([41] * 1000)
    noisy = Denoise(drop_tok_prob=0.2, blank_tok_prob=0.3).apply(ids)
    assert (noisy.lengths - 1).mean() == pytest.approx(32, abs=0.3)
    assert (noisy.values == 3).sum() / 32_000 == pytest.approx(0.3, abs=0.015)
    assert {row[-1] for row in noisy.tolist()} == {2}
    shuffled = np.array(Denoise(drop_tok_prob=0, blank_tok_prob=0).apply(ids).tolist())
    assert set((shuffled[:, :-1] - np.arange(10, 50)).ravel()) == set(range(-3, 4))


@given(LENGTHS, st.sampled_from([0, 0.2, 0.5, 0.9]), st.integers(1, 30), st.integers(0, 6), CHANCES)
def test_mass_hides_spans_and_the_rest_of_the_target(lengths, ratio, span, least, anywhere):
    mass = Mass(
        vocab_size=50,
        mask_ratio=ratio,
        span_len=span,
        mask_minlen=least,
        random_start_prob=anywhere,
        mask_prob=1,
        rand_prob=0,
        keep_prob=0,
    )
    ids = sentences(lengths)
    outputs = [each.tolist() for each in (ids, *mass.apply(ids, sos_id=7))]
    for row, source, target, weights in zip(*outputs, strict=True):
        hidden = [id == 3 for id in source]
        count = int(len(row) * ratio) if int(len(row) * ratio) >= least else 0
        assert sum(hidden) == count
        assert source == [3 if is_hidden else id for id, is_hidden in zip(row, hidden, strict=True)]
        runs = [len(list(run)) for is_hidden, run in groupby(hidden) if is_hidden]
        assert sum(run % span > 0 for run in runs) == (count % span > 0)
        assert anywhere or not count or hidden[0] or hidden[-1]
        assert weights == [is_hidden or not count for is_hidden in hidden]
        assert target == [id if w else 3 for id, w in zip([7, *row], weights, strict=False)]


def test_mass_rates():
    ids = sentences([20] * 4000)
    masked = Mass(vocab_size=1004, first_unreserved_id=1000).apply(ids)
    selected = masked.tgt_weights.values == 1
    source = masked.src_ids.values[selected]
    assert (source == 3).mean() == pytest.approx(0.8, abs=0.01)
    assert (source == ids.values[selected]).mean() == pytest.approx(0.1, abs=0.01)
    assert np.bincount(source)[1000:] / len(source) == pytest.approx([0.025] * 4, abs=0.005)
    starts = np.bincount(selected.reshape(-1, 20).argmax(axis=1)) / 4000
    assert starts == pytest.approx(np.array([0.2, *[0] * 9, 0.2]) + 0.6 / 11, abs=0.02)
    whole = Mass(vocab_size=50, mask_target=False).apply(ids)
    assert whole.tgt_weights.values.all()
    assert whole.tgt_ids[0].tolist() == [1, *range(10, 29)]


@pytest.mark.parametrize("noise", [Denoise().apply, lambda *a: Mass(vocab_size=99).apply(*a)[0]])
def test_a_row_depends_on_its_seed_alone(noise):
    ids, seeds = sentences([30, 9, 30, 14]), np.array([5, 6, 7, 8])
    together = noise(ids, seeds).tolist()
    assert together == [noise(ids[[i]], seeds[[i]]).tolist()[0] for i in range(4)]
    assert together[0] != together[2]
    assert noise(ids, 0).tolist() != noise(ids, 1).tolist()
    assert noise(ids[:0], 0).tolist() == []


def test_noise_serves_any_dataset():
    noisy = from_arrays({"ids": sentences([30] * 3)}).map_blocks(
        lambda block, rng: {"ids": Denoise().apply(block["ids"], rng)}, seed=0
    )
    rows = column(noisy.repeat(2), "ids")
    assert len(set(map(tuple, rows))) == 6
    assert rows[:3] == column(noisy, "ids")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Denoise(drop_tok_prob=2), "drop_tok_prob"),
        (lambda: Mass(vocab_size=4), "vocab_size"),
        (lambda: Mass(vocab_size=9, mask_ratio=1), "below 1"),
        (lambda: Mass(vocab_size=9, keep_prob=0.5), "add up to 1"),
        (lambda: Denoise().apply(sentences([1]), np.arange(2)), "one for each"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
