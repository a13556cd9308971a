import gzip
import json
import os
import shlex
from threading import Thread

import numpy as np
import pytest
from helpers import write_lines

import pipeline


def test_pack_works_with_no_options(run):
    status, out, err = run("pack a.tsv")
    assert status == 0
    assert "Rows of 32 fit every example (the longest is 7)" in err
    for line in ("3 read", "src 9, tgt 12", "src 28.12%, tgt 37.50%", "filtered   none", "MB/s"):
        assert line in out


@pytest.mark.parametrize("strategy", ["dense", "ordered", "bucket"])
def test_saved_batches_hold_what_the_summary_says(run, tmp_path, strategy):
    command = f"pack a.tsv --length 5 --overlong drop --strategy {strategy} --output out --show"
    status, out, _ = run(command)
    assert (status, "overlong 1" in out, "src │ ab.<eos>" in out) == (
        0,
        True,
        True,
    )
    batches = [np.load(path) for path in sorted((tmp_path / "out").iterdir())]
    texts = [
        pipeline.ByteTokenizer().decode(e["src"][:-1]) for b in batches for e in pipeline.unpack(b)
    ]
    assert sorted(texts) == ["ab.", "m."]
    assert "not an empty folder" in run(command)[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("missing.txt", "no file matches"),
        ("a.tsv --length 4 --output out", "a.tsv, line 2: 'tgt' has length 7"),
        ("a.tsv --length other=4", "one for each of src, tgt"),
        ("a.tsv --tokenizer a.tsv", "a.tsv"),
        ("a.tsv --tokenizer spm.model", "there is no file or folder spm.model"),
        ("a.tsv --tokenizer ./models/t5", "there is no file or folder"),
        ("a.tsv --may-omit tools", "need conversations"),
        ("a.tsv --length 4", "set --overlong to"),
        ("a.tsv --chat q,a", "among src, tgt"),
        ("- -", "only once"),
        ("-", "standard input: there are no examples"),
        ("bad.txt", "bad.txt, line 2"),
        ("bad.txt", "--encoding"),
        ("bad.txt --no-header", "--header does not apply"),
        ("a.tsv --dtypes src=text", "must be numeric, bool or str, not 'text'"),
        ("bad.txt --dtypes text=str", "--dtypes does not apply"),
        ("empty.txt", "no examples"),
        ("'new\nline\x1b[2J'", r"new\nline\x1b[2J"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(run, tmp_path, options, message):
    (tmp_path / "bad.txt").write_bytes(b"ok\n\xff\n")
    (tmp_path / "empty.txt").touch()
    status, out, err = run(f"pack {options}")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    "files",
    [
        "a.csv",
        "a.jsonl",
        "a.tsv.gz",
        "a.en a.de --format parallel",
        "shard-00000-of-00001",
        "shard.gz",
        "cache",
    ],
)
def test_every_format_gives_the_same_batches(run, tmp_path, files):
    pairs = pipeline.read_tsv("a.tsv", ["src", "tgt"])
    write_lines(tmp_path / "a.csv", ["src;tgt", *(f"{e['src']};{e['tgt']}" for e in pairs)])
    write_lines(tmp_path / "a.jsonl", map(json.dumps, pairs))
    write_lines(tmp_path / "a.en", [e["src"] for e in pairs])
    write_lines(tmp_path / "a.de", [e["tgt"] for e in pairs])
    (tmp_path / "a.tsv.gz").write_bytes(gzip.compress((tmp_path / "a.tsv").read_bytes()))
    pipeline.write_tfrecord(pairs, "shard-00000-of-00001")
    pipeline.write_tfrecord(pairs, "shard.gz")
    pairs.snapshot("cache").build(progress=False)
    shown = [run(f"pack {each} --show")[1].split("speed")[0] for each in (files, "a.tsv")]
    assert "src 9, tgt 12" in shown[0]
    assert shown[0] == shown[1]


def test_advice_on_dtypes_can_be_followed(run, tmp_path):
    records = [{"ids": [1, 2], "n": 1}] * 300 + [{"ids": [3], "n": None}]
    write_lines(tmp_path / "a.jsonl", map(json.dumps, records))
    assert "Pass --dtypes n=object to" in run("pack a.jsonl --dtypes n=int8")[2]
    assert run("pack a.jsonl --dtypes n=object,ids=uint8 --output out")[0] == 0
    assert np.load("out/batch-00000000.npz")["ids"].dtype == np.uint8
    assert "a.jsonl --dtypes n=object --length" in run("inspect a.jsonl --dtypes n=object")[1]


def test_columns_that_are_not_used_cannot_fail(run, tmp_path):
    records = [{"text": "a", "n": 1}] * 300 + [{"text": "b", "n": None, "new": 1}]
    write_lines(tmp_path / "a.jsonl", map(json.dumps, records))
    status, out, err = run("pack a.jsonl")
    assert status == 0 and "301 read" in out and "Using text of the columns text, n" in err


def test_inspect_measures_the_examples_that_it_counts(run, tmp_path):
    write_lines(tmp_path / "a.txt", ["abc"] * 3)
    out = run("inspect a.txt --max-examples 2")[1]
    assert "A random sample of 2 examples" in out and " 8 tokens" in out


def test_inspect_samples_all_of_a_compressed_file(run, tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"a\n" * 150_000 + b"abcdefg\n" * 50_000))
    out = run("inspect a.gz --max-examples 200")[1]
    assert out.startswith("A random sample of 200 ") and "max 8" in out


