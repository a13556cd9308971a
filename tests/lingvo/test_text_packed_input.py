import copy
import gzip
import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, counts_of, everything, write_lines
from hypothesis import given
from hypothesis import strategies as st

from pipeline import (
    AsciiTokenizer,
    ByteTokenizer,
    DataError,
    Mass,
    TextPackedInput,
    WpmTokenizer,
    as_tokenizer,
    pack_sequences,
)

MODES = {
    "buckets": {"bucket_upper_bound": [40, 80, 200], "bucket_batch_limit": [7, 5, 3]},
    "factor": {"packing_factor": 3.5},
    "auto": {"packing_factor": "auto"},
}
NOISE = {
    "single_column_input": True,
    "mass_layer": {"vocab_size": 76},
    "denoise": {"task_ids": [0]},
}


@pytest.fixture
def as_if_large(monkeypatch, small_windows):
    monkeypatch.setattr("pipeline.lingvo.text_packed_input._SMALL_INPUT_BYTES", 0)
    monkeypatch.setattr("pipeline.lingvo.text_packed_input._LEAST_SHUFFLED", 1)
    monkeypatch.setattr("pipeline.lingvo.packing.WINDOW_ROWS", 60)


@pytest.fixture
def of_lines(tmp_path):
    def make(lines, **params):
        path = write_lines(tmp_path / "pairs.tsv", lines)
        defaults = {"repeat_count": 1, "require_sequential_order": True, "target_max_length": 8}
        return TextPackedInput(f"text:{path}", **defaults | params)

    return make


@pytest.fixture
def of_sample(testdata):
    def make(**params):
        defaults = {"repeat_count": 1, "target_max_length": 200}
        return TextPackedInput(f"text:{testdata / 'sample.tsv'}", **defaults | params)

    return make


def texts(batches, side="src"):
    rows = (row for batch in batches for row in batch[side]["strs"] if row)
    return [text.decode() for row in rows for text in row.split(b"\t")]


def fitting_sources(testdata):
    lines = (line.split(b"\t") for line in (testdata / "sample.tsv").read_bytes().splitlines())
    return [src.decode() for src, tgt in lines if max(len(src), len(tgt)) < 200]


def assert_consistent(batch):
    """Every field follows from the texts and the segments."""
    for name, side in batch.items():
        real = side["segment_ids"] > 0
        assert np.array_equal(side["paddings"], ~real)
        for field, array in side.items():
            assert array.flags.c_contiguous and array.flags.writeable
            assert field in ("paddings", "strs") or not array[~real].any()
        for row, joined in enumerate(side["strs"]):
            parts = joined.decode().split("\t") if joined else []
            encoded = [AsciiTokenizer().encode(part).tolist() for part in parts]
            own = {
                field: array[row][real[row]].tolist()
                for field, array in side.items()
                if field != "strs"
            }
            assert own.get("labels", own["ids"]) == [id for ids in encoded for id in [*ids, 2]]
            assert name == "src" or own["ids"] == [id for ids in encoded for id in [1, *ids]]
            assert own["segment_pos"] == [i for ids in encoded for i in range(len(ids) + 1)]
            assert own["segment_ids"] == [n for n, ids in enumerate(encoded, 1) for _ in [*ids, 2]]
            assert set(own["weights"]) <= {1}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("large", [False, True])
def test_each_pair_arrives_once_a_pass(request, of_sample, testdata, mode, large):
    if large:
        request.getfixturevalue("as_if_large")
    iterator = iter(of_sample(repeat_count=2, **MODES[mode]))
    batches, expected = list(iterator), fitting_sources(testdata)
    assert Counter(texts(batches)) == Counter(expected * 2)
    assert iterator.stats["filtered"] == {"overlong": 2 * (195 - len(expected))}
    for batch in batches:
        assert_consistent(batch)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("large", [False, True])
def test_resumes_and_ignores_the_thread_count(request, of_sample, mode, large):
    if large:
        request.getfixturevalue("as_if_large")
    flushing = {} if mode == "auto" else {"flush_every_n": 45, "bucket_adjust_every_n": 30}
    dataset = of_sample(
        **MODES[mode], **NOISE, **flushing, repeat_count=1 if large else 2, file_buffer_size=50
    )
    assert_resumes_everywhere(dataset.prefetch(threads=0), every=11)
    assert everything(dataset.prefetch(threads=3)) == everything(dataset.prefetch(threads=0))


