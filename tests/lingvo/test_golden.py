"""The arrays that Lingvo's own tests expect: from its files, and from inputs written here."""

import struct

import numpy as np
import pytest
from helpers import write_lines

from pipeline import SentencePieceTokenizer, TextPackedInput, WpmTokenizer
from tests.lingvo.cases import write_sentence_pairs

EN_DE = [("Too much has changed.", "Dafür hat sich zu viel verändert."), ("Hello!", "Hallo!")]
EN_FR = [
    ("I love paragliding!", "J'adore le parapente!"),
    ("vol biv paragliding", "vol biv parapente"),
]
PIECES = dict(
    zip(
        [
            109,
            251,
            98,
            595,
            1009,
            245,
            326,
            129,
            4,
            115,
            276,
            18,
            66,
            197,
            446,
            458,
            419,
            284,
            323,
            1411,
            571,
            456,
            409,
            13,
            281,
        ],
        [
            "▁T",
            "oo",
            "▁m",
            "uch",
            "▁has",
            "▁ch",
            "ang",
            "ed",
            ".",
            "▁H",
            "ell",
            "o",
            "!",
            "▁D",
            "af",
            "ür",
            "▁hat",
            "▁sich",
            "▁zu",
            "▁viel",
            "▁ver",
            "än",
            "der",
            "t",
            "all",
        ],
        strict=True,
    )
)


def numbers(*rows):
    return [[int(number) for number in row.split()] for row in rows]


def write_vocabulary(path):
    """The expected pieces under their ids, and in unused ids the merges that lead to them."""
    steps = [
        piece[:length]
        for piece in sorted(PIECES.values(), key=len, reverse=True)
        for length in range(2, len(piece))
    ]
    characters = sorted(set("".join(PIECES.values())))
    others = [each for each in dict.fromkeys(steps + characters) if each not in PIECES.values()]
    named = {0: "<unk>", 1: "<s>", 2: "</s>", **PIECES}
    spare = iter(others + [f"<unused{i}>" for i in range(2000)])
    return write_lines(path, [named.get(id) or next(spare) for id in range(2000)])


@pytest.fixture(params=["lingvo_data", "written"])
def inputs(request, tmp_path):
    if request.param == "lingvo_data":
        mt = request.getfixturevalue("lingvo_data") / "tasks/mt"
        text, protos = mt / "testdata/en_de.text", mt / "testdata/en_fr.tfrecord"
        vocabulary = mt / "wpm-ende-2k.voc"
    else:
        text = write_lines(tmp_path / "en_de.text", map("\t".join, EN_DE))
        protos = write_sentence_pairs(tmp_path / "en_fr.tfrecord", EN_FR)
        vocabulary = write_vocabulary(tmp_path / "wpm.voc")
    return {"text": text, "protos": protos, "wpm": WpmTokenizer(vocabulary, vocab_size=2000)}


def golden_input(**params):
    return TextPackedInput(
        require_sequential_order=True, flush_every_n=0, bucket_batch_limit=[2], **params
    )


def test_packed_text(inputs):
    dataset = golden_input(
        file_pattern=f"text:{inputs['text']}",
        tokenizer=inputs["wpm"],
        repeat_count=2,
        source_max_length=16,
        target_max_length=20,
        packing_factor=2,
    )
    (batch,) = dataset
    assert dataset.global_batch_size == dataset.GlobalBatchSize() == 4
    assert batch.src.ids.tolist() == numbers(
        "109 251 98 595 1009 245 326 129 4 2 115 276 18 66 2 0",
        "115 276 18 66 2 109 251 98 595 1009 245 326 129 4 2 0",
    )
    assert batch.src.segment_ids.tolist() == [[1] * 10 + [2] * 5 + [0], [1] * 5 + [2] * 10 + [0]]
    assert batch.src.segment_pos.tolist() == [
        [*range(10), *range(5), 0],
        [*range(5), *range(10), 0],
    ]
    assert batch.tgt.ids.tolist() == numbers(
        "1 197 446 458 419 284 323 1411 571 456 409 13 4 1 115 281 18 66 0 0",
        "1 115 281 18 66 1 197 446 458 419 284 323 1411 571 456 409 13 4 0 0",
    )
    assert batch.tgt.labels.tolist() == numbers(
        "197 446 458 419 284 323 1411 571 456 409 13 4 2 115 281 18 66 2 0 0",
        "115 281 18 66 2 197 446 458 419 284 323 1411 571 456 409 13 4 2 0 0",
    )
    assert batch.tgt.segment_ids.tolist() == [
        [1] * 13 + [2] * 5 + [0, 0],
        [1] * 5 + [2] * 13 + [0, 0],
    ]
    assert batch.tgt.segment_pos.tolist() == [
        [*range(13), *range(5), 0, 0],
        [*range(5), *range(13), 0, 0],
    ]
    assert batch.src.strs.tolist() == [
        b"Too much has changed.\tHello!",
        b"Hello!\tToo much has changed.",
    ]
    assert batch.tgt.strs.tolist() == [
        "Dafür hat sich zu viel verändert.\tHallo!".encode(),
        "Hallo!\tDafür hat sich zu viel verändert.".encode(),
    ]
    floats = {"weights", "paddings", "segment_ids"}
    for side in batch.values():
        for name in side.keys() - {"strs"}:
            assert side[name].dtype == (np.float32 if name in floats else np.int32)


