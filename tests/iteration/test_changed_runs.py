"""Runs whose recipe changes midway, checked against what a plain count of distinct tokens says."""

import json
import random
from collections import Counter
from itertools import islice, pairwise

import numpy as np
import pytest
from helpers import everything, write_lines

import pipeline
from pipeline import from_arrays, mix

PASSES = 2


def documents(source):
    """No token is 0, and none occurs twice in or across sources."""
    rng = random.Random(source)
    ends = np.cumsum([1, *(rng.choice([1, 2, 3, 5, 9, 30]) for _ in range(rng.randint(1, 40)))])
    return [list(range(1000 * source + a, 1000 * source + b)) for a, b in pairwise(ends)]


def numbers_in(example):
    return {"ids": [int(word) for word in example["text"].split()]}


def source_of(number, folder):
    if number % 2:
        lines = [" ".join(map(str, document)) for document in documents(number)]
        path = folder / f"{number}.txt"
        examples = pipeline.read_text(path if path.exists() else write_lines(path, lines))
        return examples.map(numbers_in).shuffle(seed=number)
    return from_arrays({"ids": documents(number)}).shuffle(seed=number)


def shaped(dataset, rng):
    length, size = rng.choice([4, 7, 16]), rng.randint(1, 3)
    if (strategy := rng.choice(["dense", "ordered", "concat", "concat", "bucket"])) == "bucket":
        return dataset.bucket([2, length], size, overlong="split")
    overlong = {} if strategy == "concat" else {"overlong": "split"}
    rows = dataset.pack({"ids": length}, strategy=strategy, **overlong)
    rows = rows.map(dict) if rng.random() < 0.2 else rows
    rows = rows.shuffle(buffer_size=rng.choice([5, None])) if rng.random() < 0.5 else rows
    return rows.batch(size).map(dict) if rng.random() < 0.3 else rows.batch(size)


def recipe_of(numbers, rng, folder, repeats_sources):
    sources = {str(n): source_of(n, folder) for n in numbers}
    if repeats_sources:
        sources = {name: source.repeat(PASSES) for name, source in sources.items()}
    mixed = mix(sources, {name: rng.choice([1, 2, 5]) for name in sources}, seed=rng.randrange(9))
    mixed = mixed.shuffle(buffer_size=rng.choice([6, None])) if rng.random() < 0.4 else mixed
    return shaped(mixed if repeats_sources else mixed.repeat(PASSES), rng).prefetch(threads=0)


def tokens_in(batches):
    return [token for batch in batches for token in batch["ids"][batch["ids"] > 0].tolist()]


def loaded(dataset, state, **options):
    iterator = iter(dataset)
    if state is not None:
        iterator.load_state_dict(json.loads(json.dumps(state)), **options)
    return iterator


