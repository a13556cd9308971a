"""`concatenate`, `flat_map` and `unbatch`. The generated recipes try them among other stages."""

import json
from itertools import count, islice

import numpy as np
import pytest

import pipeline


def numbered(start, stop, dtype=np.int64):
    return pipeline.from_arrays({"n": np.arange(start, stop, dtype=dtype)})


def numbers(outputs):
    return [int(each["n"]) for each in outputs]


def plain(outputs):
    return [{name: np.asarray(value).tolist() for name, value in each.items()} for each in outputs]


def lines(path, texts):
    path.write_text("".join(f"{text}\n" for text in texts))
    return pipeline.read_text(path)


def hundred(example):
    return ({"n": 100 * example["n"] + i} for i in range(100))


THOUSANDS = {
    "concatenate": lambda: pipeline.concatenate([numbered(0, 900), numbered(900, 1000)]),
    "flat_map": lambda: numbered(0, 10).shuffle().flat_map(hundred),
    "unbatch": lambda: numbered(0, 1000).batch(100).shuffle().unbatch(),
}


@pytest.mark.parametrize("name", THOUSANDS)
def test_a_shuffle_mixes_the_whole_pass_and_cuts_stay_right(name, small_windows):
    dataset = THOUSANDS[name]()
    found = numbers(dataset.shuffle())
    assert sorted(found) == list(range(1000))
    assert len({n // 100 for n in found[:100]}) == 10
    in_order = numbers(dataset)
    assert numbers(dataset.skip(150)) == in_order[150:]
    assert sorted(numbers(dataset.take(150).shuffle().repeat(2))) == sorted(in_order[:150] * 2)


def test_concatenate_has_a_length_one_dtype_and_may_end_endlessly():
    joined = pipeline.concatenate([numbered(0, 2), numbered(0, 0), numbered(2, 4, np.uint8)])
    assert len(joined) == 4 and {each["n"].dtype for each in joined} == {np.dtype(np.int64)}
    warm_up = pipeline.concatenate([numbered(0, 2), numbered(5, 7).repeat()])
    assert numbers(warm_up.take(7)) == [0, 1, 5, 6, 5, 6, 5]


def test_concatenate_names_the_right_file(tmp_path):
    first, second = lines(tmp_path / "a.txt", "123"), lines(tmp_path / "b.txt", "4x")
    joined = pipeline.concatenate([first, pipeline.mix({"web": second})])
    list(islice(iterator := iter(joined), 5))
    assert iterator.origins() == [{"source": "web", "file": str(tmp_path / "b.txt"), "line": 2}]
    with pytest.raises(pipeline.DataError, match=r"b\.txt, line 1: concatenate got the columns"):
        list(pipeline.concatenate([first, second.map(lambda e: {"other": 1})]))


def test_concatenate_refuses_mistakes():
    some = numbered(0, 2, np.uint8)
    with pytest.raises(ValueError, match="dataset 0 is endless"):
        pipeline.concatenate([some.repeat(), some])
    with pytest.raises(ValueError, match="the columns differ"):
        pipeline.concatenate([some, some.rename(n="m")])
    with pytest.raises(ValueError, match="all be of examples"):
        pipeline.concatenate([some, some.batch(2)])
    for datasets in (some.repeat(), [], [1]):
        with pytest.raises(TypeError, match="a list of datasets"):
            pipeline.concatenate(datasets)
    with pytest.raises(pipeline.DataError, match="cannot hold 256"):
        list(pipeline.concatenate([some, numbered(255, 257)]))


def test_flat_map_counts_what_gave_nothing_and_copies_reused_buffers():
    def refill(example):
        for i in range(example["n"]):
            example["ids"][:] = i
            yield example

    iterator = iter(pipeline.from_arrays({"n": [0, 3], "ids": [[9], [9]]}).flat_map(refill))
    assert [each["ids"].tolist() for each in iterator] == [[0], [1], [2]]
    assert iterator.stats["filtered"] == {"flat_map": 1}


def test_flat_map_streams_and_resumes_inside_one_example():
    dataset = numbered(0, 2).flat_map(lambda _: ({"n": n} for n in count()))
    with iter(dataset) as first, iter(dataset) as second:
        list(islice(first, 5000))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert numbers(islice(second, 2)) == [5000, 5001]


def test_results_of_one_example_draw_apart_and_stay_on_one_side_of_a_cut():
    pieces = numbered(0, 5).shuffle().flat_map(hundred)
    assert len({n // 100 for n in numbers(pieces.take(200))}) == 2
    drawn = pieces.map(lambda _, rng: {"n": rng.integers(2**60)}, seed=0).repeat(2)
    assert len(set(numbers(drawn))) == 1000


@pytest.mark.parametrize("threads", [None, 2])
def test_flat_map_delivers_what_came_before_an_error_and_names_the_line(tmp_path, threads):
    def digits(example):
        return ({"n": int(each)} for each in example["text"])

    dataset, found = lines(tmp_path / "a.txt", ["12", "34x", "5"]), []
    with pytest.raises(ValueError, match="'x'") as error:
        found.extend(dataset.flat_map(digits, threads=threads))
    assert numbers(found) == [1, 2, 3, 4]
    assert getattr(error.value, "__notes__", ["line 2"])[0].endswith("line 2")
    with pytest.raises(pipeline.DataError, match="line 2: flat_map returned the columns"):
        list(dataset.flat_map(lambda e: [{"a" * len(e["text"]): 1}]))
    with pytest.raises(TypeError, match="several dicts"):
        list(dataset.flat_map(lambda e: e))


EXAMPLES = pipeline.from_arrays(
    {
        "ids": [[5, 0], [], [0, 0, 7], [1], []],
        "text": list("abcde"),
        "n": np.arange(5),
        "point": np.arange(10.0).reshape(5, 2),
    }
)


@pytest.mark.parametrize("options", [{}, {"pad_remainder": True, "pad_values": {"ids": -1}}])
def test_unbatch_undoes_batch(options, tmp_path):
    batches = EXAMPLES.batch(3, **options)
    for same in (batches, batches.map(lambda b: b), batches.snapshot(tmp_path)):
        assert plain(same.unbatch()) == plain(EXAMPLES)
        assert plain(same.unbatch().batch(2)) == plain(EXAMPLES.batch(2))


@pytest.mark.parametrize("columns", [["ids"], ["n"], ["ids", "text"]])
def test_the_padding_of_shard_never_comes_out(columns):
    examples = EXAMPLES.select(columns)
    for batches in (examples.batch(2), examples.batch(2).map(lambda b: b).enumerate()):
        ranks = [batches.shard(4, rank).unbatch().select(columns) for rank in range(4)]
        assert plain(each for rank in ranks for each in rank) == plain(examples)


def test_a_snapshot_opened_without_its_recipe_knows_that_it_is_padded(tmp_path):
    batches = EXAMPLES.select("ids").take(4).skip(2).batch(3, pad_remainder=True)
    scored = batches.map(lambda b: {**b, "n": b["ids"].sum(axis=1)})
    scored.snapshot(tmp_path).build(progress=False)
    assert numbers(pipeline.read_snapshot(tmp_path).unbatch()) == [7, 1]


@pytest.mark.parametrize("max_segments", [None, 2])
def test_batches_of_packed_rows_give_those_rows(max_segments):
    rows = EXAMPLES.select("ids", "n").pack({"ids": 3}, max_segments=max_segments)
    assert plain(rows.batch(4, pad_remainder=True).unbatch()) == plain(rows)


def test_unbatch_keeps_each_examples_line(tmp_path):
    iterator = iter(lines(tmp_path / "a.txt", "abcde").batch(3).map(lambda b: b).unbatch())
    assert [iterator.origins()[0]["line"] for _ in iterator] == [1, 2, 3, 4, 5]


def test_unbatch_refuses_what_it_cannot_tell():
    padded = EXAMPLES.batch(3, pad_remainder=True)
    with pytest.raises(pipeline.DataError, match="Keep 'example_mask'"):
        list(padded.map(lambda b: {"n": b["n"]}).unbatch())
    with pytest.raises(pipeline.DataError, match="'n' has 2 rows in a batch of 3"):
        list(padded.map(lambda b: {**b, "n": b["n"][:2]}).unbatch())
    with pytest.raises(ValueError, match="needs batches"):
        EXAMPLES.unbatch()


def test_packed_rows_need_no_positions():
    batches = pipeline.from_arrays({"ids": [[5, 6]], "label": [1]}).pack({"ids": 3}).batch(2)
    (row,) = batches.select("ids", "ids_segment_ids", "label", "example_mask").unbatch()
    assert (row["ids"].tolist(), row["label"].tolist()) == ([5, 6, 0], [1])
