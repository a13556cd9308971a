import csv
import io
import tracemalloc
from functools import partial

import numpy as np
import pytest
from helpers import assert_resumes_everywhere
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sources import slow_readers as slow
from sources.saving import filtered, rows_and_error, rows_of, saved

from pipeline import DataError
from pipeline.columns import Text
from pipeline.readers import read_csv, read_tsv
from pipeline.sources.bad_records import BadRows
from pipeline.sources.tables.numbers import parse_numbers

PAIR = ["src", "tgt"]


@pytest.fixture
def table(tmp_path, suffix):
    return lambda text, name="a": saved(tmp_path / f"{name}{suffix}", text)


@given(
    rows=st.lists(st.lists(st.text('ab,;" \n\ré', max_size=6), min_size=3, max_size=3), max_size=9),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    separator=st.sampled_from(",;\t"),
)
def test_reads_what_the_csv_module_writes(tmp_path, small_pieces, rows, quoting, separator):
    text = io.StringIO()
    csv.writer(text, quoting=quoting, delimiter=separator).writerows([["a", "b", "c"], *rows])
    kept = [row for row in rows if any(row) or quoting == csv.QUOTE_ALL]
    assert rows_of(read_csv(saved(tmp_path / "a", text.getvalue()))) == kept


@settings(max_examples=300)
@given(st.lists(st.sampled_from(['"', '"', ",", ",", "a", "\n", "\r\n", '""', " ", "a,a\n"])))
@example(['"', "\r\n", '"', ",", "a\r"])  # Found by atheris: taken for CR line ends.
def test_any_quoting_matches_the_slow_reader(tmp_path, small_pieces, parts):
    records, misquoted = slow.quoted_records("".join(parts), ",")
    good = next((at for at, fields in enumerate(records) if len(fields) < 2), len(records))
    path = saved(tmp_path / "a", "".join(parts))
    options = {"header": False, "separator": ",", "extra_fields": True}
    rows, error = rows_and_error(read_csv(path, PAIR, **options))
    assert rows == [fields[:2] for fields in records[:good]]
    assert bool(error) == (misquoted or good < len(records))


@settings(max_examples=200)
@given(
    texts=st.lists(
        st.text("0123456789-.e_ ", max_size=5)
        | st.from_regex(r"-?[0-9]{1,19}(\.[0-9]{1,17})?", fullmatch=True)
        | st.floats().map(repr),
        max_size=6,
    ),
    dtype=st.sampled_from(["float64", "float32", "float16", "int64", "uint64", "int8", "uint8"]),
)
@example(["9007199254740993", "0.3", "-0"], "float64")
@example(["12.0", "1e2", "9223372036854775807"], "int64")
@example(["1e999999999999", "-1", "65519"], "uint64")
def test_numbers_match_the_slow_reader(texts, dtype):
    expected = [slow.number(text, dtype) for text in texts]
    try:
        values = parse_numbers("n", Text.from_rows(texts), np.dtype(dtype))
    except BadRows as bad:
        assert bad.rows.tolist() == [at for at, value in enumerate(expected) if value is None]
    else:
        assert values.dtype == dtype and repr(values.tolist()) == repr(expected)


@pytest.mark.parametrize(
    "text",
    [
        "a\tb\nc\td\n",
        "src\ttgt\na\tb\nc\td",
        "\n\nSRC \t Tgt\r\na\tb\r\n\r\n   \nc\td\n\t\n\t\n",
        "id\ttgt\tsrc\n1\tb\ta\n2\td\tc\n",
        '"src"\t"tgt"\n"a"\t"b"\n"c"\t"d"\n',
        "src\ttgt\t\na\tb\t\nc\td\n",
        "src\ttgt\r\r\na\tb\r\r\n\r\r\nc\td\r\r\n",
        "a\tb\t\nc\td\t\n",
    ],
)
def test_forms_of_a_tsv(table, small_pieces, text):
    assert rows_of(read_tsv([table(text)] * 2, PAIR)) == [["a", "b"], ["c", "d"]] * 2


@pytest.mark.parametrize("columns", [None, PAIR])
@pytest.mark.parametrize(
    "text",
    [
        '\ufeff"src","tgt"\r\n"a,b",c\r\n',
        "src;tgt\na,b;c\n",
        'src,"tgt"\r\r\n"a,b","c"\r\r\n',
        'sep=|\nsrc|tgt\n\n  \n"a,b"|c\n|\n',
        'src, tgt\n"a,b", "c"\n',
        'src,tgt,,\n"a,b",c,,""\n,,,\n',
        "src \ttgt \na,b\tc",
    ],
)
def test_forms_of_a_csv(table, small_pieces, text, columns):
    assert list(read_csv(table(text), columns)) == [{"src": "a,b", "tgt": "c"}]


