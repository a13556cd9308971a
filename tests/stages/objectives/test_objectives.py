from collections import Counter
from math import comb

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, column, everything

import pipeline
from pipeline import DataError, Ragged, from_arrays, unpack

EOS, MASK, FIRST = 3, 4, 5  # Ids from FIRST on are words.
SENTINELS = range(-1 + 10**7, -101 + 10**7, -1)


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    path = tmp_path_factory.mktemp("bert") / "vocab.txt"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{i}" for i in range(FIRST, 1000))]
    path.write_text("\n".join(words))
    return path


@pytest.fixture(scope="module")
def tokenizer(vocabulary):
    return pipeline.WordPieceTokenizer(vocabulary)


def texts(lengths, eos=True):
    rows = [[*range(FIRST, FIRST + length), *[EOS] * eos] for length in lengths]
    return from_arrays({"ids": Ragged.from_rows(rows)})


def corrupted(dataset, tokenizer, **options):
    return dataset.corrupt_spans(tokenizer, **{"sentinel_ids": SENTINELS, **options})


def restored(example):
    """The original ids, and whether each was hidden. It checks the order of the sentinels."""
    inputs, targets = example["inputs"].tolist(), example["targets"].tolist()
    assert inputs.pop() == targets.pop() == EOS
    spans = {}
    for token in targets:
        if token in SENTINELS:
            spans[token] = span = []
        else:
            span.append(token)
    assert list(spans) == list(SENTINELS[: len(spans)])
    pairs = [(t, token in spans) for token in inputs for t in spans.get(token, [token])]
    return [token for token, _ in pairs], tuple(hidden for _, hidden in pairs)


@pytest.mark.parametrize("eos", [False, True])
@pytest.mark.parametrize(("density", "mean"), [(0.15, 3.0), (0.5, 2.0), (0.9, 1.0)])
def test_spans_have_the_sizes_that_t5_gives_them(tokenizer, eos, density, mean):
    options = {"noise_density": density, "mean_noise_span_length": mean}
    for length, example in enumerate(corrupted(texts(range(200), eos), tokenizer, **options)):
        ids, hidden = restored(example)
        assert ids == list(range(FIRST, FIRST + length))
        if length < 2:
            assert example["targets"].tolist() == [*SENTINELS[:length], EOS]
            continue
        count = min(max(round(float(np.float32(length) * np.float32(density))), 1), length - 1)
        spans = min(max(round(count / mean), 1), length - count)
        assert (sum(hidden), hidden[0], hidden[-1]) == (count, False, True)
        assert sum(np.diff(np.array(hidden, int)) == 1) == spans


def test_t5s_own_lengths_and_sentinels(testdata):
    spm = pipeline.SentencePieceTokenizer(testdata / "sample.spm.model", extra_ids=100)
    (example,) = texts([568], eos=False).corrupt_spans(spm)
    assert (len(example["inputs"]), len(example["targets"])) == (512, 114)
    assert (example["targets"][0], example["targets"][-1]) == (spm.vocab_size - 1, spm.eos_id)
    with pytest.raises(DataError, match=r"example 1: .*101 spans.* 100 sentinels"):
        list(texts([2000, 2020], eos=False).corrupt_spans(spm))


def test_all_layouts_of_spans_are_equally_likely(tokenizer):
    options = {"noise_density": 0.45, "mean_noise_span_length": 1.3}  # 4 of 9 tokens, in 3 spans.
    examples = corrupted(texts([9] * 9000), tokenizer, **options)
    layouts = Counter(restored(example)[1] for example in examples)
    assert len(layouts) == comb(3, 2) * comb(4, 2)
    assert 420 < min(layouts.values()) < max(layouts.values()) < 580


def rates(original, ids, labels):
    """The shares of words that are chosen, and of those that are masked and that are random."""
    chosen = labels != -100
    assert np.array_equal(labels[chosen], original[chosen])
    assert np.array_equal(ids[~chosen], original[~chosen])
    assert not chosen[original < FIRST].any()
    random = ids[chosen & (ids != MASK) & (ids != original)]
    assert 480 < random.mean() < 520
    share = chosen.sum() / (original >= FIRST).sum()
    return share, (ids[chosen] == MASK).mean(), len(random) / chosen.sum()


def bert_rows():
    ids = np.random.default_rng(0).integers(0, 1000, (1000, 400))
    ids[:, 0], ids[:, -1] = 2, EOS
    return ids


@pytest.mark.parametrize("chances", [(0.15, 0.8, 0.1), (0.4, 0.5, 0.5)])
def test_masking_has_its_rates(tokenizer, chances):
    names = "mlm_probability", "mask_replace_prob", "random_replace_prob"
    options = dict(zip(names, chances, strict=True))
    (batch,) = from_arrays({"ids": bert_rows()}).mask_tokens(tokenizer, **options).batch(1000)
    assert rates(bert_rows(), batch["ids"], batch["labels"]) == pytest.approx(chances, abs=0.005)


def test_masking_has_the_rates_of_hugging_faces_collator(vocabulary):
    transformers = pytest.importorskip("transformers")
    theirs = transformers.BertTokenizer.from_pretrained(vocabulary.parent)
    collate = transformers.DataCollatorForLanguageModeling(theirs, return_tensors="np", seed=1)
    expected = collate(list(bert_rows()))
    (batch,) = from_arrays({"input_ids": bert_rows()}).mask_tokens(theirs).batch(1000)
    ours, theirs = (rates(bert_rows(), b["input_ids"], b["labels"]) for b in (batch, expected))
    assert ours == pytest.approx(theirs, abs=0.007)


