import numpy as np
import pytest
from helpers import everything
from hypothesis import given
from hypothesis import strategies as st
from records import reference
from records.reference import agreeing, as_lists, entry, example, feature, field, frame
from records.strategies import DTYPES, LIST_DTYPES, contexts, copies, feature_lists

from pipeline import (
    ByteTokenizer,
    DataError,
    Dataset,
    FixedLenFeature,
    FixedLenSequenceFeature,
    VarLenFeature,
    read_tfrecord,
)
from pipeline.columns import Bytes
from pipeline.columns.spans import offsets_of
from pipeline.records.proto.sentence_pairs import SentencePairs
from pipeline.records.proto.varints import decode_varints, encode_varints

FEATURES = {name: VarLenFeature(dtype) for name, dtype in DTYPES.items()}
LISTS = {name: VarLenFeature(dtype) for name, dtype in LIST_DTYPES.items()}
INTS = {"a": VarLenFeature("int64")}


@pytest.fixture
def read(tmp_path):
    def read(records, *arguments, **options):
        (tmp_path / "a").write_bytes(frame(records))
        return read_tfrecord(tmp_path / "a", *arguments, **options).prefetch(threads=0)

    return read


def ints(*values):
    return example({"a": ("int64", values)})


@st.composite
def mutated(draw, records):
    data = bytearray(draw(records))
    for _ in range(draw(st.integers(0, 2))):
        if data:
            place = draw(st.integers(0, len(data) - 1))
            data[place] = draw(st.sampled_from([0, 1, 8, 10, 13, 18, 26, 128, 255]))
    return bytes(data)


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 1 << 22)), st.integers(1, 40))
def test_varints_agree_with_the_slow_ones(monkeypatch, numbers, slab):
    monkeypatch.setattr("pipeline.records.proto.varints._SLAB", slab)
    digits, lengths = encode_varints(np.array(numbers, np.int64))
    encoded = Bytes(digits, offsets_of(lengths))
    assert encoded.tolist() == [reference.varint(number) for number in numbers]
    values, counts, overlong = decode_varints(encoded)
    assert (values.tolist(), counts.tolist()) == (numbers, list(range(len(numbers) + 1)))
    assert not len(overlong)


examples = st.builds(example, contexts, feature_lists)


@given(st.lists(mutated(examples | st.builds(bytes.__add__, examples, examples))), copies)
def test_examples_agree_with_the_slow_parser(read, records, times):
    dataset = read(records * times, FEATURES, sequence_features=LISTS, bad_records="skip")
    expected = agreeing(reference.parse_var_len, records, DTYPES, LIST_DTYPES)
    assert repr(as_lists(dataset)) == repr(expected * times)  # As text, NaN equals itself.


sentences = st.builds(lambda text: field(1, text.encode()) + field(2, b"en"), st.text(max_size=70))
pairs = st.lists(st.builds(field, st.integers(1, 3), sentences), max_size=3).map(b"".join)


@given(st.lists(mutated(pairs)), copies)
def test_sentence_pairs_agree_with_the_slow_parser(read, records, times):
    stage = SentencePairs(read(records * times, raw=True)._stage, skip_bad=True)
    assert list(Dataset(stage)) == agreeing(reference.parse_sentence_pair, records) * times


ONE, TWO = feature("int64", [1]), feature("int64", [2])


@pytest.mark.parametrize("times", [1, 60])
@pytest.mark.parametrize(
    ("record", "values"),
    [
        (bytes.fromhex("0a160a140a0161120f1a0d0a0b01ffffffffffffffffff01"), [1, -1]),
        (ints(1) + ints(2), [2]),
        (field(1, field(1, field(2, ONE) + field(1, b"a"))), [1]),
        (b"\x18\x05\x21" + bytes(8) + ints(1) + field(300, b"?"), [1]),
        (field(1, b"\x15" + bytes(4) + entry("a", ONE + b"\x20\x07")), [1]),
        (
            field(1, entry("a", field(3, field(1, b"\1\2") + b"\x08\3" + field(1, b"\4")))),
            [1, 2, 3, 4],
        ),
        (field(1, entry("a", feature("int64", [5, 300], packed=False))), [5, 300]),
        (field(1, entry("a", ONE + TWO)), [1, 2]),
        (field(1, entry("a", ONE + feature("bytes", [b"x"]) + TWO)), [2]),
        (example({"a": (None, None)}), []),
        (example({"a\0": ("int64", [1]), "": ("int64", [2])}), []),
        (b"", []),
    ],
)
def test_unusual_but_legal_messages(read, record, values, times):
    assert as_lists(read([record] * times, INTS)) == [{"a": values}] * times