def test_quotes_are_text_in_a_tsv_unless_a_spreadsheet_wrote_them(table):
    natural = [['"Hi," he said.', '"Hallo"'], ['"', '5" disk'], ["", ""]]
    text = "".join("\t".join(row) + "\n" for row in natural)
    assert rows_of(read_tsv(table(text), PAIR)) == natural
    exported = '"say ""x"""\tb\n'
    assert rows_of(read_tsv(table(exported), PAIR)) == [['"say ""x"""', "b"]]
    assert rows_of(read_tsv(table("src\ttgt\n" + exported), PAIR)) == [['say "x"', "b"]]
    assert "quoted=True" in rows_and_error(read_tsv(table(exported * 3), PAIR))[1]
    assert rows_of(read_tsv(table(exported), PAIR, quoted=True)) == [['say "x"', "b"]]
    assert rows_of(read_tsv(table(exported * 3), PAIR, quoted=False))[2] == ['"say ""x"""', "b"]


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (partial(read_tsv, columns=PAIR), "Title\t\n\nsrc\ttgt\na\tb\n", "line 3: .*skip_lines=2"),
        (partial(read_tsv, columns=PAIR), "Title\na\tb\n", "line 1: 1 tab-sep.*skip_lines="),
        (partial(read_tsv, columns=PAIR), "a;b\n", "separator=';'"),
        (partial(read_tsv, columns=PAIR), 'a\tb\n"c\td"\te\n', "line 2: .*quoted=True"),
        (partial(read_tsv, columns=PAIR), "a\tb\nc\td\t\n", "line 2: 3 tab-separated"),
        (partial(read_tsv, columns=PAIR), "src\ttgt\t\na\tb\tc\n", "line 2: 3 tab-separated"),
        (partial(read_csv, columns=PAIR), "en,de\na,b\n", "lacks .*header=False.*header=True"),
        (partial(read_csv, columns=PAIR), "src,tgt,src\n", "a name twice"),
        (read_tsv, "src,tgt\na,b\n", "read_csv"),
        (read_csv, "Title,,\na,b,c\n1,2,3\n", "line 1: .*skip_lines="),
        (read_csv, "item;price, net\nx;1,5\n", "both ',' and ';' .*separator="),
        (partial(read_csv, columns=PAIR), '"a\r\nb",c\r\n', "line 1: the header .* lacks"),
        (read_csv, "a,a\n1,2\n", "name of its own"),
        (read_csv, b"caf\xe9,b\n1,2\n", "encoding="),
        (read_csv, "a,b\r1,2", "CR alone"),
        (read_csv, 'a,b\n"1\n2",3\n4,"5\n6,7\n', "line 4: .*not closed"),
        (read_csv, 'a,b\n"Hi," he said,1\n', "line 2: .*must be doubled"),
        (partial(read_csv, dtypes={"b": float}), "a;b\nx;0,5\n", "line 2: 'b' is '0,5'"),
        (read_csv, "a,b\n\x1b[2J\n", r"line 2: .*\\x1b"),
    ],
)
def test_errors_name_the_line_and_the_way_out(table, read, text, cause):
    with pytest.raises(DataError, match=cause):
        list(read(table(text)))


@pytest.mark.parametrize(
    "text",
    [
        '"3","Rates hold","The bank waits."\n"1","Talks end","No deal."\n',
        "ham\tSee you at noon, then.\nspam\tYou have won\nham\tOK\n",
        "Go.\tGeh.\nHi.\tHallo!\n",
        "cat\tKatze\ndog\tHund\n",
        "Good morning\tGuten Morgen\nThank you very much\tVielen Dank\n",
        "clip_001.wav|hello there\nclip_002.wav|so long\n",
        "question\tWho is it?\nanswer\tIt is me.\n",
        "0.5,1.5\n2,3\n",
        "A fine film.\nA dull one.\n",
        "Sales in March\ntext\nfine\n",
    ],
)
def test_a_first_record_is_not_taken_for_a_header(table, text):
    with pytest.raises(DataError, match=r"line 1: .*header=False"):
        read_csv(table(text))
    assert len(list(read_csv(table(text), header=True))) == text.count("\n") - 1


@pytest.mark.parametrize(
    "text",
    [
        "Quality\t#1 ID\t#1 String\n1\t355\tHe said so .\n",
        "Class Index,Title,Description\nWorld,Talks end,No deal.\n",
        "gold_label,sentence1,sentence2\nneutral,A dog runs.,It is brown.\n",
        "text,label,Is it spam?\nhello,greeting,no\n",
        "fruit,colour\nApple,Red\nLime,Green\n",
        "en\tde\nGo.\tGeh.\n",
        ",0,1\n0,x,y\n",
    ],
)
def test_a_header_is_recognised(table, text):
    assert len(list(read_csv(table(text)))) == text.count("\n") - 1


