from itertools import islice

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, column, everything, plain, write_lines
from hypothesis import given
from hypothesis import strategies as st

from pipeline import DataError, from_arrays, mix, read_snapshot, read_tsv, unpack


def source(count, length, token):
    return from_arrays({"ids": [[token] * length] * count, "n": range(count)})


@pytest.mark.parametrize(("by", "share"), [("examples", 0.25), ("tokens", 0.75)])
def test_weights_hold_and_stats_count_each_source(by, share):
    sources = [source(50, 1, 7).repeat(), source(500, 9, 8).repeat()]
    mixed = iter(mix(sources, [1, 3], by=by, source_column="source").take(20_000).batch(20_000))
    batch, stats = next(mixed), mixed.stats
    assert (batch["source"] == batch["ids"][:, 0] - 7).all()
    assert np.allclose((batch["source"] == 0).reshape(100, -1).mean(axis=1), share, atol=0.03)
    examples, tokens = stats["examples_by_source"], stats["tokens_by_source"]
    assert (tokens["0"], tokens["1"]) == (examples["0"], 9 * examples["1"])
    assert stats["passes_by_source"] == {"0": examples["0"] // 50, "1": examples["1"] // 500}


def test_the_rule_for_a_source_that_runs_out():
    sources = [source(10, 1, 1), source(100, 1, 2), source(5, 1, 3)]
    whole = iter(mix(sources, [1, 1, 0]))
    tokens = column(whole, "ids")
    assert sorted(tokens) == [[1]] * 10 + [[2]] * 100
    assert whole.stats["passes_by_source"] == {"0": 1, "1": 1}
    assert len(mix(sources, [1, 1, 0])) == 110
    first = column(mix(sources, [1, 1, 0], stop="first"), "ids")
    assert (first, first[-1], first.count([1])) == (tokens[: len(first)], [1], 10)


@given(
    counts=st.lists(st.integers(1, 12), min_size=1, max_size=3),
    by=st.sampled_from(["examples", "tokens"]),
    stop=st.sampled_from(["all", "first"]),
    step=st.integers(1, 5),
)
def test_resumes_and_does_not_depend_on_the_step(counts, by, stop, step):
    sources = [source(count, 1 + i, i).shuffle().repeat(2) for i, count in enumerate(counts)]
    mixed = mix(sources, range(1, len(counts) + 1), seed=3, by=by, stop=stop).prefetch(threads=0)
    expected = everything(mixed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.stages.order.mix._STEP_ROWS", step)
        assert everything(mixed) == expected
        assert_resumes_everywhere(mixed, every=3)


def test_the_seed_changes_the_order():
    sources = [source(50, 1, 1), source(50, 1, 2)]
    assert column(mix(sources, seed=0), "ids") != column(mix(sources, seed=1), "ids")


def test_a_recipe_prints_as_it_was_written_with_a_source_to_a_line():
    first, second = (from_arrays({"x": range(size)}) for size in (3, 4))
    assert repr(mix([first.repeat(), second], [1, 2]).batch(2).map(dict).shard(2, index=1)) == (
        "mix([\n"
        "    from_arrays({'x': range(0, 3)}).repeat(),\n"
        "    from_arrays({'x': range(0, 4)}),\n"
        "], [1, 2])\n"
        "  .batch(2)\n"
        "  .map(dict)\n"
        "  .shard(2, index=1)"
    )


def test_batches_mix_whole():
    sources = [source(8, 2, token).bucket([2], 4).repeat() for token in (0, 1)]
    for batch in islice(mix(sources, source_column="source").shard(2, 1), 6):
        assert len({(e["source"], e["ids"][0]) for e in unpack(batch)} & {(0, 0), (1, 1)}) == 1


def test_errors_name_the_right_source():
    mixed = mix([source(5, 1, 1), from_arrays({"ids": [[1], [1], [1] * 9], "n": range(3)})])
    with pytest.raises(DataError, match="example 2"):
        list(mixed.pack({"ids": 4}))
    with pytest.raises(ValueError, match="columns differ"):
        mix([source(1, 1, 1), from_arrays({"x": [1]})])
    with pytest.raises(ValueError, match="tokenize"):
        mix([from_arrays({"text": ["a"]})], by="tokens")


SHAPES = {
    "rows": lambda d: d.pack({"ids": 8}),
    "rows with a cap": lambda d: d.pack({"ids": 8}, max_segments=3),
    "packed batches": lambda d: d.pack({"ids": 8}).batch(2),
    "batches": lambda d: d.batch(3),
    "filled batches": lambda d: d.batch(3, pad_remainder=True),
}


@pytest.mark.parametrize("columns", [["ids"], ["ids", "n"]])
@pytest.mark.parametrize("by", ["examples", "tokens"])
@pytest.mark.parametrize("shape", SHAPES)
def test_rows_that_are_arrays_already_mix_like_plans(shape, by, columns):
    first, second = (SHAPES[shape](source(20, 2 + i, 7 + i).select(columns)) for i in (0, 1))

    def mixed(*sources):
        outputs = mix(sources, by=by, source_column="source")
        iterator = iter(outputs.batch(3) if shape.startswith("rows") else outputs)
        return list(iterator), iterator.stats["tokens_by_source"]

    batches, tokens = mixed(first, second)
    assert all(e["source"] == e["ids"][0] - 7 for batch in batches for e in unpack(batch))
    for sources in ([first, second.map(dict)], [first.map(dict), second.map(dict)]):
        same, same_tokens = mixed(*sources)
        assert (list(map(plain, same)), same_tokens) == (list(map(plain, batches)), tokens)


def test_batches_of_rows_that_a_function_has_had_keep_a_source_for_each_example():
    rows = [source(20, 2, token).select("ids").pack({"ids": 8}) for token in (0, 1)]
    planned = mix([each.batch(2) for each in rows], source_column="source")
    mapped = mix([each.map(dict).batch(2) for each in rows], source_column="source")
    assert everything(mapped) == everything(planned)


def test_batches_without_segment_ids_get_a_source_for_each_row():
    sources = [source(4, 2, i).batch(2).map(lambda b: {"n": 2, "x": b["ids"]}) for i in (0, 1)]
    for batch in mix(sources, source_column="source"):
        assert batch["source"].tolist() == batch["x"][:, 0].tolist()


@pytest.mark.parametrize("good", [0, 1, 40])
def test_the_rows_before_an_error_come_out_before_it(tmp_path, good):
    lines = [f"{i}\tx" for i in range(good)]
    other = from_arrays({"a": ["other"], "b": ["x"]}).repeat()
    sound = read_tsv(write_lines(tmp_path / "sound.tsv", [*lines, "last\tx"]), ["a", "b"])
    broken = read_tsv(write_lines(tmp_path / "broken.tsv", [*lines, "no tab"]), ["a", "b"])
    delivered = []
    with pytest.raises(DataError, match=f"line {good + 1}"):
        delivered.extend(example["a"] for example in mix([broken, other]))
    assert delivered == column(islice(mix([sound, other]), len(delivered)), "a")
    assert len(delivered) - delivered.count("other") == good


def test_stored_packed_batches_get_the_source_column_of_live_ones(tmp_path):
    live = from_arrays({"a": [[1, 2]] * 4}).pack({"a": 4}).batch(2)
    live.snapshot(tmp_path).build()
    batches = mix([read_snapshot(tmp_path), live], source_column="k")
    assert sorted(column(batches, "k")) == [[[0, 0], [0, 0]], [[1, 1], [1, 1]]]
