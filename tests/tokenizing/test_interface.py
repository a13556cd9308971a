"""What holds for every tokenizer."""

import json
import multiprocessing
import pickle
import shutil
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizing.awkward_text import batches

import pipeline
from pipeline import DataError
from pipeline.columns import Text
from pipeline.engine.pool import run_all
from pipeline.tokenizers import base, parts
from pipeline.tokenizers.lazy import WRITING

pytestmark = pytest.mark.usefixtures("always_cache")


@pytest.fixture(params=["ascii", "bytes", "wpm", "sentencepiece", "wordpiece", "words"])
def make(request, testdata, bert_vocab):
    voc = testdata / "sample.wpm.voc"
    kind, arguments, options = {
        "ascii": (pipeline.AsciiTokenizer, [], {}),
        "bytes": (pipeline.ByteTokenizer, [], {}),
        "wpm": (pipeline.WpmTokenizer, [voc], {}),
        "sentencepiece": (pipeline.SentencePieceTokenizer, [testdata / "sample.spm.model"], {}),
        "wordpiece": (pipeline.WordPieceTokenizer, [bert_vocab], {}),
        "words": (pipeline.VocabFileTokenizer, [voc], {"load_token_ids_from_vocab": False}),
    }[request.param]
    return lambda **more: kind(*arguments, **options, **more)


def test_layout_of_the_block_does_not_matter(make):
    tokenizer = make()

    @given(batches, st.sampled_from(["", "\n", "\r\n", "x", "<s>other\t"]), st.data())
    def check(texts, between, data):
        column = Text.from_rows(part for text in texts for part in (text, between))[::2]
        order = data.draw(st.just(range(len(texts))) | st.permutations(range(len(texts))))
        bos, eos = data.draw(st.booleans()), data.draw(st.booleans())
        ids = tokenizer.encode_column(column[np.array(order, int)], bos=bos, eos=eos)
        first, last = [tokenizer.bos_id] * bos, [tokenizer.eos_id] * eos
        assert ids.dtype == np.int32
        assert ids.tolist() == [first + tokenizer.encode(texts[i]).tolist() + last for i in order]

    check()


def test_threads_and_parts_change_nothing(make, sample_texts, monkeypatch):
    expected = make().encode_batch(sample_texts).tolist()
    monkeypatch.setattr(base, "PART_BYTES", 4000)
    monkeypatch.setattr(parts, "PART_BYTES", 4000)
    monkeypatch.setattr(base.Tokenizer, "_least_for_thread", 250)
    monkeypatch.setenv("PIPELINE_THREADS", "4")
    ids = make().encode_batch(iter(sample_texts))
    assert ids.tolist() == expected
    assert ids.values.flags.writeable
    tokenizer, column = make(), Text.from_rows(sample_texts)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(tokenizer.encode_column, [column] * 4):
            assert result.tolist() == expected


def test_a_batch_starts_no_threads_if_told_so(make, sample_texts, monkeypatch):
    monkeypatch.setattr(base.Tokenizer, "_least_for_thread", 250)
    monkeypatch.setenv("PIPELINE_THREADS", "0")
    monkeypatch.setattr(threading, "Thread", None)
    assert len(make().encode_batch(sample_texts)) == len(sample_texts)


def test_the_first_error_among_threads_is_raised():
    calls = [partial(int, text) for text in ["1", "2", "third", "fourth"] * 9]
    before = threading.active_count()
    with pytest.raises(ValueError, match="third"):
        run_all(calls, threads=3)
    assert threading.active_count() <= before


def test_pickle_and_identity_ignore_use(make, sample_texts):
    tokenizer = make()
    identity, size = json.dumps(tokenizer.identity()), len(pickle.dumps(tokenizer))
    ids = tokenizer.encode_batch(sample_texts).tolist()
    assert len(pickle.dumps(tokenizer)) < size + 100
    copy = pickle.loads(pickle.dumps(tokenizer))
    assert copy.encode_batch(sample_texts).tolist() == ids
    assert json.dumps(copy.identity()) == json.dumps(tokenizer.identity()) == identity


def test_identity_follows_content_and_parameters_but_not_the_path(testdata, tmp_path):
    original = testdata / "sample.wpm.voc"
    moved = shutil.copy(original, tmp_path / "moved")
    identity = pipeline.WpmTokenizer(original).identity()
    assert pipeline.WpmTokenizer(moved).identity() == identity
    others = [pipeline.WpmTokenizer(moved, 0.5, seed=seed).identity() for seed in np.arange(2)]
    moved.write_bytes(original.read_bytes() + b"more\n")
    others.append(pipeline.WpmTokenizer(moved).identity())
    assert len({json.dumps(each) for each in (identity, *others)}) == 4


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_while_another_thread_writes(testdata):
    tokenizer = pipeline.WpmTokenizer(testdata / "sample.wpm.voc")
    holding = threading.Event()

    def write():
        with WRITING:
            holding.set()
            threading.Event().wait(0.1)

    writer = threading.Thread(target=write)
    writer.start()
    holding.wait()
    child = multiprocessing.get_context("fork").Process(target=tokenizer.encode, args=["a b"])
    child.start()
    child.join(30)
    child.kill()
    writer.join()
    assert child.exitcode == 0