LENGTHS = [9, 2, 14, 0, 1, 7, 20, 5, 11]
OBJECTIVES = {
    "spans": lambda dataset, tokenizer, **more: corrupted(
        dataset, tokenizer, noise_density=0.5, **more
    ),
    "masks": lambda dataset, tokenizer, **more: dataset.mask_tokens(
        tokenizer, mlm_probability=0.5, **more
    ),
}


def original(example):
    if "inputs" in example:
        return restored(example)[0]
    return np.where(example["labels"] == -100, example["ids"], example["labels"]).tolist()[:-1]


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("ranks", [1, 3])
def test_segments_of_packed_rows_stay_apart(small_windows, tokenizer, objective, ranks):
    rows = OBJECTIVES[objective](texts(LENGTHS).enumerate().pack({"ids": 24}), tokenizer)
    parts = [rows.shard(ranks, rank).batch(2, pad_remainder=True) for rank in range(ranks)]
    batches = [batch for part in parts for batch in part]
    examples = sorted((e for batch in batches for e in unpack(batch)), key=lambda e: e["index"])
    assert list(map(original, examples)) == [list(range(FIRST, FIRST + n)) for n in LENGTHS]
    if objective == "masks":
        assert all((b["labels"][b["ids_segment_ids"] == 0] == -100).all() for b in batches)
        assert column(batches, "labels_segment_pos") == column(batches, "ids_segment_pos")
    assert_resumes_everywhere(parts[-1])


def test_labels_are_padded_with_minus_100_by_later_stages(tokenizer):
    examples = texts(LENGTHS).mask_tokens(tokenizer)
    rows = examples.pack({"ids": 24}, aligned={"labels": "ids"})
    for output in [*rows, *rows.batch(5, pad_remainder=True), *examples.bucket([32], 4)]:
        assert (output["labels"][output["ids_segment_ids"] == 0] == -100).all()


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("packed", [False, True])
def test_draws_follow_the_seed_the_example_and_the_pass(tokenizer, objective, packed):
    plain = texts([60] * 8)
    plain = plain.pack({"ids": 122}, strategy="ordered") if packed else plain
    noisy, other = (OBJECTIVES[objective](plain, tokenizer, seed=seed) for seed in (0, 1))
    passes = (noisy.repeat(2), other)
    drawn = [str(e) for each in passes for batch in each.batch(2) for e in unpack(batch)]
    assert len(set(drawn)) == 3 * 8
    assert everything(noisy.prefetch(threads=0)) == everything(noisy.prefetch(threads=3))
    twice = noisy.take(2).repeat(2)
    assert len(set(map(str, twice))) == 4


def test_mistakes_fail_where_they_are_written(tokenizer):
    ids, pairs = texts([4, 5]), from_arrays({"a": [[5], [6, 7]], "labels": [[5], [6, 7]]})
    for message, mistake in {
        "needs sentinels": lambda: ids.corrupt_spans(tokenizer),
        "pass mask_id": lambda: ids.mask_tokens(pipeline.ByteTokenizer()),
        "call tokenize": lambda: from_arrays({"text": ["a"]}).mask_tokens(tokenizer),
        "name the column": lambda: pairs.mask_tokens(tokenizer),
        "'labels', which exists": lambda: pairs.mask_tokens(tokenizer, "a"),
        "before batch": lambda: ids.batch(2).mask_tokens(tokenizer),
        "between 0 and 1": lambda: corrupted(ids, tokenizer, noise_density=1),
        "more than 1": lambda: ids.mask_tokens(tokenizer, random_replace_prob=0.3),
        "sequences of ids": lambda: list(from_arrays({"a": [[0.5]]}).mask_tokens(tokenizer)),
    }.items():
        with pytest.raises(ValueError, match=message):
            mistake()


def test_labels_are_still_ignored_on_padding_after_batching_again(tokenizer):
    (batch,) = texts([1, 9]).mask_tokens(tokenizer).batch(1).unbatch().batch(2)
    assert batch["labels"][0, 2:].tolist() == [-100] * 8


def test_padding_is_never_hidden_or_learned():
    def spans(dataset, column=None):
        noised = dataset.corrupt_spans(pipeline.ByteTokenizer(), column, sentinel_ids=[99])
        return [row["targets"].tolist() for row in noised]

    examples = pipeline.from_arrays({"ids": [[11, 12, 13, 2], [21, 22, 23, 2]], "url": ["a", "b"]})
    rows = examples.pack({"ids": 16}, strategy="ordered")
    assert spans(rows.select("ids")) == spans(rows) == [[99, 13, 2, 99, 23, 2]]
    (batch,) = rows.select("ids").pack({"ids": 16}).batch(1)
    assert pipeline.huggingface_inputs(batch)["loss_tokens"] == 6
    with pytest.raises(ValueError, match="'x' has no segment ids"):
        spans(rows.map(lambda row: {**row, "x": row["ids"]}), "x")
    saved = pipeline.from_arrays(
        {"ids": [[5, 2], [6, 2, 0]], "attention_mask": [[1, 1], [1, 1, 0]]}
    )
    with pytest.raises(pipeline.DataError, match=r"example 1.*would hide padding"):
        spans(saved, "ids")


def test_a_wrapped_tokenizer_keeps_its_special_tokens_from_being_masked():
    transformers = pytest.importorskip("transformers")
    theirs = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    theirs.add_special_tokens({"additional_special_tokens": ["[E1]"]})
    ids = pipeline.from_arrays({"ids": [theirs("[E1] cat")["input_ids"]]})
    for tokenizer in (pipeline.as_tokenizer(theirs), theirs.backend_tokenizer):
        (example,) = ids.mask_tokens(tokenizer, mlm_probability=1.0)
        assert (example["labels"] != -100).tolist() == [False, False, True, False]
