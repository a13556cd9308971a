import io
import json
import shlex

from helpers import write_lines


def test_the_first_command_of_the_readme_fits_a_screen(run, testdata, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    files = [shlex.quote(str(testdata / name)) for name in ("sample.tsv", "sample.spm.model")]
    _, out, err = run("pack {} --tokenizer {} --show".format(*files))
    assert len((out + err).splitlines()) <= 24
    shown = [line for line in out.splitlines() if "│" in line]
    assert "Row 3" in out and all(line.endswith("<eos>") and len(line) <= 80 for line in shown)


def test_a_count_shows_whole_rows(run, tmp_path):
    texts = [f"{n} " + "word " * 40 for n in range(30)]
    write_lines(tmp_path / "a.txt", texts)
    out = run("pack a.txt --length 2100 --batch-size 1 --strategy ordered --show 2")[1]
    shown = [line.split("│ ")[1] for line in out.splitlines() if "│" in line]
    assert shown == [f"{text}<eos>" for text in texts[:20]]


def test_text_stays_text(run, tmp_path):
    write_lines(tmp_path / "a.jsonl", [json.dumps({"a\x07": "\x1b[2J\n\\n\u202e⟦\x9b"})])
    assert r"a\x07 │ \x1b[2J\n\\n\u202e\u27e6\x9b<eos>" in run("pack a.jsonl --show")[1]


def test_a_terminal_without_unicode(run, tmp_path, monkeypatch):
    write_lines(tmp_path / "a.jsonl", [json.dumps({"prompt": "Grüß ", "completion": "dich"})])
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert run("pack a.jsonl --show")[0] == 0
    assert rb"ids | Gr\xfc\xdf [[dich<eos>]]" in written.getvalue()
