import numpy as np
import pytest
from helpers import column, counts_of, sequences_of, write_lines
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from pipeline import DataError, from_arrays, unpack


def of_lengths(*lengths):
    return from_arrays({"ids": sequences_of(lengths)})


def test_every_field_of_a_packed_batch():
    examples = {"ids": [[5, 6, 7], [0, 9], [4]], "w": [[0, 0.5, 1], [1, 1], [1]], "tag": [*"abc"]}
    rows = from_arrays(examples).pack({"ids": 5}, strategy="ordered", aligned={"w": "ids"})
    (batch,) = rows.batch(3, pad_remainder=True)
    assert batch["ids"].tolist() == [[5, 6, 7, 0, 9], [4, 0, 0, 0, 0], [0] * 5]
    assert batch["ids_segment_ids"].tolist() == [[1, 1, 1, 2, 2], [1, 0, 0, 0, 0], [0] * 5]
    assert batch["ids_segment_pos"].tolist() == [[0, 1, 2, 0, 1], [0] * 5, [0] * 5]
    assert batch["w"].tolist() == [[0, 0.5, 1, 1, 1], [1, 0, 0, 0, 0], [0] * 5]
    assert batch["tag"].tolist() == [["a", "b"], ["c", ""], ["", ""]]
    assert batch["example_mask"].tolist() == [[True, True], [True, False], [False, False]]
    assert batch["ids_segment_ids"].dtype == batch["ids_segment_pos"].dtype == np.int32
    (mapped,) = rows.map(dict).batch(3, pad_remainder=True)
    assert {k: v.tolist() for k, v in mapped.items()} == {k: v.tolist() for k, v in batch.items()}


def test_the_choices_for_an_overlong_example(tmp_path):
    def run(overlong):
        rows = iter(of_lengths(7, 2, 3).pack({"ids": 5}, overlong=overlong))
        return sorted(token for row in rows for token in row["ids"] if token), counts_of(rows)

    assert run("split")[0] == list(range(1, 13))
    tokens, counts = run("truncate")
    assert (len(tokens), counts["truncated_tokens"]) == (10, {"ids": 2})
    tokens, counts = run("drop")
    assert (tokens, counts["filtered"]) == ([8, 9, 10, 11, 12], {"overlong": 1})
    text = pipeline.read_text(write_lines(tmp_path / "a.txt", ["a", "too long", "b"]))
    with pytest.raises(DataError, match=r"a\.txt, line 2: .*9.*5.*'drop', 'truncate' or 'split'"):
        list(text.tokenize(pipeline.ByteTokenizer()).shuffle().pack({"text": 5}))


@given(
    pairs=st.lists(st.tuples(st.integers(0, 6), st.integers(0, 9)), min_size=1, max_size=40),
    strategy=st.sampled_from(["dense", "ordered"]),
    max_segments=st.none() | st.integers(1, 3),
)
def test_unpacking_inverts_packing(small_windows, pairs, strategy, max_segments):
    src, tgt = (sequences_of(side) for side in zip(*pairs, strict=True))
    rows = from_arrays({"src": src, "tgt": tgt}).enumerate()
    rows = rows.pack({"src": 6, "tgt": 9}, strategy=strategy, max_segments=max_segments)
    examples = []
    for batch in rows.batch(3):
        assert max_segments in (None, batch["index"].shape[1])
        examples += unpack(batch, {"doubled": 2 * batch["tgt"]}, like="tgt")
    if strategy == "dense":
        examples.sort(key=lambda example: example["index"])
    assert (column(examples, "src"), column(examples, "tgt")) == (src, tgt)
    assert column(examples, "doubled") == [[2 * token for token in each] for each in tgt]


@given(st.lists(st.integers(1, 8), min_size=1, max_size=40))
def test_ordered_packing_equals_the_obvious_loop(lengths):
    rows = [[]]
    for sequence in sequences_of(lengths):
        if len(rows[-1]) + len(sequence) > 8:
            rows.append([])
        rows[-1] += sequence
    packed = of_lengths(*lengths).pack({"ids": 8}, strategy="ordered")
    assert column(packed, "ids") == [row + [0] * (8 - len(row)) for row in rows]


