import pytest
from sources.saving import saved

from pipeline import DataError
from pipeline.cli.formats import read_any

PAIR = {"src": "a b", "tgt": "c"}


@pytest.mark.parametrize(
    ("name", "text", "columns", "expected"),
    [
        ("a.en", "a\tb\n", None, [{"text": "a\tb"}]),
        ("a.txt.xz", "a\n", ["src"], [{"src": "a"}]),
        ("a.TSV.gz", "a b\tc\n", None, [PAIR]),
        ("a.tsv-00000-of-00001", "a b\tc\n", ["tgt"], [{"tgt": "c"}]),
        ("a.tsv", "a b\tc\n", ["x", "y"], [{"x": "a b", "y": "c"}]),
        ("a.tsv", "Source\tTarget\na\tb\n", None, [{"Source": "a", "Target": "b"}]),
        ("a.tsv", "en\tde\na b\tc\n", None, [{"en": "a b", "de": "c"}]),
        ("a.tsv", "Hello\tHallo\na b\tc\n", None, [{"src": "Hello", "tgt": "Hallo"}, PAIR]),
        ("a.tsv", "in\tin\nin\tin\n", None, [{"src": "in", "tgt": "in"}] * 2),
        ("a.tsv", "1\t2\t3\n", None, [{"column1": "1", "column2": "2", "column3": "3"}]),
        ("a.csv.bz2", "src,tgt\na b,c\n", None, [PAIR]),
        ("a.json.zst", '{"src": "a b", "tgt": "c"}', None, [PAIR]),
    ],
)
def test_the_name_picks_the_reader(tmp_path, name, text, columns, expected):
    assert list(read_any([saved(tmp_path / name, text)], columns=columns)) == expected


def test_a_given_format(tmp_path):
    files = [saved(tmp_path / "a.en", "a b\n"), saved(tmp_path / "a.csv", "c\n")]
    assert list(read_any(files, "parallel")) == [PAIR]
    assert list(read_any(files[:1], "tsv", separator=" ")) == [{"src": "a", "tgt": "b"}]
    with pytest.raises(ValueError, match="several formats"):
        read_any(files)
    with pytest.raises(DataError, match="separator=';'"):
        read_any([saved(tmp_path / "a.tsv", "a;b\nc;d\n")])


@pytest.mark.parametrize(
    "text",
    ["English\tGerman\n" + "a b\tc\n" * 10, "source\tQuelle\n" + "a\tb\n" * 10],
    ids=range(2),
)
def test_a_first_line_that_could_be_either_is_not_guessed(tmp_path, text):
    files = [saved(tmp_path / "a.tsv", text)]
    with pytest.raises(DataError, match=r"line 1: .*header=True or header=False"):
        read_any(files)
    assert len(list(read_any(files, header=False))) == 11


def test_a_title_above_a_header(tmp_path):
    files = [saved(tmp_path / "a.tsv", "Report\t\n\t\ntext\tscore\na b\t1\n")]
    with pytest.raises(DataError, match=r"line 3: .*skip_lines=2"):
        read_any(files)
    assert list(read_any(files, skip_lines=2)) == [{"text": "a b", "score": "1"}]