@pytest.mark.parametrize("before", [2, 100])
@pytest.mark.parametrize(
    "record",
    [
        ints(1)[:-1],
        b"\x0a" + b"\xff" * 9 + b"\x01",
        b"\x0a" + b"\x80" * 10 + b"\x00",
        b"\x02\x00",
        b"\x0b",
        field(1, entry("a", field(3, field(1, b"\x80")))),
        field(1, entry("a", field(3, field(1, b"\x80" * 10 + b"\1")))),
    ],
)
def test_a_malformed_record_is_located_after_those_before_it(read, record, before):
    iterator = iter(read([ints(7)] * before + [record, ints(8)], INTS))
    assert as_lists(next(iterator) for _ in range(before)) == [{"a": [7]}] * before
    offset = len(frame([ints(7)] * before))
    with pytest.raises(DataError, match=f"a, the record at byte {offset}: .* well-formed"):
        next(iterator)


def test_fixed_shapes_and_defaults(read):
    features = {
        "a": FixedLenFeature((2, 2), np.int32, default=[9, 8, 7, 6]),
        "f": FixedLenFeature((), float, default=0.5),
        "s": FixedLenFeature((), str, default="nö"),
        "b": FixedLenFeature([2], bytes, default=["x", b"\xff"]),
    }
    full = {
        "a": ("int64", [1, 2, 3, 4]),
        "f": ("float32", [2.0]),
        "s": ("bytes", ["é".encode()]),
        "b": ("bytes", [b"\0", b""]),
    }
    dataset = read([b"", example(full), example({"a": (None, None)})], features)
    default = {"a": [[9, 8], [7, 6]], "f": 0.5, "s": "nö", "b": [b"x", b"\xff"]}
    given = {"a": [[1, 2], [3, 4]], "f": 2.0, "s": "é", "b": [b"\0", b""]}
    assert as_lists(dataset) == [default, given, default]
    assert dataset.spec["a"] == (np.int32, (2, 2))
    assert dataset.spec["f"] == (np.float32, ())


@pytest.mark.parametrize(
    ("held", "wanted", "cause"),
    [
        (("int64", [1, 2]), FixedLenFeature((), int, 0), r"has 2 value\(s\), but the shape"),
        (("int64", []), FixedLenFeature((), int, 0), "has 0 value"),
        ((None, None), FixedLenFeature((), str), "is missing"),
        (("int64", [1]), VarLenFeature(float), "holds int64 values, not float32"),
        (("bytes", [b"\xc3", b"\xa9"]), VarLenFeature(str), "is not valid UTF-8"),
        (("int64", [2**31]), VarLenFeature("int32"), "holds a value that does not fit in int32"),
        (("int64", [-1]), VarLenFeature("uint64"), "holds a value that does not fit"),
        (("int64", [2]), FixedLenFeature((), bool), "holds a value that does not fit"),
        (("float32", [1e9]), VarLenFeature("float16"), "holds a value that does not fit"),
        (("int64", [1, 2, 3]), FixedLenSequenceFeature([2], int), "has 3 value"),
    ],
)
def test_a_record_that_does_not_fit_the_spec(read, held, wanted, cause):
    with pytest.raises(DataError, match=f"byte 0: feature 'a' {cause}"):
        list(read([example({"a": held})], {"a": wanted}))
    iterator = iter(read([example({"a": held})] * 2, {"a": wanted}, bad_records="skip"))
    assert list(iterator) == []
    assert iterator.stats["filtered"] == {"bad_record": 2}


def test_feature_lists(read):
    records = [example({"a": ("int64", [1])}, {"x": ("float32", [[1, 2], [3, 4]])}), ints(2)]
    steps = {"x": FixedLenSequenceFeature([2], float, allow_missing=True)}
    dataset = read(records, INTS, sequence_features=steps)
    assert as_lists(dataset) == [{"a": [1], "x": [[1, 2], [3, 4]]}, {"a": [2], "x": []}]
    assert next(iter(dataset.batch(2)))["x"].shape == (2, 2, 2)
    with pytest.raises(DataError, match="allow_missing"):
        list(read(records, sequence_features={"x": FixedLenSequenceFeature([2], float)}))
    with pytest.raises(DataError, match=r"has 2 value\(s\) in a step"):
        list(read(records, sequence_features={"x": FixedLenSequenceFeature((), float, True)}))