@pytest.mark.parametrize("seed", range(40))
def test_no_token_of_a_kept_source_is_lost_or_repeated(seed, small_windows, tmp_path, monkeypatch):
    if seed % 2:  # A shuffle's copy then lies on disk.
        monkeypatch.setattr("pipeline.stages.order.copy.HELD_ROWS", 9)
        monkeypatch.setattr("pipeline.stages.order.copy._CHUNKS_PER_STEP", 2)
    rng, seen = random.Random(seed), Counter()
    numbers, unused, repeats_sources = [1, 2, 3], [4, 5, 6, 7], rng.random() < 0.7
    state = old = None
    for changes_left in reversed(range(rng.randint(2, 4))):
        dataset, ranks = recipe_of(numbers, rng, tmp_path, repeats_sources), rng.randint(1, 3)
        parts = [dataset.shard(ranks, rank) for rank in range(ranks)]
        steps = rng.choice([0, 1, 3, 8, 20]) if changes_left else None
        for part in parts:
            iterator = loaded(part, state, saved_by=old)
            seen.update(tokens_in(islice(iterator, (steps or 0) // 2)))
            # Later states resume with the new recipe alone.
            iterator = loaded(part, iterator.state_dict())
            seen.update(tokens_in(islice(iterator, steps and steps - steps // 2)))
        state, old = iterator.state_dict(), rng.choice(parts)
        if changes_left and rng.random() < 0.5:
            numbers = [*rng.sample(numbers, 2), unused.pop()]
    assert max(seen.values()) == PASSES
    for number in numbers:
        assert {seen[token] for document in documents(number) for token in document} == {PASSES}


def test_an_endless_run_on_raw_text_grows_its_rows_and_forgets_the_change(tmp_path, small_windows):
    path = write_lines(tmp_path / "a.txt", [chr(65 + i) * (3 + i % 9) for i in range(50)])

    def recipe(length, steps):
        ids = (
            pipeline.read_text(path)
            .shuffle()
            .repeat()
            .tokenize(pipeline.ByteTokenizer(), eos=False)
        )
        return ids.rename(text="ids").pack({"ids": length}, strategy="concat").batch(2).take(steps)

    first = iter(recipe(8, 5))
    before = tokens_in(first)
    second = loaded(recipe(16, 40), first.state_dict(), saved_by=recipe(8, 5))
    early = second.state_dict()
    tokens = before + tokens_in(second)
    assert len(tokens) > 1200 and tokens == tokens_in(recipe(16, 50))[: len(tokens)]
    assert (second.step, second.stats["delivered"]["tokens"]) == (45, len(tokens))
    assert len(second.state_dict()["carried"]) < len(early["carried"])


def test_a_run_whose_shuffle_copied_its_packed_rows_can_change(small_windows):
    def recipe(length):
        return from_arrays({"ids": documents(1)}).pack({"ids": length}, strategy="concat").shuffle()

    first = iter(recipe(3))
    tokens = tokens_in(islice(first, 20))
    tokens += tokens_in(loaded(recipe(5), first.state_dict(), saved_by=recipe(3)))
    assert sorted(tokens) == [token for document in documents(1) for token in document]


def test_a_source_of_weight_zero_keeps_its_place():
    sources = {name: from_arrays({"x": range(i, 40, 2)}) for i, name in enumerate("ab")}
    both, paused = (mix(sources, {"a": 1, "b": weight}) for weight in (1, 0))
    first = iter(both)
    rows = everything(first, 10)
    second = loaded(paused, first.state_dict(), saved_by=both)
    rows += everything(second, 5)
    rows += everything(loaded(both, second.state_dict(), saved_by=paused))
    assert sorted(row["x"] for row in rows) == list(range(40))


def test_a_change_that_cannot_be_exact_is_refused():
    numbers = from_arrays({"x": range(40)})
    old = mix({"web": numbers.shuffle(seed=1)}).batch(2)
    next(iterator := iter(old))
    others = {
        r"source 'web'.*seed was 1 and is now 2.*new name": mix({"web": numbers.shuffle(seed=2)}),
        "source 'web'.*other data": mix({"web": from_arrays({"x": range(1, 41)}).shuffle(seed=1)}),
        "new recipe has skip": mix({"web": numbers.shuffle(seed=1)}).batch(2).skip(3),
    }
    for message, new in others.items():
        with pytest.raises(ValueError, match=message):
            loaded(new, iterator.state_dict(), saved_by=old)
    with pytest.raises(ValueError, match="size was 2 and is now 3"):
        loaded(old, iterator.state_dict(), saved_by=mix({"web": numbers.shuffle(seed=1)}).batch(3))


@pytest.mark.parametrize(("by", "short_for_a_long"), [("tokens", 1), ("examples", 50)])
def test_new_weights_hold_while_half_delivered_documents_are_finished(by, short_for_a_long):
    lengths = {"long": 500, "short": 10}
    sources = {
        name: from_arrays({"ids": [[size] * size] * (500_000 // size)}).shuffle().repeat()
        for name, size in lengths.items()
    }

    def recipe(long):
        mixed = mix(sources, {"long": long, "short": short_for_a_long}, by=by)
        return mixed.pack({"ids": 50}, strategy="concat").shuffle(buffer_size=20_000).batch(100)

    iterator = iter(recipe(long=3))
    iterator.seek(100)  # Half of each long document has been delivered, in scattered rows.
    changed = iter(recipe(long=1))
    changed.load_state_dict(iterator.state_dict(), saved_by=recipe(long=3))
    ids = np.concatenate([batch["ids"] for batch in islice(changed, 200)])
    assert np.mean(ids == lengths["long"]) == pytest.approx(0.5, abs=0.02)


def continued(old, new, steps=10):
    """The `x` of every example that `old` delivers in some batches, and then `new` in all."""
    iterator = iter(old := old.batch(10))
    before = [x for batch in islice(iterator, steps) for x in batch["x"].tolist()]
    after = loaded(new.batch(7), iterator.state_dict(), saved_by=old)
    return before, [x for batch in after for x in batch["x"].tolist()]


def test_an_edited_function_is_judged_by_its_effect():
    numbers = from_arrays({"x": range(1000)})

    def keeping(step):
        return lambda example: example["x"] % step != 0

    before, after = continued(*(numbers.filter(keeping(7)).shuffle() for _ in range(2)))
    assert sorted(before + after) == [x for x in range(1000) if x % 7]
    before, after = continued(*(numbers.shuffle().filter(keeping(step)) for step in (7, 3)))
    assert sorted(after) == [x for x in range(1000) if x % 3 and x not in before]
    for old, new in (
        (numbers.filter(keeping(step)).shuffle() for step in (1000, 999)),
        (numbers.flat_map(lambda example, n=n: [example] * n) for n in (2, 1)),
        (mix([numbers.filter(keeping(step)).shuffle(), numbers]) for step in (7, 3)),
    ):
        with pytest.raises(ValueError, match="functions now gives other examples"):
            continued(old, new)


def test_a_source_never_starts_again_unasked(tmp_path):
    a, b, c = (from_arrays({"x": range(n, n + 100)}).shuffle(seed=n) for n in (0, 100, 200))
    named = mix({"a": a, "b": b})
    before, after = continued(named, mix({"group": named, "c": c}))
    assert sorted(before + after) == list(range(300))
    with pytest.raises(ValueError, match="no source in common"):
        continued(named, pipeline.concatenate([a, b]))

    path = write_lines(tmp_path / "a.jsonl", [json.dumps({"x": x}) for x in range(100)])
    old, new = (mix([pipeline.read_jsonl(path).shuffle(seed=seed), b]) for seed in (0, 1))
    with pytest.raises(ValueError, match=r"reads .*a\.jsonl has other data or stages"):
        continued(old, new)


def test_a_changed_run_keeps_nulls_in_list_columns(tmp_path):
    records = [{"ids": [n, n], "tags": None if n % 3 == 1 else [n]} for n in range(30)]
    path = write_lines(tmp_path / "a.jsonl", map(json.dumps, records))
    source = pipeline.read_jsonl(path)

    def continued_as(new):
        old = source.select("ids").pack({"ids": 3}, strategy="concat")
        next(iterator := iter(old))
        resumed = iter(new)
        resumed.load_state_dict(iterator.state_dict(), saved_by=old)
        return [{k: v if v is None else v.tolist() for k, v in row.items()} for row in resumed]

    assert continued_as(source) == [{"ids": [1], "tags": None}, *records[2:]]
    with pytest.raises(pipeline.DataError, match="line 2: 'tags' is null"):
        continued_as(source.batch(4))