def test_inspect_reports_and_its_suggestion_runs(run):
    status, out, _ = run("inspect a.tsv --tokenizer ascii --length 6")
    assert status == 0
    for line in ("min 2, median 3, p90 7", "1 examples (33.33%)", "1 tokens (4.76%)", "src 50.0%"):
        assert line in out
    assert run(out.split("Suggested: pipeline ")[1])[0] == 0


def test_inspect_counts_unknown_tokens_and_draws(run, tmp_path):
    pytest.importorskip("matplotlib")
    write_lines(tmp_path / "a.txt", ["aé"])
    assert "50.000% of tokens" in run("inspect a.txt --tokenizer ascii --image a.png")[1]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_raw_text_to_batches_in_two_commands(run, testdata, kind):
    sample = shlex.quote(str(testdata / "sample.tsv"))
    assert run(f"vocab {sample} --size 500 --type {kind}")[0] == 0
    tokenizer = pipeline.SentencePieceTokenizer("spm.model")
    assert (tokenizer.vocab_size, tokenizer.pad_id) == (500, 0)
    assert tokenizer.decode(tokenizer.encode("Grüße 日本")) == "Grüße 日本"
    assert run(f"pack {sample} --tokenizer spm.model")[0] == 0
    assert "exists" in run(f"vocab {sample}")[2]


def test_vocab_takes_symbols_and_coverage(run, testdata):
    command = f"vocab {shlex.quote(str(testdata / 'sample.tsv'))} --size 500"
    _, out, _ = run(f"{command} --symbols '<2de>,<2fr>' --character-coverage 1 --output all.model")
    assert "<2de> 4, <2fr> 5" in out
    assert run(f"{command} --character-coverage 0.98 --output most.model")[0] == 0
    every, most = map(pipeline.SentencePieceTokenizer, ("all.model", "most.model"))
    assert every.encode("<2fr> Danke").tolist().count(5) == 1
    assert len(every.encode("ß")) < len(most.encode("ß"))
    assert "cannot have a space" in run(f"{command} --symbols 'a b'")[2]


def test_inspect_suggests_another_vocabulary_if_much_is_unknown(run, tmp_path):
    write_lines(tmp_path / "a.txt", [f"{n} schöne Grüße" for n in range(20)])
    out = run("inspect a.txt --tokenizer ascii")[1]
    assert "does not suit" in out and "pipeline pack" not in out
    assert "unknown" in run("pack a.txt --tokenizer ascii")[1]
    assert run(out.split("Suggested: pipeline ")[1])[0] == 0
    assert "Suggested: pipeline pack" in run("inspect a.txt --tokenizer spm.model")[1]


@pytest.mark.parametrize("command", ["pack", "inspect", "vocab", "snapshot build -o cache"])
def test_every_command_reads_standard_input(run, testdata, command):
    status, _, err = run(f"{command} -", (testdata / "sample.tsv").read_bytes())
    assert status == 0 and "Reading standard input as tsv" in err
    err = run(f"{command} - --format jsonl".replace("vocab", "vocab --output b"), b'{"a": "b"}\n{')[
        2
    ]
    assert "standard input, line 2" in err


def test_a_named_pipe_is_read_once(run, tmp_path):
    os.mkfifo("pipe.tsv")
    writer = Thread(target=(tmp_path / "pipe.tsv").write_text, args=["One.\tEins.\n"], daemon=True)
    writer.start()
    assert "src 5, tgt 6" in run("pack pipe.tsv")[1]
    writer.join()
