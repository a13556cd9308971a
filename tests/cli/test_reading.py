"""What the commands take from a file, and what they refuse to guess."""

import json
import re

import numpy as np
import pytest
from sources.saving import saved

from pipeline.cli.files import with_flags


def lines(pattern, count=12):
    return "".join(pattern.replace("#", str(number)) + "\n" for number in range(count))


def records(record):
    return lines(json.dumps(record))


def first_example(out):
    """The columns of the first segment that --show printed."""
    found = re.findall(r"^ {2}[1 ] (.+?) +│ (.*?)(?:<eos>)?$", out.split("\n  2 ")[0], re.M)
    return dict(found)


PAIRS, PAIR = lines("It is #.\tEs ist #."), {"src": "It is 0.", "tgt": "Es ist 0."}
ONE = "It is 0."


@pytest.mark.parametrize(
    ("name", "text", "options", "expected"),
    [
        ("a.TSV.gz", PAIRS, "", PAIR),
        ("a.tsv-00000-of-00001", PAIRS, "--columns tgt", {"tgt": "Es ist 0."}),
        ("b.tsv", PAIRS, "--columns x,y", {"x": ONE, "y": "Es ist 0."}),
        ("b.tsv", "en\tde\n" + PAIRS, "", {"en": ONE, "de": "Es ist 0."}),
        ("b.tsv", lines("#\tIt is #.\t0.#"), "", {"column2": ONE}),
        ("b.tsv", PAIRS.replace("\n", "\t\r\n"), "", PAIR),
        ("deu.txt", PAIRS, "", PAIR),
        ("deu.txt", PAIRS, "--format text", {"text": r"It is 0.\tEs ist 0."}),
        ("a.txt.xz", lines("It is #."), "--columns src", {"src": ONE}),
        ("a.txt", lines("Well, it is #."), "", {"text": "Well, it is 0."}),
        ("a.go", lines("\treturn #"), "", {"text": r"\treturn 0"}),
        ("a.txt", records({"text": "It is #."}), "", {"text": ONE}),
        ("a.txt", "id,review\n" + lines("#,It is #."), "", {"review": ONE}),
        ("a.txt", lines("LJ-#|It is #."), "--separator '|'", {"tgt": ONE}),
        (
            "a.csv.bz2",
            lines('"3","It is #.","Es ist #."'),
            "",
            {"column2": ONE, "column3": "Es ist 0."},
        ),
        ("a.csv", "id,review,score\n" + lines("#,It is #.,0.5"), "", {"review": ONE}),
        ("a.csv", "userId;body;mood\n" + lines("u#;It is #.;glad"), "", {"body": ONE}),
        (
            "a.csv",
            "link,body,when\n" + lines("https://a.b/#,It is #.,2024-01-1#"),
            "",
            {"body": ONE},
        ),
        ("a.csv", "body,day\n" + lines("It is #.,1# March 2024 9:15 PM"), "", {"body": ONE}),
        ("a.csv", "body,remark\n" + lines("It is #.,") + "Last.,Check it.\n", "", {"body": ONE}),
        ("a.csv", "Text,summary\n" + lines("It is #.,In short #."), "", {"Text": ONE}),
        ("a.csv", "id,review\n" + lines("#,It is #."), "--columns id", {"id": "0"}),
        ("a.json.zst", f"[{json.dumps(PAIR)}]", "", PAIR),
        ("a.json", json.dumps({"data": [PAIR]}), "--field data", PAIR),
        ("a.jsonl", records({"body": "It is #.", "span": [0, 2], "x": [0.5]}), "", {"body": ONE}),
        ("a.jsonl", records({"id": "d#", "ids": [7, 8], "vector": [0.5]}), "", {"ids": "7 8"}),
        (
            "a.jsonl",
            records({"id": "#", "translation": {"en": "It is #.", "de": "Es ist #."}}),
            "",
            {"translation.en": ONE, "translation.de": "Es ist 0."},
        ),
        (
            "a.jsonl",
            records({"t": {"en": "It is #.", "de": "Ja."}}),
            "--columns t.en",
            {"t.en": ONE},
        ),
    ],
)
def test_the_text_is_found(run, tmp_path, name, text, options, expected):
    saved(tmp_path / name, text)
    status, out, err = run(f"pack {name} {options} --strategy ordered --show 1")
    assert status == 0, err
    assert first_example(out) == expected


@pytest.mark.parametrize(
    ("name", "text", "remedy"),
    [
        ("b.tsv", "Hello\tHallo\n" + PAIRS, "--no-header"),
        ("b.tsv", "Report\t\n\t\ntext\tscore\nIt is.\t1\n", "--skip-lines 2"),
        ("b.tsv", lines("It is #.;Es ist #."), "--separator ';'"),
        ("a.txt", PAIRS + "Three\tof\tthem.\n", "--format text"),
        ("a.txt", lines("It is #. ||| Es ist #."), "--format text"),
        ("a.txt", lines("LJ-#|It is #."), "--separator '|'"),
        ("a.txt", lines("464 3# 318 13"), "--format text"),
        ("a.tmx", '<?xml version="1.0"?>\n<tmx/>\n', "--format text"),
        ("deu.txt", lines("It is #.\tEs ist #.\tCC-BY 2.0 by user #"), "--columns"),
        ("a.json", json.dumps({"about": "Some pairs.", "data": [PAIR]}), "--field data"),
        ("a.csv", "mode,score\n" + lines("quick,0.#"), "--columns"),
        ("a.csv", "id,score\n" + lines("a#,0.#"), "--columns"),
        ("a.jsonl", records({"vector": [0.5, 1.5]}), "--columns"),
        ("a.jsonl", records({"prompt": "Is #?", "chosen": [{"role": "user"}]}), "--chat chosen"),
        (
            "a.jsonl",
            records({"input_ids": [5, 0], "attention_mask": [1, 0]}),
            "--columns input_ids",
        ),
    ],
)
@pytest.mark.parametrize("command", ["pack", "inspect", "vocab"])
def test_a_doubt_names_its_remedy(run, tmp_path, command, name, text, remedy):
    saved(tmp_path / name, text)
    status, out, err = run(f"{command} {name}")
    assert (status, out) == (1, "")
    assert remedy in err.splitlines()[-1]