@pytest.mark.parametrize(
    ("top", "cause", "options"),
    [
        ("My corpus\t\n", "title .*skip_lines=1", {"skip_lines": 1}),
        ("My corpus\t\nMarch\t\n\n", "title .*skip_lines=3", {"skip_lines": 3}),
        ("0\t1\n", "looks like a header", {"header": True}),
        ("English\tGerman\n", "looks like a header", {"header": True}),
    ],
)
def test_a_title_or_a_header_is_not_taken_for_a_record(table, top, cause, options):
    path = table(top + "Go.\tGeh.\n")
    with pytest.raises(DataError, match=f"line 1: .*{cause}"):
        list(read_tsv(path, PAIR))
    assert rows_of(read_tsv(path, PAIR, **options)) == [["Go.", "Geh."]]
    assert len(rows_of(read_tsv(path, PAIR, header=False))) > 1


def test_quoting_that_shows_late_in_a_tsv_is_not_taken_for_text(table):
    rows = "1\tplain\n" * 150 + '2\t"a ""b"""\n'
    found, error = rows_and_error(read_tsv(table("id\ttext\n" + rows), bad_records="skip"))
    assert len(found) == 150 and "line 152: " in error and "quoted=True" in error
    assert rows_of(read_tsv(table("id\ttext\n" + rows), quoted=True))[-1] == ["2", 'a "b"']
    natural = table('id\ttext\n0\t"So," he said.\n' + rows)
    assert rows_of(read_tsv(natural))[-1] == ["2", '"a ""b"""']


def test_a_row_may_end_after_the_chosen_columns(table):
    path = table("src\ttgt\tlabel\na\tb\n")
    assert rows_of(read_tsv(path, PAIR)) == [["a", "b"]]
    assert "columns=" in rows_and_error(read_tsv(path))[1]


def test_the_separator_is_the_one_that_splits_every_row_alike(table):
    path = table("1|Well, yes, so\n2|No\n")
    assert rows_of(read_csv(path, PAIR, header=False)) == [["1", "Well, yes, so"], ["2", "No"]]


def test_dtypes_match_the_header_in_any_letter_case(table):
    assert list(read_csv(table("ID,Text\n7,a\n"), dtypes={"id": int})) == [{"ID": 7, "Text": "a"}]


def test_header_options(table):
    path = table("Title\n\nen\tde\nsrc\ttgt\n")
    assert list(read_tsv(path, skip_lines=1)) == [{"en": "src", "de": "tgt"}]
    assert list(read_tsv(path, ["a", "b"], skip_lines=1, header=True)) == [{"a": "src", "b": "tgt"}]
    assert rows_of(read_tsv(path, PAIR, skip_lines=3, header=False)) == [PAIR]
    first_fields = read_tsv(path, "x", extra_fields=True)
    assert rows_of(first_fields) == [["Title"], ["en"], ["src"]]
    assert list(read_csv(table(",a,b\n0,x,y\n"))) == [{"unnamed": "0", "a": "x", "b": "y"}]


def test_each_file_has_its_own_order_of_columns(table, small_pieces):
    files = [table("", "0"), table("a\tb\n" + "1\t2\n" * 50, "1"), table("B\tA\n" + "2\t1\n" * 50)]
    for dataset in (read_tsv(files), read_tsv(files, ["a", "b"])):
        assert list(dataset.shuffle()) == [{"a": "1", "b": "2"}] * 100
    rows, error = rows_and_error(read_tsv([*files, table("a\tc\n1\t2\n", "other")]))
    assert len(rows) == 100 and "the first file's has ['a', 'b']" in error


def test_skipping_counts_every_kind_of_bad_record(table):
    path = table(b'a,n\nx,1\n\xff,2\ny\n"q"q,3\n\nz,one\nw,300\n"l\nm",4\n')
    assert rows_and_error(read_csv(path, dtypes={"n": "int8"}))[0] == [["x", 1]]
    dataset = read_csv(path, dtypes={"n": "int8"}, bad_records="skip")
    assert rows_of(dataset) == [["x", 1], ["l\nm", 4]]
    assert filtered(dataset) == {"bad_record": 5, "blank_line": 1}
    swallowing = read_csv(table('a,b\n1,"x\n2,y\n3,"z"\n'), bad_records="skip")
    assert "line 2: " in rows_and_error(swallowing)[1]


def test_a_record_of_many_lines_meets_the_limit(table, small_pieces):
    path = table('a\nb\n"' + "x\n" * 500 + '"\n')
    assert rows_of(read_csv(path, max_record_bytes=1002)) == [["b"], ["x\n" * 500]]
    rows, error = rows_and_error(read_csv(path, max_record_bytes=1001))
    assert rows == [["b"]] and "line 3: the record is longer than max_record_bytes" in error