@given(
    pairs=st.lists(st.tuples(st.integers(2, 8), st.integers(2, 8)), min_size=1, max_size=40),
    rows=st.integers(1, 3),
    factor=st.sampled_from([1, 1.5, 2, 5]),
)
def test_surplus_rows_leave_as_extra_batches(of_lines, pairs, rows, factor):
    lines = [f"{'a' * (src - 1)}\t{'b' * (tgt - 1)}" for src, tgt in pairs]
    size, expected, pool = int(rows * factor), [], []
    for start in range(0, len(pairs), size):
        plan = pack_sequences(*np.transpose(pairs[start : start + size]), rows, 8, 8)
        planned = np.hstack([plan.src_segment_ids, plan.tgt_segment_ids]).tolist()
        expected.append(planned[:rows])
        pool += filter(any, planned[rows:])
        while len(pool) >= rows:
            expected.append(pool[:rows])
            pool = pool[rows:]
    expected += [pool + [[0] * 16] * (rows - len(pool))] * bool(pool)
    batches = of_lines(lines, bucket_batch_limit=[rows], packing_factor=factor)
    assert [np.hstack([b.src.segment_ids, b.tgt.segment_ids]).tolist() for b in batches] == expected


@pytest.mark.parametrize("mode", ["buckets", "factor"])
def test_windows_and_passes_leave_no_trace(request, of_sample, monkeypatch, mode):
    params = {
        **MODES[mode],
        "require_sequential_order": True,
        "repeat_count": 2,
        "flush_every_n": 23,
    }
    params |= {"packing_factor": 1.4, "target_max_length": 900} if mode == "factor" else {}
    expected = everything(of_sample(**params))
    request.getfixturevalue("as_if_large")
    monkeypatch.setattr("pipeline.stages.shape.queues._MAX_WAIT_ROWS", 1000)
    assert everything(of_sample(**params)) == expected


@pytest.mark.parametrize("large", [False, True])
def test_each_pass_and_each_seed_has_an_order_of_its_own(request, of_sample, large):
    if large:
        request.getfixturevalue("as_if_large")
    first, second = np.split(np.array(texts(of_sample(repeat_count=2))), 2)
    assert sorted(first) == sorted(second)
    assert (first != second).mean() > 0.9
    assert texts(of_sample()) == first.tolist() != texts(of_sample(file_random_seed=0))


@pytest.mark.parametrize("mode", MODES)
def test_a_tiny_file_repeated_endlessly_is_read_once(of_lines, monkeypatch, mode):
    from pipeline.sources.files.finding import File

    opened, real_open = [], File.open
    monkeypatch.setattr(File, "open", lambda file: opened.append(file) or real_open(file))
    dataset = of_lines(["a\tb", "c\td"], repeat_count=-1, **MODES[mode])
    assert set(texts(islice(dataset, 500))) == {"a", "c"}
    assert len(opened) < 10


def test_endless_input_without_a_pair_says_so(of_lines):
    with pytest.raises(DataError, match=r"filtered out \(overlong\)"):
        next(iter(of_lines(["far too long\tb"], repeat_count=-1)))
    assert list(of_lines([], repeat_count=-1)) == []


def test_filters_are_independent_and_counted(of_lines):
    lines = ["a\tb\t0.9", "\tb\t0.9", "c\td\t0.3", "e\tf\tnan", "", "much too long\tg\t 1e0 "]
    for keeps, poor in ((False, lambda x: x <= 0.3), (True, lambda x: 0 < x < 0.5)):
        iterator = iter(of_lines(lines, keep_truncated=keeps, quality_score_filter_fn=poor))
        assert texts(iterator, "tgt") == ["b", "g"][: 1 + keeps]
        reasons = {"blank_line": 1, "empty": 1, "quality_score": 2}
        assert counts_of(iterator)["filtered"] == reasons | ({} if keeps else {"overlong": 1})
    assert counts_of(iterator)["truncated_tokens"] == {"src": 6}


def test_a_sentence_of_full_width_without_eos_is_whole(of_lines):
    (batch,) = of_lines(["abcdefgh\ta"], tokenizer=AsciiTokenizer(append_eos=False))
    assert batch.src.ids.tolist() == [list(range(5, 13))]