def test_the_spec_is_inferred(read):
    def record(n):
        context = {
            "label": ("int64", [n]),
            "ids": ("int64", range(n)),
            "text": ("bytes", ["grüß\n".encode()]),
            "png": ("bytes", [b"\x89PNG"]),
            "tensor": ("bytes", [b"\1\0\0\0"]),
            "words": ("bytes", [b"a"] * n),
        }
        return example(context, {"x": ("float32", [[1, 2]] * n), "y": ("int64", [range(n)])})

    dataset = read([record(1), record(2)])
    assert dataset.spec == {
        "ids": (np.int64, (None,)),
        "label": (np.int64, ()),
        "png": (bytes, ()),
        "tensor": (bytes, ()),
        "text": (str, ()),
        "words": (str, (None,)),
        "x": (np.float32, (None, 2)),
        "y": (np.int64, (None,)),
        "y_lengths": (np.int64, (None,)),
    }
    ids = next(iter(dataset.tokenize(ByteTokenizer(), eos=False)))["text"]
    assert ByteTokenizer().decode(ids) == "grüß\n"


def test_what_an_inferred_spec_did_not_foresee_is_never_dropped(read):
    early = [ints(1)] * 1000
    other = example({"b": ("int64", [7])})
    odd = read([*early, ints(1, 2), example({"a": ("float32", [0.5])}), other])
    assert [np.asarray(each["a"]).tolist() for each in odd][999:] == [1, [1, 2], [0.5], None]
    with pytest.raises(DataError, match=r"the record at byte \d+: 'a' is"):
        list(odd.batch(2))
    assert len(list(read([*early, other], bad_records="skip").batch(1))) == 1000
    *_, feature = read([*early, ints(1) + example({"b": ("int64", [7])})])
    assert feature["b"].tolist() == [7]
    *_, steps = read([*early, example({}, {"c": ("int64", [[1, 2], [3]])}) + ints(1)])
    assert [step.tolist() for step in steps["c"]] == [[1, 2], [3]]


def test_inference_ignores_bad_records(read):
    records = [example({"b": ("int64", [1])}) + b"\x0b", ints(1)]
    assert as_lists(read(records, bad_records="skip")) == [{"a": 1}]


@pytest.mark.parametrize("features", [None, INTS])
@pytest.mark.parametrize(
    "record",
    [
        b"\x08\x05",
        b"\x09" + bytes(8) + field(3, b"brain.Event:2"),
        field(1, field(1, b"Hello there")) + field(2, field(1, b"Hallo")),
        field(1, ints(1)),
        field(1, b"\x08\x01"),
    ],
    ids=["a number", "an event", "a sentence pair", "a list of Examples", "a nested number"],
)
def test_another_type_of_message_is_not_read_as_an_empty_example(read, record, features):
    for before in (0, 3):
        with pytest.raises(DataError, match="raw=True"):
            list(read([ints(1)] * before + [record], features))


def test_inference_points_to_raw_for_other_messages(read):
    with pytest.raises(DataError, match="raw=True"):
        read([b"some text"])
    assert everything(read([])) == []


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: VarLenFeature("complex64"), "dtype must be"),
        (lambda: VarLenFeature(None), "dtype must be"),
        (lambda: FixedLenFeature([None], int), "whole number"),
        (lambda: FixedLenFeature([2], int, 7), "does not fill"),
        (lambda: FixedLenFeature((), int, 1.5), "not of dtype"),
        (lambda: FixedLenFeature((), float, "1"), "not of dtype"),
        (lambda: FixedLenFeature((), bytes, 3), "not of dtype"),
        (lambda: read_tfrecord("a", ["x"]), "must be a dict"),
        (lambda: read_tfrecord("a", {"x": int}), "FixedLenFeature"),
        (lambda: read_tfrecord("a", {}), "is empty"),
        (lambda: read_tfrecord("a", INTS, raw=True), "no features"),
        (lambda: read_tfrecord("a", INTS, sequence_features=INTS), "read only one"),
    ],
)
def test_a_wrong_spec_fails_where_it_is_written(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_state_from_another_spec_is_refused(read):
    state = iter(read([ints(1)], INTS)).state_dict()
    with pytest.raises(ValueError, match="other parameters"):
        iter(read([ints(1)], {"a": FixedLenFeature((), int)})).load_state_dict(state)


def test_lingvos_files(lingvo_data):
    folder = lingvo_data / "tasks/mt/testdata"
    for path in (*folder.glob("translate_ende*"), folder / "wmt14_ende_wpm_32k_test.tfrecord"):
        records, _ = reference.unframe(path.read_bytes())
        spec = read_tfrecord(path).spec
        dtypes = {name: getattr(each.dtype, "name", "bytes") for name, each in spec.items()}
        dataset = read_tfrecord(path, {name: VarLenFeature(kind) for name, kind in dtypes.items()})
        assert as_lists(dataset) == [reference.parse_var_len(each, dtypes) for each in records]
    log = lingvo_data / "core/ops/testdata/events.out.tfevents.test"
    events = [event["record"] for event in read_tfrecord(log, raw=True)]
    assert frame(events) == log.read_bytes()
    assert b"brain.Event" in events[0]
    with pytest.raises(DataError, match="raw=True"):
        read_tfrecord(log)
