"""Generates cases for testdata/lingvo/record.py. Their files go in the current folder."""

import struct
from pathlib import Path

import google_crc32c
import numpy as np

from tests.lingvo.comparing import make_tokenizer

SAMPLE = Path(__file__).parents[2] / "testdata"
WORDS = (SAMPLE / "sample.tsv").read_text("utf-8").split()
ODD_WORDS = [
    *(
        "<unk>",
        "<s>",
        "</s>",
        "<UNK>",
        "<noise>",
        "<Epsilon>x",
        "<sorw",
        "a<text_only>b",
        "▁",
        "a▁b",
    ),
    *(
        "é",
        "e\u0301",
        "ß",
        "日本語",
        "😀",
        "\u00a0",
        "\u3000",
        "\u2028",
        "\x0b",
        "\x0c",
        "\x1c",
        "\x7f",
    ),
    *("", " ", '"', '"quoted"', "1,234.5", "\\", "{|}", "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa"),
]


def write_sentence_pairs(path, pairs):
    def field(number, payload):
        size = len(payload)
        varint = [size] if size < 128 else [size & 127 | 128, size >> 7]
        return bytes([number << 3 | 2, *varint]) + payload

    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    with path.open("wb") as file:
        for src, tgt in pairs:
            record = field(1, field(1, src.encode()) + field(2, b"en"))
            record += field(2, field(1, tgt.encode()) + field(2, b"fr"))
            file.write(checked(struct.pack("<Q", len(record))) + checked(record))
    return path


def write(rng, content):
    path = Path(f"{rng.getrandbits(64):x}.txt")
    path.write_bytes(content.encode())
    return str(path)


def text(rng, most_words=6):
    words = range(rng.randint(1, most_words))
    return " ".join(rng.choice(ODD_WORDS if rng.random() < 0.15 else WORDS) for _ in words)


def tokenizer_description(rng, kinds):
    kind = rng.choice(kinds)
    options = {"append_eos": rng.random() < 0.8}
    if kind == "wpm":
        pieces = (SAMPLE / "sample.wpm.voc").read_text("utf-8").split()
        if rng.random() < 0.5:  # Other priorities, missing characters and duplicates.
            pieces[3:] = rng.sample(pieces[3:], 700) + rng.sample(pieces[3:], 20)
        path = write(rng, "".join(f"{piece}\t-1.5\n" for piece in pieces))
        return {"class": "WpmTokenizer", "vocab_filepath": path, **options}
    if kind == "spm":
        model = str(SAMPLE / "sample.spm.model")
        return {"class": "SentencePieceTokenizer", "spm_model": model, **options}
    if kind == "words":
        tokens = ["<unk>", "<s>", "</s>", *dict.fromkeys(rng.sample(WORDS, 2500))]
        numbered = rng.random() < 0.5
        lines = [
            f"{token}\t{id}\n" if numbered else f"{token}\n" for id, token in enumerate(tokens)
        ]
        return {
            "class": "VocabFileTokenizer",
            "token_vocab_filepath": write(rng, "".join(lines)),
            "load_token_ids_from_vocab": numbered,
            "tokens_delimiter": rng.choice([" ", " ", " ,"]),
            **options,
        }
    return {"class": "AsciiTokenizer", **options}


def tokenizer(rng):
    description = tokenizer_description(rng, ["ascii", "ascii", "spm", "words", "words", "wpm"])
    texts = [
        rng.choice(["", " ", "\t"]).join(text(rng) for _ in range(rng.randrange(3))) for _ in "1234"
    ]
    return {
        "tokenizer": {**description, "pad_to_max_length": rng.random() < 0.7},
        "texts": [*texts, text(rng)],
        "max_length": rng.choice([1, 2, 5, 12, 30, 100]),
    }


def pack_sequences(rng):
    widths, count = [rng.randint(1, 24), rng.randint(1, 24)], rng.randint(1, 60)
    share = rng.choice([0.2, 0.5, 1.1])
    lengths = [[rng.randint(0, 1 + int(share * w)) for _ in range(count)] for w in widths]
    return {"arguments": [*lengths, rng.choice([0, rng.randint(1, count + 2)]), *widths]}


def pack_single_sequence(rng):
    width, least = rng.randint(1, 30), rng.choice([0, 1, 1])
    most = rng.randint(1, width)
    lengths = [rng.randint(least, most) for _ in range(rng.randint(1, 60))]
    return {"arguments": [lengths, width, rng.random() < 0.3]}


def apply_packing(rng):
    count, steps, width = rng.randint(1, 8), rng.randint(1, 6), rng.randint(1, 14)
    segment_ids, indices = [], []
    for _ in range(rng.randint(1, 5)):
        cells = []
        for number, example in enumerate(rng.sample(range(count), rng.randint(0, count)), 1):
            cells += [(0, 0)] * rng.choice([0, 0, 0, 2]) + [(number, example)] * rng.randint(
                1, steps
            )
        cells = (cells + [(0, 0)] * width)[:width]
        segment_ids.append([number for number, _ in cells])
        indices.append([example for _, example in cells])
    dtype = rng.choice(["int32", "int64", "float32", "float64", "string"])
    if dtype == "string":
        values, padding = [text(rng, 2) for _ in range(count)], rng.choice(["\t", "", " | "])
    else:
        shape = rng.choice([[count], [count, steps], [count, steps, 3], [count, steps, 2, 2]])
        values = np.reshape([rng.randint(-99, 99) for _ in range(np.prod(shape))], shape).tolist()
        padding = rng.choice([0, 1, -1])
    return {"dtype": dtype, "arguments": [values, padding, segment_ids, indices]}