@pytest.mark.parametrize(
    "names",
    [
        "train.en train.de",
        "train.en.gz train.de.gz",
        "train.de-en.en train.de-en.de",
        "train.en_XX train.ro_RO",
        "dev.eng_Latn dev.wol_Latn",
        "train.yo train.en",
        "src-train.txt tgt-train.txt",
        "train.source train.target",
    ],
)
def test_the_sides_of_a_corpus_are_not_read_as_one(run, tmp_path, names):
    for name, text in zip(names.split(), ("It is #.", "Es ist #."), strict=True):
        saved(tmp_path / name, lines(text))
    status, _, err = run(f"pack {names}")
    assert status == 1 and "--format parallel" in err
    assert (
        first_example(run(f"pack {names} --format parallel --strategy ordered --show")[1]) == PAIR
    )
    assert "24 read" in run(f"pack {names} --format text")[1]


def test_one_pattern_may_match_both_sides(run, tmp_path):
    for name in ("train.de", "train.en"):
        saved(tmp_path / name, lines(name))
    out = run("pack 'train.*' --format parallel --show")[1]
    assert first_example(out) == {"src": "train.de", "tgt": "train.en"}


@pytest.mark.parametrize("names", ["part.aa part.ab", "1.en 2.en", "news.txt books.txt"])
def test_parts_of_one_corpus_are(run, tmp_path, names):
    for name in names.split():
        saved(tmp_path / name, lines("It is #."))
    assert "24 read" in run(f"pack {names}")[1]
    assert "several formats" in run(f"pack {names} a.tsv")[2]


def test_a_folder_with_partitions(run, tmp_path):
    for site in ("one", "two"):
        (folder := tmp_path / "data" / f"site={site}").mkdir(parents=True)
        saved(folder / "part-0.jsonl", json.dumps({"body": f"From {site}."}))
    (tmp_path / "data" / "_SUCCESS").touch()
    out = run("pack data --strategy ordered --show")[1]
    assert "2 read" in out and first_example(out) == {"body": "From one."}


@pytest.mark.parametrize("strategy", ["dense", "concat", "bucket"])
def test_labels_stay_beside_their_tokens(run, tmp_path, strategy):
    record = {"input_ids": [5, 6, 7], "attention_mask": [1, 1, 1], "labels": [-100, 6, 7]}
    saved(tmp_path / "a.jsonl", json.dumps(record))
    out = run(f"pack a.jsonl --length 5 --strategy {strategy} --show --output out")[1]
    assert first_example(out) == {"input_ids": "5 ⟦6 7⟧"}
    labels = np.load("out/batch-00000000.npz")["labels"]
    assert labels[labels != -100].tolist() == [6, 7]


def test_advice_on_a_missing_text_can_be_followed(run, tmp_path):
    saved(tmp_path / "a.jsonl", '{"text": null}\n' + records({"text": "It is #."}))
    err = run("pack a.jsonl")[2]
    assert "line 1" in err and "out with --bad-records 'skip'" in err
    assert "bad_record 1" in run("pack a.jsonl --bad-records skip")[1]


def test_nested_keys_in_parquet(run):
    arrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    parquet.write_table(arrow.table({"id": ["a1"], "pair": [PAIR]}), "shard")
    assert first_example(run("pack shard --show")[1]) == {"pair.src": ONE, "pair.tgt": "Es ist 0."}


@pytest.mark.parametrize(
    ("names", "are_sides"),
    [
        ("c.en.txt c.yo.txt", True),
        ("questions.txt answers.txt", True),
        ("dev.en dev.yo train.en train.yo", True),
        ("dev.txt test.txt", False),
        ("xaa xab", False),
        ("part1.txt part2.txt", False),
    ],
)
def test_equally_long_files_may_be_sides_in_any_language(run, tmp_path, names, are_sides):
    for name in names.split():
        (tmp_path / name).write_text("Some words.\n" * 30)
    status, out, err = run(f"pack {names}")
    assert (status and "--format parallel" in err) if are_sides else "60 read" in out


@pytest.mark.parametrize(
    ("name", "line", "advice"),
    [
        ("a.txt", "7,0.5", "rows of numbers"),
        ("a.jsonl", '{"tokens": ["a", "b"], "ner_tags": [1, 0]}', "Choose with --columns"),
        (
            "a.jsonl --chat instruction,output",
            '{"instruction": "a", "input": "", "output": "c"}',
            "no chat template",
        ),
    ],
)
def test_numbers_tags_and_half_a_prompt_are_not_packed(run, tmp_path, name, line, advice):
    (tmp_path / name.split()[0]).write_text(f"{line}\n" * 3)
    status, _, err = run(f"pack {name}")
    assert status and advice in err


def test_advice_is_spelled_as_an_option():
    assert with_flags("or may_omit=['reasoning']") == "or --may-omit reasoning"
