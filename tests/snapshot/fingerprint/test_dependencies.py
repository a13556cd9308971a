"""Whatever a function reads counts, however it finds it, and nothing that it writes does."""

import decimal
import importlib
import logging
import multiprocessing
import os
import socket
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from helpers import column, write_lines
from snapshot.looking import as_written_by_0_3_0, manifests, shards

import pipeline

ROWS = 600  # More than a trial runs, so only the record can show a change to the last row.

# No string in the code names the folder or a file, since those count whether they are read or not.
HEADER = """
import functools, glob, importlib, os, pathlib, runpy, sqlite3, subprocess, sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy, pipeline

def at(name): return "".join(["sh", "elf", os.sep, "x", name])
def text_of(name):
    with open(at(name)) as file: return file.read()
def f(row): return {"n": str(g()) if row["n"] == LAST else ""}
def recipe(numbers): return numbers.map(f)
"""


def put(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def text(version):
    put("shelf/x.txt", version)


def database(version):
    with closing(sqlite3.connect("shelf/x.db")) as connection, connection:
        connection.execute("create table if not exists t (v)")
        connection.execute("insert into t values (?)", [version])


def parquet(version, path="shelf/x.parquet"):
    pyarrow, module = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    Path(path).parent.mkdir(exist_ok=True)
    module.write_table(pyarrow.table({"v": [version]}), path)


def pieces(version):
    model = (Path(__file__).parents[3] / "testdata" / "sample.spm.model").read_bytes()
    Path("shelf/x.model").write_bytes(model.replace(b"<unk>", b"<un%s>" % version.encode()))


def vocabulary(version):
    tokenizers = pytest.importorskip("tokenizers", minversion="0.1")
    tokenizers.Tokenizer(tokenizers.models.BPE({version: 0}, [])).save("shelf/x.json")


def installed(version):
    put("site-packages/tool/__init__.py", "from tool.inner import value")
    put("site-packages/tool/inner.py", "import base\ndef value(): return base.value()")
    put("site-packages/base.py", f"def value(): return {version}")
    put("site-packages/tool-1.0.dist-info/METADATA", "Name: tool\nVersion: 1.0\n")


def package_data(version):
    put("site-packages/tool/__init__.py", "")
    put("site-packages/tool/words.txt", version)


def plugin(version):
    put("plugin.py", f"def value(): return {version}")


def link(version):
    put(f"shelf/{version}", version)
    Path("shelf/x.txt").unlink(missing_ok=True)
    Path("shelf/x.txt").symlink_to(version)


def appearing(version):
    if version == "2":
        text(version)


def variable(version):
    os.environ["SETTING_7"] = version


QUERY = "def g(): return sqlite3.connect({}).execute('select v from t').fetchall()"
# Each defines `g`, whose result a change to the second version must alter, or a whole `recipe`.
CASES = {
    "a path built at run time": (text, "def g(): return text_of('.txt')"),
    "pathlib": (text, "def g(): return pathlib.Path(at('.txt')).read_bytes()"),
    "os.open": (text, "def g(): return os.read(os.open(at('.txt'), os.O_RDONLY), 9)"),
    "opened for updating": (text, "def g():\n with open(at('.txt'), 'r+') as f: return f.read()"),
    "a link pointed elsewhere": (link, "def g(): return text_of('.txt')"),
    "a file that was missing": (
        appearing,
        "def g():\n try: return text_of('.txt')\n except OSError: return 0",
    ),
    "a test of existence": (appearing, "def g(): return os.path.exists(at('.txt'))"),
    "a size": (lambda v: text(v * int(v)), "def g(): return os.path.getsize(at('.txt'))"),
    "listdir": (lambda v: put(f"shelf/x/{v}", ""), "def g(): return len(os.listdir(at('')))"),
    "glob": (lambda v: put(f"shelf/x{v}", ""), "def g(): return len(glob.glob(at('?')))"),
    "walk": (
        lambda v: put(f"shelf/x/deep/{v}", ""),
        "def g(): return sum(len(names) for *_, names in os.walk(at('')))",
    ),
    "np.load": (lambda v: np.save("shelf/x", int(v)), "def g(): return numpy.load(at('.npy'))"),
    "np.memmap": (text, "def g(): return numpy.memmap(at('.txt'), mode='r')[0]"),
    "np.fromfile": (text, "def g(): return numpy.fromfile(at('.txt'), 'u1')"),
    "sqlite": (database, QUERY.format("at('.db')")),
    "sqlite by URI": (database, QUERY.format("f\"file:{at('.db')}?mode=ro\", uri=True")),
    "pyarrow": (
        parquet,
        "def g():\n import pyarrow.parquet as p\n return p.read_table(at('.parquet'))['v']",
    ),
    "pyarrow on a folder": (
        lambda v: parquet(v, f"shelf/x/{v}.parquet"),
        "def g():\n import pyarrow.parquet as p\n return len(p.read_table(at('')))",
    ),
    "sentencepiece": (
        pieces,
        "import sentencepiece as s\n"
        "def g(): return s.SentencePieceProcessor(model_file=at('.model')).id_to_piece(0)",
    ),
    "a memo": (text, "@functools.cache\ndef g(): return text_of('.txt')"),
    "a memo that is warm": (text, "@functools.cache\ndef g(): return text_of('.txt')\ng()"),
    "a global filled on use": (
        text,
        "T = None\ndef g():\n global T\n T = T or text_of('.txt')\n return T",
    ),
    "an import by name": (plugin, "def g(): return importlib.import_module('plugin').value()"),
    "an import by name of what is loaded": (
        plugin,
        "importlib.import_module('plugin')\n"
        "def g(): return importlib.import_module('plugin').value()",
    ),
    "a script": (
        lambda v: put("shelf/x.py", f"V = {v}"),
        "g = lambda: runpy.run_path(at('.py'))['V']",
    ),
    "a reinstalled dependency": (installed, "import tool\ndef g(): return tool.value()"),
    "a package imported late": (installed, "def g():\n import tool\n return tool.value()"),
    "a package's data": (
        package_data,
        "import pkgutil\ndef g(): return pkgutil.get_data('tool', 'words' + at('.txt')[-4:])",
    ),
    "a computed variable": (variable, "def g(k=7): return os.environ.get(f'SETTING_{k}')"),
    "an expanded variable": (variable, "def g(): return os.path.expandvars('$SETTING_7')"),
    "a command": (text, "def g(): return subprocess.check_output(['cat', at('.txt')])"),
    "a shell": (text, "def g(): return subprocess.getoutput('cat ' + at('.txt'))"),
    "a command that finds its own file": (
        text,
        "def g(): return subprocess.getoutput('cat sh*f/x*')\n"
        "def recipe(numbers): return numbers.take(1).map(lambda row: {'n': g()})",
    ),
    "a thread of its own": (
        text,
        "def g():\n with ThreadPoolExecutor(1) as pool:\n"
        "  return pool.submit(pathlib.Path.read_text, pathlib.Path(at('.txt'))).result()",
    ),
    "the stage's threads": (
        text,
        "def g(): return text_of('.txt')\ndef recipe(numbers): return numbers.map(f, threads=2)",
    ),
    "a generator": (
        text,
        "def g(): return text_of('.txt')\n"
        "def rows():\n for n in range(LAST + 1): yield f({'n': n})\n"
        "def recipe(numbers): return pipeline.from_iterable(rows)",
    ),
    "a library's generator": (
        text,
        "import fileinput\ndef recipe(numbers):\n return pipeline.from_iterable(\n"
        "  lambda: map(dict, zip(zip('n', fileinput.FileInput(at('.txt'))))))",
    ),
    "a tokenizer of the user's": (
        text,
        "class T(pipeline.ByteTokenizer):\n def _encode(s, texts, room):\n"
        "  return pipeline.Ragged.from_rows([numpy.int32([int(text_of('.txt'))])])\n"
        "def recipe(numbers): return pipeline.from_arrays({'n': ['a']}).tokenize(T(), eos=False)",
    ),
    "a compiled class": (
        vocabulary,
        "import tokenizers\n"
        "def g(): return tokenizers.Tokenizer.from_file(at('.json')).id_to_token(0)",
    ),
    "a dataset made by a function": (
        text,
        "def recipe(numbers):\n"
        " return pipeline.from_iterable(lambda: pipeline.read_text(at('.t*')).rename(text='n'))",
    ),
    "a tokenizing function": (
        text,
        "def recipe(numbers):\n words = pipeline.from_arrays({'n': ['a']})\n"
        " return words.tokenize(lambda word: [int(text_of('.txt'))], eos=False)",
    ),
    "an inner snapshot": (
        text,
        "def g(): return text_of('.txt')\n"
        "def recipe(numbers): return numbers.map(f).snapshot('inner').build().select('n')",
    ),
    "a snapshot behind a generator": (
        text,
        "def g(): return text_of('.txt')\ndef recipe(numbers):\n"
        " inner = numbers.map(f).snapshot('inner').build()\n"
        " return pipeline.from_iterable(lambda: inner)",
    ),
    "a shuffle above it": (
        text,
        "def g(): return subprocess.getoutput('cat sh*f/x*')\n"
        "def recipe(numbers): return numbers.take(40).map(lambda row: {'n': g()}).shuffle()",
    ),
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a program afresh, as a new process would, and gives its dataset."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SETTING_7", "")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for folder in ("shelf", "site-packages"):
        (tmp_path / folder).mkdir()
    for folder in (tmp_path, tmp_path / "site-packages"):
        monkeypatch.syspath_prepend(folder)

    def forget():
        for name in ("program", "plugin", "tool", "tool.inner", "base"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    def start(program, blank_lines=0):
        forget()
        put("program.py", "\n" * blank_lines + f"LAST = {ROWS - 1}{HEADER}{program}")
        return importlib.import_module("program").recipe(pipeline.from_arrays({"n": range(ROWS)}))

    yield start
    forget()


def stored(dataset, **options):
    return column(dataset.snapshot("cache", **options), "n"), shards(Path("cache"))


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.parametrize("case", CASES)
def test_a_change_is_noticed_and_nothing_else_is(start, case):
    prepare, program = CASES[case]
    prepare("1")
    first = stored(start(program))
    assert stored(start(program, blank_lines=2)) == first
    prepare("2")
    assert first[0] != stored(start(program))[0] == column(start(program), "n")


@pytest.mark.parametrize(
    "reader", ["pathlib.Path(row['n']).read_text()", "p.read_table(row['n'])['v'][0].as_py()"]
)
def test_paths_in_the_data(start, reader):
    is_native = "read_table" in reader
    write = parquet if is_native else lambda version, path: put(path, version)
    paths = [f"shelf/{n}" for n in range(ROWS)]
    for path in paths:
        write("1", path)
    write_lines(Path("list.txt"), paths)
    program = "import pyarrow.parquet as p\n" * is_native + (
        "def recipe(numbers):\n paths = pipeline.read_text('list.txt').rename(text='n')\n"
        f" return paths.map(lambda row: {{'n': {reader}}})"
    )
    assert stored(start(program)) == stored(start(program))
    write("2", paths[-1])
    assert stored(start(program))[0][-1] == "2"


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_change_that_lies_in_a_databases_log(start):
    with closing(sqlite3.connect("shelf/x.db")) as other:
        other.executescript(
            "pragma journal_mode=wal; create table t (v); pragma wal_checkpoint(truncate)"
        )
        first = stored(start(CASES["sqlite"][1]))
        assert stored(start(CASES["sqlite"][1])) == first
        database("2")
        assert stored(start(CASES["sqlite"][1]))[0][-1] == "[('2',)]"


def test_a_path_that_is_only_passed_along_does_not_count(start):
    text("1")
    write_lines(Path("list.txt"), ["shelf/x.txt"])
    program = (
        "def recipe(numbers):\n"
        " return pipeline.read_text('list.txt').map(lambda row: {**row, 'n': len(row['text'])})"
    )
    first = stored(start(program))
    text("22")
    assert stored(start(program)) == first


def test_many_processes_that_find_it_out_of_date_write_it_once(start):
    start(CASES["a command that finds its own file"][1])
    script = (
        "import pipeline, program\n"
        "dataset = program.recipe(pipeline.from_arrays({'n': [0]})).snapshot('cache').shuffle()\n"
        "print(*(row['n'] for row in dataset))"
    )
    variables = os.environ | {"PYTHONPATH": str(Path(pipeline.__file__).parents[1])}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    for version in "12":
        text(version)
        command = [sys.executable, "-c", script]
        ranks = [subprocess.Popen(command, env=variables, **options) for _ in range(4)]
        outputs = [rank.communicate()[0] for rank in ranks]
        assert [output.split()[-1] for output in outputs] == [version] * 4
    assert "".join(outputs).count("is written again") == 1


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_what_an_executors_workers_read(start, kind):
    spawn = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(2) if kind == "threads" else ProcessPoolExecutor(1, spawn) as executor:
        for version in "12":
            text(version)
            dataset = start(CASES["a memo"][1])
            dataset.snapshot("cache").build(executor)
            assert stored(dataset, mode="read")[0][-1] == version


def test_a_file_that_changes_during_the_write(start):
    text("1")
    dataset = start("def recipe(numbers): return numbers.map(lambda row: {'n': text_of('.txt')})")
    many = pipeline.mix([dataset] * 9).snapshot("cache").prefetch(threads=0)
    with iter(many) as iterator:
        next(iterator)
        text("2")
        list(iterator)
    assert set(column(many, "n")) == {"2"}


def test_the_reason_is_given(start, caplog):
    program = CASES["pathlib"][1]
    text("1")
    stored(start(program))
    text("2")
    with pytest.raises(FileNotFoundError, match=r"because the file 'shelf/x\.txt' has changed"):
        stored(start(program), mode="read")
    with caplog.at_level(logging.WARNING):
        stored(start(program))
    assert "shelf/x.txt" in caplog.text


@pytest.mark.parametrize("case", ["pathlib", "a reinstalled dependency", "an import by name"])
def test_another_hosts_copy_of_the_same_files_is_no_change(start, case):
    prepare, program = CASES[case]
    prepare("1")
    first = stored(start(program))
    prepare("1")
    if prepare is plugin:
        put("plugin.py", "# A comment.\n" + Path("plugin.py").read_text())
    assert stored(start(program)) == first


def test_what_the_consumer_reads_does_not_count(start):
    text("1")
    put("notes", "1")
    dataset = start(CASES["pathlib"][1])
    for _ in dataset.snapshot("cache").prefetch(threads=0):
        Path("notes").read_text()
    before = shards(Path("cache"))
    put("notes", "22")
    assert stored(dataset)[1] == before


EFFECTS = {
    "a log": "def g():\n with open(at('.log'), 'a') as file: file.write('called')",
    "a temporary file": "import tempfile\ndef g():\n"
    " with tempfile.TemporaryDirectory() as folder:\n"
    "  subprocess.run(f'echo 1 > {folder}/a', shell=True)\n"
    "  return os.listdir(folder), pathlib.Path(folder, 'a').read_text()",
    "a count in a file": "def g():\n path = pathlib.Path(at('.n'))\n"
    " return path.write_text('x' + (path.read_text() if path.exists() else ''))",
    "a database": "def g():\n db = sqlite3.connect(at('.db'))\n"
    " db.executescript('create table if not exists t (v); insert into t values (1)')\n db.close()",
    "a counter": "N = 0\ndef g():\n global N\n N += 1\n return N",
    "a random library": "import random, tqdm\n"
    "def f(row): return {'n': tqdm.tqdm.format_sizeof(random.random() * 999)}",
    "a filter that remembers": "import tqdm\nSEEN = set()\ndef is_new(row):\n"
    " key = tqdm.tqdm.format_sizeof(row['n'] // 2)\n return not (key in SEEN or SEEN.add(key))\n"
    "def recipe(numbers): return numbers.filter(is_new)",
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_side_effects_do_not_replace_the_snapshot(start, effect):
    dataset = start(EFFECTS[effect])
    first = stored(dataset)
    assert first[0]
    assert stored(dataset) == stored(dataset) == stored(start(EFFECTS[effect])) == first
    assert dataset.snapshot("cache").spec.keys() == {"n"}


def test_two_recipes_that_share_a_memory(tmp_path):
    seen = set()

    def is_new(row):
        return not (row["n"] in seen or seen.add(row["n"]))

    train = pipeline.from_arrays({"n": [1, 2, 1]}).filter(is_new).snapshot(tmp_path / "train")
    dev = (
        pipeline.from_arrays({"n": [2, 3]})
        .filter(lambda row: is_new(row))
        .snapshot(tmp_path / "dev")
    )
    assert [column(each, "n") for each in (train, dev, train, dev)] == [[1, 2], [3]] * 2
    seen.remove(1)  # This change is the user's.
    assert column(train, "n") == [1]


def test_a_function_that_reads_nothing_is_not_run_again(start, capsys):
    program = "def recipe(numbers): return numbers.map(lambda row: print('called') or row)"
    first = stored(start(program))
    assert stored(start(program)) == first
    as_written_by_0_3_0(Path("cache"))
    assert stored(start(program)) == first
    assert capsys.readouterr().out.count("called") == ROWS


@pytest.mark.parametrize("case", ["pathlib", "a global filled on use", "a reinstalled dependency"])
def test_a_snapshot_of_0_3_0_stands_while_its_files_are_older(start, case):
    prepare, program = CASES[case]
    program += "\ndef recipe(numbers): return numbers.map(lambda row: {'n': str(g())})"
    prepare("1")
    first = stored(start(program))
    as_written_by_0_3_0(Path("cache"))
    assert stored(start(program)) == first
    time.sleep(0.02)
    prepare("2")
    assert first[0] != stored(start(program))[0] == column(start(program), "n")
    assert len(manifests(Path("cache"))) == 1


def test_a_function_that_uses_a_server_needs_a_snapshot_name(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()

        def asking(row):
            if row["n"] == ROWS - 1:
                socket.create_connection(address).close()
            return row

        numbers = pipeline.from_arrays({"n": np.arange(ROWS)}).map(asking)
        with pytest.raises(
            ValueError, match=r"connects to the server '127\.0\.0\.1.*snapshot_name"
        ):
            list(numbers.snapshot(tmp_path))
        assert not manifests(tmp_path)
        assert len(list(numbers.snapshot(tmp_path, snapshot_name="monday"))) == ROWS


def test_a_trial_notices_an_unseen_change_to_the_last_outputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def asking(row):
        is_last = row["n"] == ROWS - 1  # The shell finds the file, so no record has its name.
        return {"text": subprocess.getoutput("cat shelf/$(ls shelf)") if is_last else ""}

    stored = pipeline.from_arrays({"n": np.arange(ROWS)}).map(asking).snapshot("cache")
    for version in ("one", "two"):
        text(version)
        assert list(stored)[-1]["text"] == version


def test_a_setting_of_the_process_counts(tmp_path, monkeypatch):
    def third(row):
        return {"n": str(decimal.Decimal(int(row["n"])) / 3)}

    thirds = pipeline.from_arrays({"n": [1]}).map(third).snapshot(tmp_path)
    for digits, expected in [(2, "0.33"), (4, "0.3333")]:
        # New threads start from the default context.
        monkeypatch.setattr(decimal.DefaultContext, "prec", digits)
        with decimal.localcontext(decimal.DefaultContext):
            assert column(thirds, "n") == [expected]