def test_sentence_protos(inputs):
    dataset = golden_input(
        file_pattern=f"tfrecord:{inputs['protos']}",
        input_file_type="sentence_proto",
        repeat_count=1,
        pad_to_max_seq_length=True,
        source_max_length=22,
        target_max_length=24,
    )
    (batch,) = dataset
    assert dataset.global_batch_size == 2
    assert len(batch.src) == 8
    for side, width in (("src", 22), ("tgt", 24)):
        for name, spec in dataset.spec[side].items():
            assert spec.shape == batch[side][name].shape == ((2,) if name == "strs" else (2, width))
    assert batch.src.strs.tolist() == [b"I love paragliding!", b"vol biv paragliding"]
    assert batch.tgt.strs.tolist() == [b"J'adore le parapente!", b"vol biv parapente"]
    assert batch.src.ids.tolist() == numbers(
        "13 3 16 19 26 9 3 20 5 22 5 11 16 13 8 13 18 11 35 2 0 0",
        "26 19 16 3 6 13 26 3 20 5 22 5 11 16 13 8 13 18 11 2 0 0",
    )
    assert batch.tgt.ids.tolist() == numbers(
        "1 14 32 5 8 19 22 9 3 16 9 3 20 5 22 5 20 9 18 24 9 35 0 0",
        "1 26 19 16 3 6 13 26 3 20 5 22 5 20 9 18 24 9 0 0 0 0 0 0",
    )
    assert batch.tgt.labels.tolist() == numbers(
        "14 32 5 8 19 22 9 3 16 9 3 20 5 22 5 20 9 18 24 9 35 2 0 0",
        "26 19 16 3 6 13 26 3 20 5 22 5 20 9 18 24 9 2 0 0 0 0 0 0",
    )


def test_truncation(inputs):
    (batch,) = golden_input(
        file_pattern=f"text:{inputs['text']}",
        tokenizer=inputs["wpm"],
        repeat_count=1,
        source_max_length=5,
        target_max_length=5,
        keep_truncated=True,
    )
    assert batch.src.ids.tolist() == numbers("109 251 98 595 1009", "115 276 18 66 2")
    assert batch.tgt.ids.tolist() == numbers("1 197 446 458 419", "1 115 281 18 66")
    assert batch.tgt.labels.tolist() == numbers("197 446 458 419 284", "115 281 18 66 2")


def write_sentencepiece_model(path):
    """A unigram model of 1,024 pieces that has the expected ones under their ids."""
    named = {136: "▁H", 263: "ell", 36: "o", 779: "▁world", 185: "!", 109: "▁w", 534: "hy"}

    def piece(id):
        text, kind = {0: ("<unk>", 2), 1: ("<s>", 3), 2: ("</s>", 3)}.get(id) or (
            named.get(id, f"#{id}"),
            1,
        )
        body = b"\n%c%b\x15%b\x18%c" % (
            len(text.encode()),
            text.encode(),
            struct.pack("<f", -1),
            kind,
        )
        return b"\n%c%b" % (len(body), body)

    path.write_bytes(b"".join(map(piece, range(1024))))
    return path


@pytest.mark.parametrize("origin", ["lingvo_data", "written"])
def test_sentencepiece(request, tmp_path, origin):
    if origin == "written":
        model = write_sentencepiece_model(tmp_path / "en.model")
    else:
        model = request.getfixturevalue(origin) / "core/testdata/en-1k.spm.model"
    tokenizer = SentencePieceTokenizer(model, vocab_size=1024)
    ids, labels, paddings = tokenizer.strings_to_ids(["Hello world!", "why"], 6)
    assert labels.tolist() == numbers("136 263 36 779 185 2", "109 534 2 0 0 0")
    assert ids.tolist() == numbers("1 136 263 36 779 185", "1 109 534 2 0 0")
    assert paddings.tolist() == numbers("0 0 0 0 0 0", "0 0 0 1 1 1")
    assert tokenizer.ids_to_strings(labels, [6, 3]) == ["Hello world!", "why"]
