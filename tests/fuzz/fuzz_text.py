"""Fuzzes a text parser with atheris. Only `DataError` may come out, and never a wrong record.

    pip install atheris
    PYTHONPATH=.:tests python tests/fuzz/fuzz_text.py PARSER CORPUS_FOLDER -max_total_time=600

PARSER is lines (with decompression), tables or jsonl.
An input's first byte picks the options.
"""

import gzip
import json
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
from sources import slow_readers as slow
from sources.saving import COMPRESSORS

with atheris.instrument_imports(include=["pipeline.sources", "pipeline.readers"]):
    from pipeline import DataError, readers
    from pipeline.sources.json import lines as jsonl  # noqa: F401
    from pipeline.sources.tables import delimited  # noqa: F401
    from pipeline.sources.text import (
        line_blocks,
        parallel,  # noqa: F401
    )

FOLDER = tempfile.TemporaryDirectory()
JSON_TYPES = {"t": str, "n": "float32", "i": "int16"}


def saved(data, name="file"):
    path = Path(FOLDER.name, name)
    path.write_bytes(data)
    return path


def outcome(reader, *arguments, **options):
    """The rows as lists of Python values, and whether an error ended them."""
    rows = []
    with suppress(DataError):
        for block in reader(*arguments, **options).prefetch(threads=0).blocks():
            rows += map(list, zip(*(column.tolist() for column in block.values()), strict=True))
            if len(rows) > 20_000:
                return rows, True
        return rows, False
    return rows, True


def check(got, records, skip, data):
    rows, failed = got
    kept = [each for each in records if each is not None]
    if not skip and None in records:
        kept = records[: records.index(None)]
    if failed and not rows and (b"\n" not in data or line_blocks.other_kind_of_file(data)):
        return  # The whole file was refused.
    assert len(rows) == len(kept) and failed == (not skip and None in records), (got, records)
    for row, wanted in zip(rows, kept, strict=True):
        assert all(a == b or (a != a and b != b) for a, b in zip(row, wanted, strict=True))


def fuzz_lines(choice, data):
    if choice & 32:
        return fuzz_decompression(choice, data)
    skip, path = choice & 1, saved(data)
    mode = "skip" if skip else "error"
    if choice & 2:
        path = saved(gzip.compress(data, 1), "file.gz")
    expected = slow.lines(data)
    if choice & 4:
        got = outcome(readers.read_text, path, bad_records=mode)
        check(got, [line if line is None else [line] for line in expected], skip, data)
    elif choice & 8:
        got = outcome(readers.read_parallel, {"a": path, "b": path}, bad_records=mode)
        check(got, [line if line is None else [line] * 2 for line in expected], skip, data)
    elif choice & 16:
        other = saved(data[::-1], "other")
        outcome(readers.read_parallel, {"a": path, "b": other}, max_record_bytes=40)
    else:
        encoding = ["utf-8", "utf-16", "shift_jis", "cp1252"][choice >> 6]
        outcome(readers.read_text, path, encoding=encoding, bad_records=mode, max_record_bytes=40)


def fuzz_decompression(choice, data):
    path = saved(data, "file" + list(COMPRESSORS)[choice & 3])
    line_blocks._STREAM_PIECE_BYTES = 1 << 16
    outcome(readers.read_text, path, max_record_bytes=1 << 16)


def fuzz_tables(choice, data):
    path, text, skip = saved(data), slow.decoded(data.removeprefix(b"\xef\xbb\xbf")), choice & 1
    mode = "skip" if skip else "error"
    if choice & 6 == 0:
        options = {"header": False, "quoted": False, "extra_fields": True, "bad_records": mode}
        dtypes = {"n": "float32", "i": "int16"}
        got = outcome(readers.read_tsv, path, ["t", "n", "i"], dtypes=dtypes, **options)
        records = []
        for line in slow.lines(data):
            fields = (line or "").split("\t")
            row = [fields[0], *map(slow.number, fields[1:], dtypes.values())]
            if line is None or line.strip(" \r\x0b\x0c"):
                records.append(row if len(row) == 3 and None not in row else None)
        check(got, records, skip, data)
    elif choice & 6 == 2 and text is not None and not text.startswith(("sep=", '"sep=')):
        options = {"header": False, "separator": ",", "extra_fields": True}
        records, misquoted = slow.quoted_records(text, ",")
        records = [each[:2] if len(each) > 1 else None for each in records] + [None] * misquoted
        check(outcome(readers.read_csv, path, ["a", "b"], **options), records, False, data)
    else:
        reader = readers.read_csv if choice & 8 else readers.read_tsv
        columns, header = ["a", "b"] if choice & 16 else None, True if choice & 32 else None
        dtypes = {"b": "bool" if choice & 64 else "uint64"} if columns and choice & 128 else None
        files = [path, saved(b"b,a\n1,2\n", "other"), path][: 1 + (choice & 2)]
        outcome(reader, files, columns, header=header, dtypes=dtypes, bad_records=mode)


def fuzz_jsonl(choice, data):
    path, skip = saved(data), choice & 1
    mode = "skip" if skip else "error"
    if choice & 6 == 0:
        outcome(readers.read_jsonl, path, ["t", "n"] if choice & 8 else None, bad_records=mode)
        return
    dtypes = dict(list(JSON_TYPES.items())[: (choice & 6) // 2])
    # The slow reader knows no lists or documents, and checks the encoding of unread keys too.
    if b"[" in data or re.search(rb"{\s*\n", data) or slow.decoded(data) is None:
        outcome(readers.read_jsonl, path, list(dtypes), dtypes=dtypes, bad_records=mode)
        return
    got = outcome(readers.read_jsonl, path, list(dtypes), dtypes=dtypes, bad_records=mode)
    filled = [line for line in slow.lines(data) if line is None or line.strip(" \t\r\x0b\x0c")]
    records = [slow.json_record(line, dtypes) for line in filled]
    check(got, [each and list(each.values()) for each in records], skip, data)


def seeds(parser):
    text = 'é one\r\n\n"two"\nthree 😀\n'.encode()
    packed = [compress(text * 9) for compress in COMPRESSORS.values()]
    streams = [bytes([32 + i]) + each * n for i, each in enumerate(packed) for n in (1, 2)]
    records = [{"t": f'é"{i}\\\n😀', "n": i - 0.25, "i": -i} for i in range(3)]
    samples = {
        "lines": [text, text.decode().encode("utf-16")],
        "tables": [
            b"x\t-0.5\t7\ny\t1e3\t12.0\r\n",
            b'a,b\n"x,""y""\n",1\r\n5",\n',
            b'sep=;\n"A"; "b"; \nx; 1; \n',
            b"a\tb\t\nx\ttrue\t\n",
        ],
        "jsonl": [
            "".join(json.dumps(record) + "\n" for record in records).encode(),
            '{"t":"é\\t"}\n{"t":"\\/"}\n'.encode(),
            b'{"t": [1, 2], "n": {"a": null}}\n{"t": [], "n": NaN}\n',
        ],
    }
    plain = [bytes([choice]) + each for each in samples[parser] for choice in range(0, 32, 2)]
    return plain + streams * (parser == "lines")


def main():
    parser, corpus = sys.argv.pop(1), Path(sys.argv[1])
    target = globals()[f"fuzz_{parser}"]
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds(parser)):
        (corpus / f"seed-{number}").write_bytes(seed)

    def one_input(data):
        if data:
            line_blocks._STREAM_PIECE_BYTES = 16 if len(data) & 1 and len(data) < 200 else 1 << 19
            target(data[0], data[1:])

    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