def test_seeded_draws_stay_as_released(testdata, sample_texts):
    """A saved position resumes exactly only while a seed gives the same samples."""
    texts = sample_texts[:200] + [text.replace(" ", "") * 3 + "語" for text in sample_texts[:200]]
    for tokenizer, checksum in [
        (
            pipeline.SentencePieceTokenizer(testdata / "sample.spm.model", -1, 0.2, seed=5),
            379062176,
        ),
        (
            pipeline.SentencePieceTokenizer(testdata / "sample.spm.model", 4, 0.2, seed=5),
            3523142933,
        ),
        (pipeline.WpmTokenizer(testdata / "sample.wpm.voc", 0.9, seed=5), 3486093244),
    ]:
        assert zlib.crc32(repr(tokenizer.encode_batch(texts).tolist()).encode()) == checksum


def test_nothing_to_encode(make):
    tokenizer = make()
    assert tokenizer.encode_batch([]).tolist() == []
    assert tokenizer.encode_batch(["", ""]).tolist() == [[], []]
    assert tokenizer.encode("").dtype == np.int32
    assert tokenizer.decode([]) == ""
    assert tokenizer.strings_to_ids([], 3)[0].shape == (0, 3)


def test_decoding_can_stop_at_eos(make):
    tokenizer = make()
    first, second = (tokenizer.encode(text).tolist() for text in ("the", "die"))
    rows = [[*first, tokenizer.eos_id, *second, -100], [tokenizer.eos_id, *first], second]
    expected = [tokenizer.decode(first), "", tokenizer.decode(second)]
    assert tokenizer.decode_batch(rows, stop_at_eos=True) == expected
    assert tokenizer.decode(rows[1]) != ""
    with pytest.raises(ValueError, match="no EOS"):
        pipeline.as_tokenizer(str.encode).decode([1], stop_at_eos=True)


def test_wrong_arguments(make):
    tokenizer = make()
    assert make(vocab_size=tokenizer.vocab_size).vocab_size == tokenizer.vocab_size
    with pytest.raises(ValueError, match=f"vocab_size is 64.* has {tokenizer.vocab_size}"):
        make(vocab_size=64)
    with pytest.raises(ValueError, match="target_eos_id"):
        make(target_eos_id=40)
    with pytest.raises(TypeError, match="no parameter 'colour'"):
        make(colour=1)
    with pytest.raises(TypeError, match="use encode"):
        tokenizer.encode_batch("one text")
    with pytest.raises(TypeError, match="not NoneType"):
        tokenizer.encode_batch(["a", None])
    with pytest.raises(ValueError, match="decode_batch"):
        tokenizer.decode([[5, 6]])
    for bad in ("\ud800", b"\xff"):
        with pytest.raises(DataError, match="not valid Unicode"):
            tokenizer.encode(bad)
        with pytest.raises(DataError, match="not valid Unicode"):
            tokenizer.encode_batch(["a"] * 999 + [bad])


def test_one_very_long_word(make):
    ids = make().encode_batch(["en" * 30_000, "ja"])
    assert len(ids[0]) > 0
    assert ids[1].tolist() == make().encode("ja").tolist()


def test_bytes():
    tokenizer = pipeline.ByteTokenizer()
    assert tokenizer.encode("aé").tolist() == [100, 198, 172]
    assert tokenizer.decode_batch([[1, 100, 198, 172, 2, 0], [198]]) == ["aé", "\ufffd"]
    with pytest.raises(ValueError, match="id 259"):
        tokenizer.decode([259])


def test_other_libraries_are_imported_on_use(testdata):
    names = "{'sentencepiece', 'tokenizers', 'transformers', 'tiktoken'}"
    code = f"import sys, pipeline; pipeline.as_tokenizer(len); print({names} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=testdata.parent, text=True)
    assert output == "set()\n"


def test_long_texts_are_cut_without_changing_their_ids(make, sample_texts, monkeypatch):
    texts = Text.from_rows(["", " ".join(sample_texts), "a b", "x" * 5000, "\n".join(sample_texts)])
    tokenizer = make()
    specials = {"bos": tokenizer.bos_id is not None, "eos": True}
    expected = tokenizer.encode_column(texts, **specials).tolist()
    for name, size in (("PART_BYTES", 4000), ("_CUT_BYTES", 500), ("_STRETCH_BYTES", 8)):
        monkeypatch.setattr(parts, name, size)
    assert make().encode_column(texts, **specials).tolist() == expected
