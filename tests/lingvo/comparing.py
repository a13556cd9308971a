"""Runs a case of testdata/lingvo/record.py here, and checks it against Lingvo's `output`."""

import re
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np

import pipeline

NMT = "tasks/mt/testdata/wmt14_ende_wpm_32k_test.tfrecord"
MLPERF = "tasks/mt/testdata/translate_ende_wmt32k-train-00511-of-00512"


def documented(marker):
    """The names that the code block of docs/lingvo.md with this text defines."""
    page = (Path(__file__).parents[2] / "docs/lingvo.md").read_text("utf-8")
    (code,) = (each for each in re.findall(r"(?s)```py\w*\n(.*?)```", page) if marker in each)
    namespace = {"pipeline": pipeline}
    exec(code, namespace)
    return namespace


def array_of(recorded):
    if recorded["dtype"] == "bytes":
        return np.array([text.encode("latin-1") for text in recorded["values"]], object)
    return np.array(recorded["values"], recorded["dtype"]).reshape(recorded["shape"])


def batches_of(case):
    return [
        {
            side: {name: array_of(each) for name, each in batch[side].items()}
            for side in ("src", "tgt")
        }
        for batch in case["output"]["batches"]
    ]


def assert_same(ours, theirs, name=""):
    np.testing.assert_array_equal(ours, theirs, name, strict=True)


def make_tokenizer(description):
    options = dict(description)
    return getattr(pipeline, options.pop("class"))(**options)


def make_input(given):
    conversions = {
        "tokenizer": make_tokenizer,
        "tokenizer_dict": lambda sides: {k: make_tokenizer(v) for k, v in sides.items()},
        "quality_score_filter_fn": lambda threshold: lambda score: score <= threshold,
    }
    params = {k: conversions[k](v) if k in conversions else v for k, v in given.items()}
    return pipeline.TextPackedInput(**params)


def tokenizer(case):
    ours = make_tokenizer(case["tokenizer"])
    *arrays, strings = map(array_of, case["output"])
    for pair in zip(ours.strings_to_ids(case["texts"], case["max_length"]), arrays, strict=True):
        assert_same(*pair)
    _, labels, paddings = arrays
    decoded = ours.ids_to_strings(labels, (1 - paddings).sum(axis=1))
    assert [text.encode() for text in decoded] == strings.tolist()


def pack_sequences(case):
    ours = np.concatenate(pipeline.pack_sequences(*case["arguments"], unfit="drop"), axis=1)
    theirs = np.concatenate([array_of(each) for each in case["output"]], axis=1)
    if len(ours) > len(theirs):  # Lingvo has discarded rows at random.
        assert len(theirs) == case["arguments"][2]
        assert ours[len(theirs)].any()
        assert {tuple(row) for row in theirs} < {tuple(row) for row in ours}
    else:
        assert_same(ours, theirs)


def pack_single_sequence(case):
    ours = pipeline.pack_single_sequence(*case["arguments"])
    for pair in zip(ours, map(array_of, case["output"]), strict=True):
        assert_same(*pair)


def apply_packing(case):
    values, padding, *plan = case["arguments"]
    if case["dtype"] == "string":
        values = np.array([text.encode() for text in values], object)
    else:
        values = np.array(values, case["dtype"])
    assert_same(pipeline.apply_packing(values, padding, *plan), array_of(case["output"]))


def text_packed_input(case):
    dataset, theirs = make_input(case["params"]), batches_of(case)
    assert dataset.global_batch_size == array_of(case["output"]["global_batch_size"])
    with iter(dataset) as iterator:
        ours = list(islice(iterator, case["batches"]))
        has_surplus = iterator.stats.get("surplus_rows")
        if has_surplus:  # Lingvo has discarded rows at random.
            ours += islice(iterator, 20 * case["batches"])
    if has_surplus:
        return assert_holds_all(ours, theirs)
    assert len(ours) == len(theirs)
    for number, (own, other) in enumerate(zip(ours, theirs, strict=True)):
        assert own.keys() == other.keys()
        for side, fields in other.items():
            assert own[side].keys() == fields.keys()
            for name, array in fields.items():
                assert_same(own[side][name], array, f"{side}.{name} of batch {number}")


def assert_holds_all(ours, theirs):
    def rows(batches):
        return Counter(
            tuple(str(batch[side][name][row]) for side in batch for name in sorted(batch[side]))
            for batch in batches
            for row in np.flatnonzero(batch["tgt"]["segment_ids"][:, 0])
        )

    assert rows(theirs) < rows(ours)
    assert {len(batch["src"]["ids"]) for batch in ours} == {len(theirs[0]["src"]["ids"])}