def test_a_quote_that_is_never_closed_is_refused_with_little_memory(table):
    path = table('a,b\n1,2\n3,"x\n' + '"",and some text\n' * 3_000_000)
    tracemalloc.start()
    rows, error = rows_and_error(read_csv(path, max_record_bytes=32 << 20))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == [["1", "2"]] and "line 3: " in error and "not closed" in error
    assert peak < 96 << 20


def test_columns_settle_a_separator_that_is_in_doubt(table):
    assert rows_of(read_csv(table("item;price, net\nx;1,5\n"), "item")) == [["x"]]


def test_escapes_beside_a_skipped_record_that_is_not_text(table):
    path = table(b'a,b\n\xff\xff,1\n"x""y",z\n')
    assert rows_of(read_csv(path, bad_records="skip")) == [['x"y', "z"]]


def test_small_files_in_one_block_keep_their_line_numbers(table):
    files = [table('a,b\n"1\n2",3\n4,5\n', "1"), table('a,b\n"\n\n",6\n7\n', "2")]
    rows, error = rows_and_error(read_csv(files))
    assert len(rows) == 3 and error.startswith(f"{files[1]}, line 5: ")


def test_fields_share_one_buffer(table):
    for dataset in (read_tsv(table("a\tb\n"), PAIR), read_csv(table('src,tgt\n"a""",b\n', "b"))):
        block = next(dataset.blocks())
        assert block["src"].buffer is block["tgt"].buffer


def test_resumes(table, small_pieces):
    files = [table("a,n\n" + f'"{i}\n",1\nbad\n' * 3, str(i)) for i in range(8)]
    dataset = read_csv(files, dtypes={"n": bool}, bad_records="skip")
    assert_resumes_everywhere(dataset.shuffle(buffer_size=5), every=3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"columns": ["a", "a"]}, "different names"),
        ({"columns": {"a": int}}, "dtypes="),
        ({"dtypes": {"c": int}}, "no column 'c'"),
        ({"dtypes": {"a": object}}, "numeric"),
        ({"separator": "::"}, "one ASCII character"),
        ({"header": 0}, "True, False or None"),
        ({"header": False}, "columns="),
        ({"bad_records": "ignore"}, "'skip'"),
    ],
)
def test_wrong_arguments_fail_at_once(tmp_path, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        read_tsv(saved(tmp_path / "a", "a\tb\n"), **options)


def test_kitti_labels(lingvo_data):
    path = lingvo_data / "tasks/car/testdata/kitti_raw_label_testdata.txt"
    numbers = [
        "truncated",
        "occluded",
        "alpha",
        "left",
        "top",
        "right",
        "bottom",
        "height",
        "width",
        "length",
        "x",
        "y",
        "z",
        "yaw",
    ]
    dtypes = dict.fromkeys(numbers, "float64") | {"occluded": "int32"}
    labels = read_tsv(path, ["type", *numbers], separator=" ", dtypes=dtypes)
    lines = map(str.split, path.read_text().splitlines())
    assert rows_of(labels) == [[kind, *map(float, rest)] for kind, *rest in lines]
    assert next(iter(labels.batch(7)))["occluded"].tolist() == [0, 0, 3, -1, -1, -1, -1]


@pytest.mark.parametrize("name", ["history.txt", "history_bleu.txt"])
def test_training_histories(lingvo_data, name):
    path = lingvo_data / "core/ops/testdata" / name
    history = read_tsv(path, ["step", "value"], separator=" ", dtypes={"step": int, "value": float})
    assert rows_of(history) == np.loadtxt(path).tolist()


@pytest.mark.parametrize("header", ["sentence_en\tsentence_de", "review\tstars"])
def test_a_header_with_other_names_is_not_taken_for_a_record(table, header):
    path = table(f"{header}\nIt was good.\t4\nIt was bad.\t1\n")
    assert "looks like a header" in rows_and_error(read_tsv(path, PAIR))[1]
    assert rows_of(read_tsv(path, PAIR, header=True)) == [
        ["It was good.", "4"],
        ["It was bad.", "1"],
    ]


def test_a_language_above_other_languages_is_no_name(table):
    with pytest.raises(DataError, match="may be a header or a record"):
        read_tsv(table("en\tHello\nde\tGuten Tag.\nfr\tBonjour, toi.\n"))


def test_pandas_index_beside_one_column(table):
    assert list(read_csv(table(",text\n0,a b\n"))) == [{"unnamed": "0", "text": "a b"}]


def test_a_git_lfs_pointer_is_not_data(table):
    path = table("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(DataError, match="git lfs pull"):
        list(read_tsv(path, ["text"], bad_records="skip"))
