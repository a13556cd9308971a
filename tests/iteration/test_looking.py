"""`len`, `seek`, `origins` and the counts of what was delivered."""

from itertools import islice

import pytest
from helpers import everything, sequences_of, write_lines

import pipeline
from pipeline import from_arrays, mix

EXAMPLES = from_arrays({"ids": sequences_of([1 + i * i % 11 for i in range(200)])})
SHAPES = {
    "packed": lambda d: d.shuffle().pack({"ids": 16}),
    "split": lambda d: d.shuffle().repeat(2).pack({"ids": 5}, overlong="split").batch(4),
    "concatenated": lambda d: d.pack({"ids": 7}, strategy="concat").shuffle().batch(3).shard(4, 3),
    "bucketed": lambda d: d.shuffle().bucket(max_tokens=40).map(dict).shard(3, 1),
    "steps": lambda d: d.shuffle().repeat().pack({"ids": 16}).batch(2).take(30),
}


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_length_comes_from_the_plan(shape, stored, tmp_path, small_windows):
    dataset = SHAPES[shape](EXAMPLES.snapshot(tmp_path) if stored else EXAMPLES)
    assert len(dataset) == sum(1 for _ in dataset)


def test_no_function_runs_for_a_length():
    def fail(_):
        raise AssertionError

    assert len(EXAMPLES.pack({"ids": 10**4}).batch(1).map(fail)) == 1
    with pytest.raises(TypeError, match="no known length"):
        len(EXAMPLES.filter(fail).pack({"ids": 16}))


@pytest.mark.parametrize("shape", SHAPES)
def test_seeking_reaches_any_step_from_any_other(shape, small_windows):
    dataset = SHAPES[shape](EXAMPLES)
    outputs, iterator = everything(dataset), iter(dataset)
    for step in (5, 9, 2, 0, len(outputs) - 1, len(outputs), 7):
        iterator.seek(step)
        restored = iter(dataset)
        restored.load_state_dict(iterator.state_dict())
        assert restored.step == step
        assert everything(iterator, 2) == everything(restored, 2) == outputs[step : step + 2]
    with pytest.raises(IndexError, match="3 outputs before"):
        iterator.seek(len(outputs) + 3)


def test_seeking_builds_none_of_the_skipped_batches():
    calls = []
    batches = EXAMPLES.repeat().pack({"ids": 16}).batch(2).map(lambda b: calls.append(1) or b)
    iterator = iter(batches.shard(2, 0).prefetch(threads=0))
    iterator.seek(12_345)
    assert not calls


def test_origins_name_each_example_of_the_last_output(tmp_path):
    lines = [f"line {number}" for number in range(1, 31)]
    path, tokenizer = write_lines(tmp_path / "a.txt", lines), pipeline.ByteTokenizer()
    ids = pipeline.read_text(path).tokenize(tokenizer)
    mixed = mix({"raw": ids.shuffle(), "stored": ids.snapshot(tmp_path / "cache").shuffle()})
    iterator = iter(mixed.pack({"text": 30}).map(dict).batch(4).map(dict).shard(2, 1))
    places = set()
    for batch in iterator:
        for example, origin in zip(pipeline.unpack(batch), iterator.origins(), strict=True):
            number = int(tokenizer.decode(example["text"][:-1]).split()[1])
            assert origin in (
                {"source": "raw", "file": str(path), "line": number},
                {"source": "stored", "snapshot": str(tmp_path / "cache"), "row": number - 1},
            )
            places.add(origin["source"])
    assert places == {"raw", "stored"}
    next(iterator := iter(EXAMPLES.skip(3)))
    assert iterator.origins() == [{"row": 3}]


@pytest.mark.parametrize("shape", SHAPES)
def test_delivered_counts_are_exact_at_every_step(shape, small_windows):
    negative = from_arrays({"ids": [[-token for token in row["ids"]] for row in EXAMPLES]})
    iterator = iter(SHAPES[shape](mix({"up": EXAMPLES, "down": negative}, {"up": 1, "down": 2})))
    firsts = {int(row["ids"][0]) for row in EXAMPLES}
    tokens = []
    for output in islice(iterator, 12):
        tokens += output["ids"][output["ids"] != 0].tolist()
        stats = iterator.stats
        examples = sum(abs(token) in firsts for token in tokens)
        assert stats["delivered"] == {"examples": examples, "tokens": len(tokens)}
        assert stats["delivered_tokens_by_source"].get("up", 0) == sum(t > 0 for t in tokens)


def test_steps_keep_their_numbers_after_the_number_of_ranks_changes():
    batches = EXAMPLES.shuffle().repeat().batch(2)
    first, iterator, later = (iter(batches.shard(ranks, 0)) for ranks in (8, 2, 2))
    first.seek(50)
    iterator.load_state_dict(first.state_dict())
    outputs = everything(iterator, 5)
    iterator.seek(52)
    later.load_state_dict(iterator.state_dict())
    assert everything(iterator, 3) == outputs[2:]
    with pytest.raises(ValueError, match="number of ranks has changed"):
        later.seek(51)


def test_aligned_columns_are_no_further_tokens():
    labelled = EXAMPLES.map(lambda example: {**example, "labels": example["ids"]})
    iterator = iter(labelled.pack({"ids": 16}, aligned={"labels": "ids"}).batch(2))
    batch = next(iterator)
    assert iterator.stats["delivered"]["tokens"] == (batch["ids"] > 0).sum()


@pytest.mark.parametrize("padded", [False, True])
def test_stored_batches_without_sequences_count_their_examples(padded, tmp_path):
    batches = from_arrays({"x": range(20)}).batch(8, pad_remainder=padded)
    list(iterator := iter(batches.snapshot(tmp_path)))
    assert iterator.stats["delivered"]["examples"] == 20


def test_peek_does_not_move_the_iterator():
    batches = iter(pipeline.from_arrays({"x": range(4)}).batch(2))
    for step, expected in enumerate([[0, 1], [2, 3]]):
        assert batches.peek()["x"].tolist() == batches.peek()["x"].tolist() == expected
        assert batches.step == step
        assert next(batches)["x"].tolist() == expected
    with pytest.raises(StopIteration):
        batches.peek()
