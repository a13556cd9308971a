"""A change that can alter the data rebuilds the snapshot, and nothing else does."""

import os
import shutil
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers import column, everything, write_lines
from snapshot.looking import manifests

import pipeline
from pipeline.snapshot.fingerprint.digest import Fingerprint

# Each defines `f`. The two values of VALUE make it return different things.
PROGRAMS = {
    "body": "def f(x): return x + VALUE",
    "default": "def f(x, k=VALUE): return x + k",
    "keyword default": "def f(x, *, k=VALUE): return x + k",
    "global": "K = VALUE\ndef f(x): return x + K",
    "closure": "f = (lambda k: lambda x: x + k)(VALUE)",
    "nested code": "K = VALUE\ndef f(x): return sum([K for _ in range(2)])",
    "helper": "def g(): return VALUE\ndef f(x): return g()",
    "recursion": "def f(x): return g(x)\ndef g(x): return f(0) if x else VALUE",
    "module attribute": "import helper\ndef f(x): return helper.value()",
    "module as a value": "import helper\ndef f(x): return getattr(helper, 'value')()",
    "import inside": "def f(x):\n import helper\n return helper.value()",
    "import from inside": "def f(x):\n from helper import value\n return value()",
    "partial": "from functools import partial\nf = partial(max, VALUE)",
    "cached": "from functools import cache\n@cache\ndef g(): return VALUE\ndef f(x): return g()",
    "wrapper": "import functools\ndef g(x): return x\n@functools.wraps(g)\ndef f(x): return VALUE",
    "dressed as a library's": "import functools, json\n@functools.wraps(json.loads)\n"
    "def f(x): return VALUE",
    "library's decorator": "import contextlib\n@contextlib.contextmanager\ndef g(): yield VALUE\n"
    "def f(x):\n with g() as k: return k",
    "vectorized": "import numpy\nf = numpy.vectorize(lambda x: VALUE)",
    "instance": "class C:\n def __call__(s, x): return s.k\nf = C()\nf.k = VALUE",
    "slots": "class C:\n __slots__ = ['k']\n def m(s, x): return s.k\nc = C()\nc.k = VALUE\nf=c.m",
    "base class": "class B:\n @property\n def k(s): return VALUE\nclass C(B): pass\n"
    "def f(x): return C().k",
    "static method": "class C:\n @staticmethod\n def m(x): return VALUE\nf = lambda x: C.m(x)",
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass C:\n k: int = VALUE\n"
    "def f(x): return C().k",
    "made dataclass": "import dataclasses\nC = dataclasses.make_dataclass('C', [], "
    "namespace={'k': VALUE})\ndef f(x): return C.k",
    "named tuple": "import typing\nclass C(typing.NamedTuple):\n k: int = VALUE\n"
    "def f(x): return C().k",
    "enum": "import enum\nclass E(enum.Enum):\n A = VALUE\ndef f(x): return E.A.value",
    "array": "import numpy\nA = numpy.zeros(5000)\nA[2500] = VALUE\ndef f(x): return A.sum()",
    "set": "S = {'a', 'b', ('c', VALUE)}\ndef f(x): return ('c', 1) in S",
    "bound builtin": "get = {0: VALUE}.get\ndef f(x): return get(0)",
    "pattern": "import re\nR = re.compile('a' * VALUE)\ndef f(x): return len(R.pattern)",
    "function attribute": "def f(x): return f.k\nf.k = VALUE",
    "environment": "import os\ndef f(x): return int(os.environ['SETTING'])",
    "getenv": "from os import getenv\ndef f(x): return int(getenv('SETTING'))",
    "named file": "def f(x):\n with open('value.txt') as file: return int(file.read())",
    "named folder": "import pathlib\nP = pathlib.Path('tables')\n"
    "def f(x): return int((P / 'value.txt').read_text())",
    "folder as a word": "import os\ndef f(x): return sum(map(ord, os.listdir('growing')))",
    "file pattern": "import glob\ndef f(x): return len(glob.glob('growing/*'))",
    "many files": "P = ['value.txt'] * 99\nimport numpy\nf = lambda x: numpy.loadtxt(P[0])",
    "logger": "import logging\nL = logging.getLogger('a')\ndef f(x): return L.debug('') or VALUE",
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_changed_function_is_noticed(program, tmp_path, cache, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name in ("tables", "growing"):
        (tmp_path / name).mkdir()

    def result(value, blank_lines=0):
        monkeypatch.setenv("SETTING", str(value))
        if not blank_lines:
            for name in ("value.txt", "tables/value.txt", f"growing/{value}"):
                Path(name).write_text(str(value))
        Path("helper.py").write_text("\n" * blank_lines + f"def value(): return {value}")
        Path("program.py").write_text(
            "\n" * blank_lines + PROGRAMS[program].replace("VALUE", str(value))
        )
        try:
            f = __import__("program").f
            dataset = pipeline.from_arrays({"x": [0]}).map(lambda row: {"x": f(row["x"])})
            return column(dataset.snapshot(cache), "x"), sorted(cache.rglob("*.shard"))
        finally:
            for name in ("program", "helper"):
                sys.modules.pop(name, None)

    first = result(1)
    assert result(1, blank_lines=3) == first
    assert result(2)[0] != first[0]


def test_a_same_size_rewrite_a_moment_later(tmp_path, cache):
    path = write_lines(tmp_path / "text.txt", ["0"])
    dataset = pipeline.read_text(path).snapshot(cache)
    for digit in "123456":
        times = path.stat()
        write_lines(path, [digit])
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        assert column(dataset, "text") == [digit]


def test_an_input_that_changes_during_the_write(cache, corpus, small_blocks):
    iterator = iter(pipeline.read_text(corpus).snapshot(cache).prefetch(threads=0))
    next(iterator)
    corpus.write_bytes(corpus.read_bytes().upper())
    with pytest.warns(UserWarning, match="corpus.txt changed while"):
        list(iterator)
    assert not manifests(cache)


def test_data_in_memory_and_parameters(cache):
    values = np.arange(100)
    source = pipeline.from_arrays({"n": values, "text": ["a"] * 100})
    others = [source, source.take(5), source.take(6), source.rename(n="m"), source.shuffle(seed=1)]
    for dataset in [*others, source.shuffle(seed=2), pipeline.from_arrays({"text": ["b"] * 100})]:
        assert everything(dataset.snapshot(cache)) == everything(dataset)
    values[50] = -1
    assert everything(source.snapshot(cache)) == everything(source)


def test_the_vocabulary(tmp_path, cache, corpus, testdata):
    vocabulary = Path(shutil.copy(testdata / "sample.wpm.voc", tmp_path))
    lines = vocabulary.read_text().splitlines()
    for pieces in (lines, lines[:20] + lines[:19:-1]):
        tokenizer = pipeline.WpmTokenizer(write_lines(vocabulary, pieces))
        text = pipeline.read_text(corpus)
        for dataset in (
            text.tokenize(tokenizer),
            text.map(lambda row, own=tokenizer: {"ids": own.encode(row["text"])}),
        ):
            for _ in range(2):  # By now the tokenizer has been used.
                assert everything(dataset.snapshot(cache)) == everything(dataset)
    assert len(manifests(cache)) == 4


def test_reading_does_not_change_a_sources_fingerprint(cache, testdata):
    pairs = pipeline.read_tsv(testdata / "sample.tsv", columns=["src", "tgt"])
    assert everything(pairs.snapshot(cache)) == everything(pairs.snapshot(cache, mode="read"))


def test_a_dataset_or_a_file_behind_an_iterable(cache, corpus):
    inner = pipeline.read_text(corpus)
    for factory in (lambda: inner, lambda: [{"text": corpus.read_text().strip()}]):
        for text in ("one", "two"):
            write_lines(corpus, [text])
            assert column(pipeline.from_iterable(factory).snapshot(cache), "text") == [text]


def test_a_log_that_a_function_writes_is_not_an_input(tmp_path, cache):
    log = write_lines(tmp_path / "calls.log", [])

    def logged(row):
        with log.open("a") as file:
            file.write("called\n")
        return row

    for expected in (3, 0):
        log.write_text("")
        list(pipeline.from_arrays({"n": [1, 2, 3]}).map(logged).snapshot(cache))
        assert len(log.read_text().split()) == expected


def test_a_name_stands_in_for_the_opaque_part_alone(cache):
    def recipe(offset, **options):
        lock = threading.Lock()
        source = pipeline.from_arrays({"n": [1]})
        return source.map(lambda row: {"n": lock and row["n"] + offset}).snapshot(cache, **options)

    with pytest.raises(ValueError, match=r"a lock \(in map > .* > lock\).*snapshot_name="):
        recipe(1)
    for offset, name, stored in [(1, "a", 1), (1, "a", 1), (2, "a", 2), (2, "b", 3)]:
        assert column(recipe(offset, snapshot_name=name), "n") == [1 + offset]
        assert len(manifests(cache)) == stored


def test_code_that_is_looked_up_at_run_time_needs_a_name(cache):
    with pytest.raises(ValueError, match=r"globals\(\)"):
        pipeline.from_arrays({"n": [1]}).map(lambda row: globals()["f"](row)).snapshot(cache)


def test_installed_packages_count_by_version(monkeypatch):
    import tqdm

    def digest():
        fingerprint = Fingerprint()
        fingerprint.add(lambda: tqdm.trange)
        return fingerprint.hexdigest()

    before = digest()
    monkeypatch.setattr("pipeline.snapshot.fingerprint.code._version", lambda top: "99")
    assert digest() != before


def test_a_release_that_yields_the_same_finds_the_snapshot(cache, monkeypatch):
    numbers = pipeline.from_arrays({"n": [1, 2]})
    list(numbers.snapshot(cache))
    monkeypatch.setattr(pipeline, "__version__", "99.0.0")
    assert column(numbers.snapshot(cache, mode="read"), "n") == [1, 2]
    monkeypatch.setattr("pipeline.snapshot.fingerprint.code._LAST_CHANGE_OF_OUTPUT", "99.0.0")
    with pytest.raises(FileNotFoundError):
        list(numbers.snapshot(cache, mode="read"))


def test_other_processes_reuse_it_wherever_it_lies(tmp_path, corpus, testdata):
    script = f"""
        import enum, sys, pipeline
        STOP = {{"a", "b", "c", ("d", 1), enum.Enum("E", "x y").x}}
        tokenizer = pipeline.SentencePieceTokenizer({str(testdata / "sample.spm.model")!r})
        keep = lambda row: row["text"] not in STOP and row["text"] not in {{"e", "f", "g"}}
        text = pipeline.read_text({str(corpus)!r}).filter(keep, threads=int(sys.argv[2]))
        print(len(list(text.tokenize(tokenizer).snapshot(sys.argv[1], mode=sys.argv[3]))))
    """
    for seed, (folder, mode) in enumerate([("a", "auto"), ("b", "read")], 1):
        command = [
            sys.executable,
            "-c",
            textwrap.dedent(script),
            tmp_path / folder,
            str(seed),
            mode,
        ]
        variables = os.environ | {"PYTHONHASHSEED": str(seed)}
        assert subprocess.check_output(command, env=variables, cwd=testdata.parent) == b"300\n"
        (tmp_path / folder).rename(tmp_path / f"{chr(ord(folder) + 1)}")


def test_a_function_that_looks_into_all_modules_needs_a_name(tmp_path):
    def flagged(_):
        return {"flag": "numpy" in sys.modules}

    with pytest.raises(ValueError, match=r"the use of sys\.modules"):
        pipeline.from_arrays({"x": [1]}).map(flagged).snapshot(tmp_path)