@given(lengths=st.lists(st.integers(0, 12), min_size=7, max_size=40).filter(any))
def test_concatenation_fills_every_row_across_windows(small_windows, lengths):
    owners = [i for i, length in enumerate(lengths) for _ in range(length)]
    rows = list(of_lengths(*lengths).enumerate().pack({"ids": 4}, strategy="concat"))
    tokens = [token for row in rows for token in row["ids"] if token]
    assert tokens == list(range(1, len(owners) + 1))
    assert [row["index"][s - 1] for row in rows for s in row["ids_segment_ids"] if s] == owners
    assert {index for row in rows for index in row["index"]} == set(range(len(lengths)))
    if all(lengths):
        assert len(rows) == -(-len(owners) // 4)


def test_frames_pack_with_their_trailing_dimensions():
    frames = [np.full((length, 3), length, np.float32) for length in (2, 1)]
    (row,) = from_arrays({"x": frames}).pack({"x": 4}, strategy="ordered", pad_values={"x": -1})
    assert row["x"].tolist() == [[2] * 3, [2] * 3, [1] * 3, [-1] * 3]


def test_dense_rows_are_full_and_not_sorted_by_length():
    lengths = np.random.default_rng(0).integers(1, 60, 20_000)
    (batch,) = of_lengths(*lengths).pack({"ids": 128}).batch(10**9)
    assert (batch["ids"] > 0).mean() > 0.997
    segments = batch["ids_segment_ids"].max(axis=1)
    assert abs(np.corrcoef(segments, np.arange(len(segments)))[0, 1]) < 0.1


def test_the_length_counts_rows_and_not_examples():
    assert len(of_lengths(*[2] * 10).pack({"ids": 4})) == 5


def test_mistakes_fail_where_they_are_written():
    pairs = from_arrays({"a": [[1]], "b": [[1, 2]], "text": ["x"]})
    for message, mistake in {
        "call tokenize": lambda: pairs.pack({"text": 4}),
        "no column 'c'": lambda: pairs.pack({"c": 4}),
        "'b' needs a length": lambda: pairs.pack({"a": 4}),
        "at least 1": lambda: pairs.pack({"a": 0}),
        "strategy must be": lambda: pairs.pack({"a": 4, "b": 4}, strategy="best"),
        "before bucket or batch": lambda: pairs.batch(2).pack({"a": 4}),
        "example 0: 'b' has length 2": lambda: list(pairs.pack({"a": 4}, aligned={"b": "a"})),
    }.items():
        with pytest.raises(ValueError, match=message):
            mistake()


def test_unpack_does_not_mistake_added_columns_for_examples():
    (batch,) = of_lengths(3, 2, 4).pack({"ids": 5}, strategy="ordered").batch(2)
    examples = unpack({**batch, "row": np.arange(2)})
    assert (column(examples, "ids"), column(examples, "row")) == (
        sequences_of([3, 2, 4]),
        [0, 0, 1],
    )
    with pytest.raises(ValueError, match="'labels' has no segment ids"):
        unpack({**batch, "labels": batch["ids"]})


def test_rows_of_padding_added_later_have_the_pad_values(tmp_path):
    rows = of_lengths(2).pack({"ids": 2}, pad_values={"ids": -100}).snapshot(tmp_path / "rows")
    stored_batches = rows.batch(1).snapshot(tmp_path / "batches")
    for padded in (rows.batch(2, pad_remainder=True), rows.shard(2, 1), stored_batches.shard(2, 1)):
        assert next(iter(padded))["ids"].flat[-1] == -100
    with pytest.raises(ValueError, match="'ids' holds int64"):
        list(of_lengths(1).pack({"ids": 2}, pad_values={"ids": 0.5}))