@pytest.mark.parametrize(
    ("lines", "params", "message"),
    [
        (["a\tb", "c\td\te", "f\tg"], {}, "pairs.tsv, line 2: 3 tab-separated"),
        (["c\td\te", "a\tb", "f\tg"], {}, "pairs.tsv, line 1: 3 tab-separated"),
        (["a\tb", "c"], {}, "pairs.tsv, line 2: 1 tab-separated"),
        (["a\tb\t1", "c\td\tgood"], {"quality_score_filter_fn": lambda x: x < 0}, "line 2.*'good'"),
    ],
)
def test_malformed_lines_are_errors_unless_skipped(of_lines, lines, params, message):
    with pytest.raises(DataError, match=message):
        list(of_lines(lines, **params))
    iterator = iter(of_lines(lines, bad_records="skip", **params))
    assert len(texts(iterator)) == len(lines) - 1
    assert sum(iterator.stats["filtered"].values()) == 1


def test_files_as_people_save_them(tmp_path):
    (tmp_path / "b.tsv").write_bytes(b'\xef\xbb\xbfsrc\ttgt\tnote\r\n"a\rb\t\xc3\xa4\tnote')
    (tmp_path / "a.tsv.gz").write_bytes(gzip.compress(b"c\td\tnote\n"))
    paths = [tmp_path / "b.tsv", tmp_path / "a.tsv.gz"]
    for pattern in (paths, "text:{},{}".format(*paths), [f"text:{path}" for path in paths]):
        dataset = TextPackedInput(pattern, require_sequential_order=True, repeat_count=1)
        assert texts(dataset) == ["src", '"a\rb', "c"]


def test_reader_options_and_a_tokenizer_from_elsewhere(of_lines):
    tokenizer = as_tokenizer(lambda text: [len(text)], bos_id=8, eos_id=9)
    lines = ["A title", '"a\tb"\t"c"', "d\tef"]
    (batch,) = of_lines(lines, skip_lines=1, quoted=True, tokenizer=tokenizer, target_max_length=2)
    assert (batch.src.ids.tolist(), batch.tgt.ids.tolist()) == ([[3, 9], [1, 9]], [[8, 1], [8, 2]])
    assert texts(of_lines(["a\tb", "c\td\tnote"], extra_fields=True), "tgt") == ["b", "d"]


@pytest.fixture
def weighted(tmp_path):
    lines = ["aaaaaa\tx", "bbbbbb\ty", "cccccc\tz"]
    paths = [write_lines(tmp_path / f"{i}.tsv", [line] * 3) for i, line in enumerate(lines)]

    def make(weights=(6, 3, 1), **params):
        pattern = [(f"text:{path}", weight) for path, weight in zip(paths, weights, strict=True)]
        return TextPackedInput(pattern, **{"target_max_length": 16} | params)

    return make


@pytest.mark.parametrize("packing_factor", [None, 2, "auto"])
@pytest.mark.parametrize(
    ("mixing", "together"),
    [
        ({}, [{0}, {1}, {2}]),
        ({"use_within_batch_mixing": True}, [{0, 1, 2}]),
        ({"batch_mixing_partition_boundaries": [1]}, [{0}, {1, 2}]),
    ],
)
def test_weighted_sources_keep_their_ids(weighted, packing_factor, mixing, together):
    dataset = weighted(
        file_pattern_task_ids=[1, 0, 1],
        task_to_src_lang_map=[5, 6],
        packing_factor=packing_factor,
        **mixing,
    ).take(100)
    seen = Counter()
    for batch in dataset:
        firsts = (batch.src.segment_pos == 0) & (batch.src.paddings == 0)
        sources = batch.src.source_ids[firsts]
        assert (batch.src.ids[firsts] == 5 + sources).all()
        assert (batch.src.task_ids[firsts] == np.take([6, 5, 6], sources)).all()
        assert (
            batch.tgt.task_ids == np.take([1, 0, 1], batch.tgt.source_ids) * batch.tgt.weights
        ).all()
        assert any(set(sources) <= group for group in together)
        seen.update(sources.tolist())
    assert [seen[i] / seen.total() for i in range(3)] == pytest.approx([0.6, 0.3, 0.1], abs=0.03)


@pytest.mark.parametrize("within", [False, True])
def test_finite_mixtures_end_and_resume(weighted, within):
    dataset = weighted((1, 0, 2), repeat_count=4, use_within_batch_mixing=within)
    assert Counter(texts(dataset)) == {"aaaaaa": 12, "cccccc": 12}
    assert_resumes_everywhere(dataset)


def test_an_endless_mixture_without_a_pair_says_so(weighted):
    with pytest.raises(DataError, match="filtered out"):
        next(iter(weighted(use_within_batch_mixing=True, source_max_length=2)))