def text_packed_input(rng):
    params = {"require_sequential_order": True, "repeat_count": rng.choice([1, 1, 2, 3, -1])}
    kinds = ["ascii"] * 4 + ["words"] * 3 + ["wpm"]
    params["tokenizer"] = tokenizer_description(rng, kinds)
    if rng.random() < 0.25:
        sides = rng.choice([["src"], ["tgt"], ["src", "tgt"]])
        params["tokenizer_dict"] = {side: tokenizer_description(rng, kinds) for side in sides}
    scale = 6 if params["tokenizer"]["class"] == "AsciiTokenizer" else 2
    params["source_max_length"] = rng.choice([None, scale * rng.randint(3, 12)])
    params["target_max_length"] = rng.choice([None, *[scale * rng.randint(3, 12)] * 5])
    params |= _batching(rng, scale) | _labelling(rng)
    for name, chance, value in (
        ("keep_truncated", 0.3, True),
        ("flush_every_n", 0.25, rng.randint(1, 12)),
        ("fprop_dtype", 0.15, rng.choice(["float16", "float64"])),
        ("num_splits_per_client", 0.1, 2),
    ):
        if rng.random() < chance:
            params[name] = value
    params |= rng.choice(
        [{}] * 3
        + [{"input_file_type": "sentence_proto"}, {"single_column_input": True}]
        + [{"quality_score_filter_fn": rng.choice([0.3, 0.7])}]
    )
    params["file_pattern"], lingvo_pattern = _files(rng, params)
    return {
        "params": params,
        "lingvo_params": {"file_pattern": lingvo_pattern},
        "batches": 200 if params["repeat_count"] > 0 else 12,
    }


def _batching(rng, scale):
    count = rng.choice([1, 1, 1, 2, 3])
    params = {
        "bucket_upper_bound": sorted(rng.sample(range(2 * scale, 14 * scale), count)),
        "bucket_batch_limit": [rng.randint(1, 5) for _ in range(count)],
    }
    if count == 1 and rng.random() < 0.8:
        params["packing_factor"] = rng.choice([1, 1.15, 1.5, 1.7, 2, 2.5, 4])
        params["pad_to_max_seq_length"] = rng.random() < 0.3
    return params


def _labelling(rng):
    if rng.random() < 0.6:
        return {}
    return {
        "file_pattern_task_ids": rng.choice([[], [rng.randrange(3)]]),
        "task_to_src_lang_map": rng.choice([[], [7, 8, 9]]),
        "task_to_tgt_lang_map": rng.choice([[], [4, 0, 6]]),
    }


def _files(rng, params):
    """Our pattern, and Lingvo's, which lacks the lines that it is known to keep wrongly."""
    extra = ["x"] * rng.choice([0, 0, 0, 2])
    scores = ["0.1", "0.3", " 0.5 ", "7e-1", "1", "-2", "nan"]
    rows = [[text(rng), text(rng), rng.choice(scores)] for _ in range(rng.randint(1, 30))]
    rows = [["a", "b", "1"], *rows]  # It always passes, so that endless input gives batches.
    tokenizers = [
        make_tokenizer(params.get("tokenizer_dict", {}).get(side, params["tokenizer"]))
        for side in ("src", "tgt")
    ]
    verdicts = [(row, _difference(row, params, tokenizers)) for row in rows]
    ours = [row for row, verdict in verdicts if verdict != "only we keep it"]
    theirs = [row for row, verdict in verdicts if verdict is None]
    if params.get("input_file_type") == "sentence_proto":
        paths = [Path(write(rng, "")), Path(write(rng, ""))]
        for path, kept in zip(paths, (ours, theirs), strict=True):
            write_sentence_pairs(path, [row[:2] for row in kept])
        return [f"tfrecord:{path}" for path in paths]
    fields = 3 if "quality_score_filter_fn" in params else 2
    fields = rng.choice([1, 2]) if params.get("single_column_input") else fields
    end = rng.choice(["\n", "\n", "\r\n"])
    patterns = []
    for kept in (ours, theirs):
        lines = ["\t".join(row[:fields] + extra) + end for row in kept]
        cut = rng.randint(1, len(lines))
        paths = sorted(write(rng, "") for _ in "12")
        for path, part in zip(paths, (lines[:cut], lines[cut:]), strict=True):
            Path(path).write_bytes("".join(part).encode())
        patterns.append("text:" + ",".join(paths))
    return patterns


def _difference(row, params, tokenizers):
    """Which of the differences listed in docs/lingvo-reference.md a line runs into, if any."""
    texts = [row[0]] * 2 if params.get("single_column_input") else row[:2]
    target = params["target_max_length"] or params["bucket_upper_bound"][-1]
    widths = [params["source_max_length"] or target, target]
    keeps = params.get("keep_truncated")
    if "quality_score_filter_fn" in params:
        score = np.float32(row[2])
        if np.isnan(score) or (keeps and score <= np.float32(params["quality_score_filter_fn"])):
            return "only Lingvo keeps it"
    if keeps and "" in texts and "input_file_type" not in params:
        return "only Lingvo keeps it"
    verdict = None
    for side, tokenizer, width in zip(texts, tokenizers, widths, strict=True):
        ids = tokenizer.encode(side).tolist() + [tokenizer.eos_id] * tokenizer.append_eos
        if not ids and params.get("packing_factor"):
            return "only Lingvo keeps it"  # Until it packs, which moves the border of the batch.
        if len(ids) > width and not keeps:
            return "only Lingvo keeps it" if _seems_to_fit(tokenizer, ids, width) else None
        if len(ids) == width and not keeps and not tokenizer.append_eos:
            verdict = "only we keep it"
    return verdict


def _seems_to_fit(tokenizer, ids, width):
    return type(tokenizer).__name__ == "AsciiTokenizer" or ids[width - 1] == tokenizer.eos_id
