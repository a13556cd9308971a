import numpy as np
import pytest
from helpers import assert_resumes_everywhere, column, everything, sequences_of

from pipeline import DataError, from_arrays, t5x_inputs, unpack

LENGTHS = [3, 1, 0, 4, 2, 2, 5, 1, 3]
TEXTS = [f"text {number}" for number in range(len(LENGTHS))]


def rows(**options):
    examples = from_arrays({"ids": sequences_of(LENGTHS), "text": TEXTS}).enumerate()
    return examples.pack({"ids": 6}, strategy="ordered", **options)


def halves(row):
    ids = row["ids"][row["ids_segment_ids"] > 0]
    return {"inputs": ids[: len(ids) // 2], "targets": ids[len(ids) // 2 :]}


SHAPES = {
    "pack": lambda pairs: pairs.pack({"inputs": 5, "targets": 7}).batch(2),
    "bucket": lambda pairs: pairs.bucket(max_tokens=8),
    "batch": lambda pairs: pairs.batch(3, pad_remainder=True),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_row_without_segment_ids_is_one_example(small_windows, shape):
    batches = SHAPES[shape](rows().map(halves))
    found = [(e["inputs"].tolist(), e["targets"].tolist()) for b in batches for e in unpack(b)]
    assert sorted(found) == [tuple(each.tolist() for each in halves(r).values()) for r in rows()]
    learned = sum(batch["decoder_loss_weights"].sum() for batch in batches.map(t5x_inputs))
    assert learned == sum(len(targets) for _, targets in found)
    assert_resumes_everywhere(batches)


def test_a_function_may_strip_the_padding_of_a_column():
    stripped = rows().map(lambda row: {"ids": row["ids"][row["ids_segment_ids"] > 0]})
    (batch,) = stripped.bucket([6], 10)
    assert (batch["ids_segment_ids"] > 0).sum(axis=1).tolist() == [4, 6, 2, 6, 3]


def test_rows_that_keep_their_own_layout_get_no_segment_ids_from_batch():
    named = rows().map(
        lambda row: {"input_ids": row["ids"], "position_ids": row["ids_segment_pos"]}
    )
    assert list(next(iter(named.batch(2)))) == ["input_ids", "position_ids"]


@pytest.mark.parametrize("max_segments", [None, 3])
@pytest.mark.parametrize("stored", [False, True])
def test_segments_become_examples_again(small_windows, tmp_path, max_segments, stored):
    mapped = rows(max_segments=max_segments).map(lambda r: {**r, "twice": 2 * r["ids"], "one": 1})
    mapped = mapped.snapshot(tmp_path) if stored else mapped
    batches = mapped.pack({"ids": 11}, aligned={"twice": "ids"}).batch(2)
    examples = sorted((e for batch in batches for e in unpack(batch)), key=lambda e: e["index"])
    assert column(examples, "ids") == sequences_of(LENGTHS)
    assert column(examples, "text") == TEXTS
    assert all(e["one"] == 1 and (e["twice"] == 2 * e["ids"]).all() for e in examples)
    assert_resumes_everywhere(batches)


def test_errors_and_origins_name_the_original_example():
    with pytest.raises(DataError, match="example 6: 'ids' has length 5"):
        list(rows().map(dict).bucket([4], 2))
    iterator = iter(rows().map(dict).bucket([1, 5], 20))
    for batch in iterator:
        assert [each["row"] for each in iterator.origins()] == batch["index"].tolist()
    assert iterator.stats["delivered"] == {"examples": len(LENGTHS), "tokens": sum(LENGTHS)}


@pytest.mark.parametrize("shard_first", [False, True])
def test_the_padding_rows_of_a_shard_never_become_examples(shard_first):
    def part(rank):
        if shard_first:
            return rows().shard(4, rank).map(halves)
        return rows().map(halves).shard(4, rank)

    ranks = [part(rank).bucket([6], 10) for rank in range(4)]
    assert [len(batch["inputs"]) for each in ranks for batch in each] == [2, 1, 1, 1]
    assert_resumes_everywhere(ranks[1])


def test_a_column_that_the_segments_do_not_fit_is_refused():
    cut = rows().map(lambda row: {**row, "ids": row["ids"][:-1]})
    with pytest.raises(ValueError, match="how to divide 'ids'"):
        everything(cut.pack({"ids": 12}))
    with pytest.raises(ValueError, match="call it once"):
        rows().pack({"ids": 12})


def test_each_segment_and_pass_draws_its_own_numbers():
    again = rows().map(dict).pack({"ids": 5}, max_segments=1).repeat(2)
    draws = column(again.map(lambda row, rng: {"draw": rng.random()}, seed=0), "draw")
    assert len(np.unique(draws)) == 2 * len(LENGTHS)