@pytest.mark.parametrize("within", [False, True])
@pytest.mark.parametrize("packing_factor", [None, 1])
def test_each_task_gets_its_own_noise(weighted, within, packing_factor):
    dataset = weighted(
        (1, 1, 1),
        use_within_batch_mixing=within,
        packing_factor=packing_factor,
        single_column_input=True,
        mass_layer=Mass(vocab_size=76, mask_prob=1, rand_prob=0, keep_prob=0),
        mass_task_ids=[0],
        denoise={"task_ids": [1], "drop_tok_prob": 1},
        tokenizer_dict={"tgt": ByteTokenizer()},
        task_to_src_lang_map=[4, 4, 4],
    )
    seen = set()
    for batch in dataset.take(9):
        for side in batch.values():
            assert not any(
                side[n][side.paddings == 1].any() for n in side.keys() - {"strs", "paddings"}
            )
        assert np.array_equal(batch.src.task_ids, 4 * batch.src.weights)
        for row, source in enumerate(batch.src.source_ids[:, 0]):
            seen.add(source)
            src = batch.src.ids[row, batch.src.paddings[row] == 0]
            ids, labels, weights = (
                batch.tgt[name][row, batch.tgt.paddings[row] == 0].tolist()
                for name in ("ids", "labels", "weights")
            )
            if source == 0:
                assert (labels, sum(weights), weights) == ([5] * 6 + [2], 3, (src == 3).tolist())
                assert ids == np.where(weights, [1] + [5] * 6, 3).tolist()
            else:
                assert src.tolist() == ([2] if source == 1 else [7] * 6 + [2])
                assert (ids, labels, weights) == ([1, 123 + source], [123 + source, 2], [1, 1])
    assert seen == {0, 1, 2}


def test_noise_follows_the_seed_and_the_pass(of_lines):
    def sources(**params):
        (batch,) = of_lines(
            ["abcdefghijklmnopqrstuvwxyz"], target_max_length=30, repeat_count=8, **NOISE | params
        )
        return batch.src.ids.tolist()

    assert len(set(map(tuple, sources()))) == 8
    assert sources() == sources(do_eval=True, enable_mass_for_eval=True) != sources(random_seed=1)
    assert sources(do_eval=True, denoise=None) == [[*range(5, 31), 2, 0, 0, 0]] * 8


def test_a_masked_target_is_the_sampled_source(of_sample, testdata):
    tokenizer = WpmTokenizer(testdata / "sample.wpm.voc", merge_prob=0.5)
    unmasked = {"single_column_input": True, "mass_layer": {"vocab_size": 1000, "mask_ratio": 0}}
    for batch in of_sample(
        tokenizer=tokenizer, source_max_length=30, keep_truncated=True, **unmasked
    ):
        assert np.array_equal(batch.src.ids, batch.tgt.labels)


def test_shapes_and_types(of_lines):
    lines = ["a\tb"] * 3
    assert of_lines(lines).spec.src.ids == (np.int32, (None, 8))
    assert [len(batch.src.ids) for batch in of_lines(lines, bucket_batch_limit=[2])] == [2, 1]
    fixed = of_lines(lines, pad_to_max_seq_length=True, fprop_dtype="float16", strs=False)
    assert fixed.spec.tgt.paddings == (np.float16, (8, 8))
    (batch,) = fixed
    assert batch.tgt.paddings.sum(axis=1).tolist() == [6] * 3 + [8] * 5
    assert "strs" not in batch.src
    assert of_lines(lines, packing_factor=2).spec.src.strs == (bytes, (8,))
    wide = of_lines(lines, bucket_batch_limit=[100], packing_factor=1.15, num_splits_per_client=2)
    assert (wide.global_batch_size, wide.spec.src.ids.shape) == (228, (200, 8))


def test_segments_that_the_float_type_would_merge_are_an_error(of_lines):
    params = {"packing_factor": 2100, "bucket_batch_limit": [1], "target_max_length": 4200}
    with pytest.raises(DataError, match=r"2100 segments.*float16"):
        list(of_lines(["a\tb"] * 2100, fprop_dtype=np.float16, **params))


@pytest.mark.parametrize("mode", MODES)
def test_shards_take_equal_steps(of_sample, testdata, mode):
    parts = [list(of_sample(**MODES[mode]).shard(num_shards=5, index=i)) for i in range(5)]
    assert len({tuple(batch.src.ids.shape for batch in part) for part in parts}) == 1
    batches = [batch for part in parts for batch in part]
    assert sorted(texts(batches)) == sorted(fitting_sources(testdata))
    for batch in batches:
        assert_consistent(batch)


