import sys

import pytest
from helpers import everything
from snapshot.looking import leftovers, manifests, shards

import pipeline
from pipeline.cli.main import main


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        assert main(["snapshot", *map(str, arguments)]) == status
        return "".join(capsys.readouterr())

    return run


def test_build_describe_and_verify(run, cache, corpus, ids):
    run("build", corpus, "-o", cache, "--shard-size-bytes", 1000, "--snapshot-name", "a\x1b[2J")
    assert everything(pipeline.read_snapshot(cache)) == everything(ids)
    described = run("describe", cache)
    assert all(part in described for part in ("300", "text: int32[?]", r"a\x1b[2J", str(corpus)))
    assert "sound" in run("verify", cache)
    first, *_, last = shards(cache)
    first.write_bytes(first.read_bytes()[::-1])
    last.unlink()
    report = run("verify", cache, status=1)
    assert all(part in report for part in (first.name, last.name, "damaged"))


@pytest.mark.parametrize("shape", ["examples", "rows", "batches"])
def test_describe_shows_the_tokenizer_and_the_stored_tokens(run, tmp_path, cache, testdata, shape):
    tokenizer = pipeline.SentencePieceTokenizer(testdata / "sample.spm.model")
    pairs = pipeline.read_tsv(testdata / "sample.tsv", ["src", "tgt"])
    dataset = pairs.tokenize(tokenizer).take(50)
    tokens = [sum(len(row[side]) for row in dataset) for side in ("src", "tgt")]
    if shape != "examples":
        dataset.snapshot(tmp_path / "ids").build()
        dataset = pipeline.read_snapshot(tmp_path / "ids").pack({"src": 999, "tgt": 999})
    (dataset.batch(2) if shape == "batches" else dataset).snapshot(cache).build()
    described = run("describe", cache)
    assert f"SentencePieceTokenizer, {tokenizer.vocab_size:,} ids" in described
    assert f"eos {tokenizer.eos_id}" in described
    assert "src {:,}, tgt {:,}".format(*tokens) in described


def test_describe_shows_a_tokenizer_of_transformers(run, cache, testdata):
    tokenizer = pytest.importorskip("transformers").PreTrainedTokenizerFast(
        tokenizer_file=str(testdata / "fingerprint-inputs" / "tokenizer.json"), eos_token="b"
    )
    texts = pipeline.from_arrays({"text": ["ab a"]})
    texts.map(lambda row: {"ids": tokenizer.encode(row["text"])}).snapshot(cache).build()
    assert all(part in run("describe", cache) for part in ("3 ids", "eos 1", "ids 3"))


def test_a_recipe_on_processes(run, tmp_path, cache, ids, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "own_recipes.py").write_text(
        "import pipeline\n"
        "def ids(): return pipeline.read_text('corpus.txt').tokenize(pipeline.ByteTokenizer())\n"
        "def training(): return ids().snapshot('cache').shuffle().repeat()\n"
        "def local(): return ids().map(lambda row: row).snapshot('cache')\n"
    )
    run("build", "own_recipes:training", "--processes", 2)
    assert everything(ids.snapshot(cache, mode="read")) == everything(ids)
    assert "no snapshot()" in run("build", "own_recipes:ids", status=1)
    assert "no function" in run("build", "own_recipes:absent", status=1)
    assert "top of a module" in run("build", "own_recipes:local", "--processes", 2, status=1)


def test_clean(run, cache, ids):
    for count in (10, 20):
        ids.take(count).snapshot(cache).build()
    folder = manifests(cache)[0].parent
    (folder / f"{'0' * 16}-00000000.shard").write_text("left over")
    (folder / "notes.txt").write_text("mine")
    assert "would remove 1 file(s), 9 bytes" in run("clean", cache, "--dry-run")
    assert "removed 1 file" in run("clean", cache)
    assert len(manifests(cache)) == 2
    run("clean", cache, "--old")
    assert (len(manifests(cache)), len(pipeline.read_snapshot(cache))) == (1, 20)
    manifests(cache)[0].write_text("damaged")
    assert "cut or altered" in run("describe", cache, status=1)
    run("clean", cache, "--all")
    assert [path.name for path in cache.rglob("*") if path.is_file()] == ["notes.txt"]


def test_clean_spares_a_live_writer(run, cache, ids, small_blocks):
    iterator = iter(ids.snapshot(cache).prefetch(threads=0))
    next(iterator)
    assert "being written" in run("describe", cache)
    run("clean", cache, "--all")
    assert len(list(iterator)) + 1 == len(pipeline.read_snapshot(cache))
    assert not leftovers(cache)


@pytest.mark.parametrize("action", ["describe", "verify"])
def test_a_path_without_snapshots(run, cache, action):
    assert "holds no" in run(action, cache, status=1)