def test_later_stages_keep_the_fields(of_sample, tmp_path):
    dataset = of_sample(**MODES["factor"])
    expected = everything(dataset)
    for later in (
        dataset.take(99).prefetch(2),
        dataset.map(lambda batch: batch),
        dataset.filter(lambda batch: batch.src.ids.any()),
        dataset.snapshot(tmp_path / "cache"),
        dataset.snapshot(tmp_path / "cache"),
        pickle.loads(pickle.dumps(dataset)),
    ):
        assert everything(later) == expected
        batch = next(iter(later))
        assert batch.src.ids is batch["src"]["ids"]
        assert later.spec.src.ids.shape == (8, 200)
        for index in range(7):
            for dealt in later.shard(num_shards=7, index=index).skip(len(expected) // 7):
                assert_consistent(dealt)


def test_a_batch_is_a_dict_with_attributes(of_lines):
    (batch,) = of_lines(["a\tb"])
    for same in (pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch), batch.copy()):
        assert same.tgt.strs.tolist() == [b"b"]
    batch.extra = 1
    assert batch["extra"] == 1 and "extra" in dir(batch)
    del batch.extra
    with pytest.raises(AttributeError, match="no field 'labels'"):
        _ = batch.src.labels


def test_batches_pass_to_jax(of_sample):
    jax = pytest.importorskip("jax")
    batch = next(iter(of_sample(strs=False, fprop_dtype=jax.numpy.bfloat16, packing_factor=2)))
    count = jax.jit(lambda batch: (batch.tgt.weights > 0).sum())
    assert (
        count(batch)
        == count(jax.device_put(batch))
        == (batch.tgt.labels > 0).sum() + ((batch.tgt.labels == 0) & (batch.tgt.weights > 0)).sum()
    )
    assert jax.device_put(batch).src.paddings.dtype == jax.numpy.bfloat16


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_pass_through_a_torch_data_loader(of_sample, workers):
    torch = pytest.importorskip("torch")
    dataset = of_sample(strs=False, packing_factor=2)
    loader = torch.utils.data.DataLoader(dataset.to_torch(), batch_size=None, num_workers=workers)
    batches = list(loader)
    assert isinstance(batches[0].src.ids, torch.Tensor)
    assert [b.src.ids.tolist() for b in batches] == [b.src.ids.tolist() for b in dataset]


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"packing_facter": 2}, TypeError, "did you mean 'packing_factor'"),
        ({"use_per_host_infeed": True}, TypeError, "does not support"),
        ({"tokenizer": "vocab.txt"}, TypeError, "tokenizer"),
        ({"bucket_batch_limit": 8}, TypeError, r"such as \[8\]"),
        ({"tokenizer_dict": {"source": None}}, ValueError, "tokenizer_dict"),
        ({"packing_factor": 0.5}, ValueError, "at least 1"),
        ({"packing_factor": 2, **MODES["buckets"]}, ValueError, "one bucket_upper_bound"),
        ({"packing_factor": "auto", "flush_every_n": 5}, ValueError, "flush_every_n"),
        ({"pad_to_max_seq_length": True, **MODES["buckets"]}, ValueError, "must be equal"),
        ({"bucket_upper_bound": [4, 8]}, ValueError, "a limit for each"),
        ({"input_file_type": "csv"}, ValueError, "input_file_type"),
        ({"input_file_type": "sentence_proto"}, ValueError, "the type 'text'"),
        ({"natural_order_model": False}, ValueError, "natural_order_model"),
        ({"mass_layer": {"vocab_size": 9}}, ValueError, "single_column_input"),
        ({"quality_score_filter_fn": abs}, ValueError, "must return a bool"),
        ({"file_pattern_task_ids": [2], "task_to_src_lang_map": [0]}, ValueError, "lang_map has 1"),
        ({"batch_mixing_partition_boundaries": [1]}, ValueError, "must rise"),
        ({"fprop_dtype": "int32"}, ValueError, "floating"),
        ({"repeat_count": 0}, ValueError, "repeat_count"),
    ],
)
def test_wrong_parameters(of_lines, params, error, message):
    with pytest.raises(error, match=message):
        of_lines(["a\tb"], **params)


def test_parameters_without_effect_are_accepted(of_sample):
    ported = of_sample(name="input", num_batcher_threads=8, target_language="de", bt_task_ids=[1])
    assert everything(ported) == everything(of_sample())
