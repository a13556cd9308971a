import os
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time
import warnings
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import pipeline

NUMBERS = pipeline.from_arrays({"n": np.arange(1500)})
SETTINGS = {"offset": 0}


class Odd(Exception):
    def __init__(self, number, why):
        super().__init__(f"{number} is {why}")
        self.number = number


@cache
def offset():
    return SETTINGS["offset"]


def plain(outputs):
    arrays = ({name: np.asarray(value) for name, value in each.items()} for each in outputs)
    return [{name: (a.dtype, a.tolist()) for name, a in each.items()} for each in arrays]


def with_pid(example):
    time.sleep(60 * (example["n"] > 600))
    return {"pid": os.getpid()}


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    try:
        return stat.read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def ends_soon(pid):
    return any(not is_running(pid) or time.sleep(0.05) for _ in range(200))


def test_outputs_equal_those_without_processes(monkeypatch):
    monkeypatch.setitem(SETTINGS, "offset", 7)

    def recipe(**options):
        factor = 3
        return (
            NUMBERS.flat_map(lambda e, rng: [e] * rng.integers(3), seed=1, **options)
            .filter(lambda e, rng: rng.random() < 0.9, seed=2, **options)
            .map(lambda e: {"x": e["n"] / 2 if e["n"] > 300 else 0, "ids": [factor]}, **options)
            .repeat(2)
            .batch(64)
            .shard(3, 2)
            .map(lambda b, rng: {**b, "x": b["x"] + rng.random() + offset()}, seed=3, **options)
        )

    assert plain(recipe(processes=2)) == plain(recipe())


def test_one_pool_serves_every_pass_and_state_moves_between_settings():
    passes = NUMBERS.take(4).map(with_pid, processes=1).repeat(3)
    (pid,) = {int(each["pid"]) for each in passes}
    assert pid != os.getpid() and not is_running(pid)
    with iter(NUMBERS.map(dict, processes=1)) as first:
        list(islice(first, 700))
        (second := iter(NUMBERS.map(dict))).load_state_dict(first.state_dict())
    assert [each["n"] for each in second] == list(range(700, 1500))


def test_an_error_is_the_same_and_follows_the_same_outputs():
    def fail(example):
        if example["n"] == 900:
            raise Odd(900, "bad")
        return example

    notes, constructor = [], Odd.__init__
    for processes in (None, 2):
        found = []
        with pytest.raises(Odd, match="900 is bad") as error:
            found.extend(NUMBERS.map(fail, processes=processes))
        assert len(found) == error.value.number == 900
        notes.append(getattr(error.value, "__notes__", None))
    assert notes[0] == notes[1] and "in fail" in str(error.value.__cause__)
    assert Odd.__init__ is constructor


def test_what_cannot_be_pickled_is_a_clear_error():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="has to pickle the function and"):
        list(NUMBERS.filter(lambda _: lock, processes=1))
    with pytest.raises(TypeError, match="has to pickle the function's result"):
        list(NUMBERS.map(lambda _: {"rows": (n for n in "ab")}, processes=1))
    with pytest.raises(ValueError, match="not both"):
        NUMBERS.map(dict, threads=2, processes=2)


def test_a_worker_that_dies_is_a_clear_error():
    with pytest.raises(RuntimeError, match="map: a worker process died"):
        list(NUMBERS.map(lambda e: os._exit(3) if e["n"] == 600 else e, processes=2))


def test_a_worker_that_dies_halfway_through_sending_is_no_hang():
    def die_while_sending(example):
        from multiprocessing.connection import Connection

        def send_half(connection, data):
            os.write(connection.fileno(), bytes(data)[:10])
            os._exit(9)

        Connection._send = send_half
        return example

    with pytest.raises(RuntimeError, match="map: a worker process died"):
        list(NUMBERS.take(1).map(die_while_sending, processes=2))


def test_a_dataloaders_worker_calls_the_function_itself():
    torch = pytest.importorskip("torch")
    dataset = NUMBERS.take(4).map(dict, processes=2).to_torch()
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert [int(each["n"]) for each in loader] == [0, 1, 2, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="it looks in /proc")
def test_closing_or_dropping_the_iterator_ends_a_busy_worker():
    large = pipeline.from_arrays({"n": np.arange(3000), "values": np.zeros((3000, 128))})
    for close in (True, False):
        iterator = iter(large.map(with_pid, processes=1))
        pid = next(iterator)["pid"]
        if close:
            iterator.close()
        else:
            del iterator
        assert not is_running(pid)


@pytest.mark.skipif(sys.platform != "linux", reason="it looks in /proc")
@pytest.mark.parametrize("ending", ["exit", "Ctrl-C", "kill"])
def test_no_worker_outlives_the_program(ending, tmp_path):
    program = f"""
        import os, signal, time, pipeline
        signal.signal(signal.SIGINT, signal.default_int_handler)
        slow = lambda e: time.sleep(60 * (e["n"] > 600)) or dict(pid=os.getpid())
        iterator = iter(pipeline.from_arrays(dict(n=range(2000))).map(slow, processes=1))
        print(next(iterator)["pid"], flush=True)
        {ending == "exit"} or list(iterator)
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(program))
    with subprocess.Popen(
        [sys.executable, tmp_path / "train.py"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        env={**os.environ, "PYTHONPATH": str(Path(pipeline.__file__).parents[1])},
    ) as child:
        pid = int(child.stdout.readline())
        if ending == "Ctrl-C":
            os.killpg(child.pid, signal.SIGINT)
        elif ending == "kill":
            child.kill()
        errors = child.communicate(timeout=30)[1].decode()
    assert ends_soon(pid)
    assert ending == "kill" or errors.count("Traceback") == (ending == "Ctrl-C"), errors


def test_a_snapshot_notices_a_file_that_only_a_worker_read(tmp_path):
    for n in range(2):
        (tmp_path / f"{n}.label").write_text("old")
    # Only the last rows name the second file, so a trial of the first outputs cannot notice it.
    paths = pipeline.from_arrays({"path": [f"{tmp_path}/{n // 1000}.label" for n in range(1100)]})

    def read(example):
        with open(example["path"]) as file:
            return {"label": file.read(), "pid": os.getpid()}

    def last():
        return list(paths.map(read, processes=2).snapshot(tmp_path / "stored"))[-1]

    written = last()
    assert written["pid"] != os.getpid() and last() == written
    (tmp_path / "1.label").write_text("new")
    assert last()["label"] == "new"


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_workers_do_not_repeat_the_draws_of_a_shared_generator(make):
    rng = make(0)
    numbers = pipeline.from_arrays({"x": range(2000)})
    drawn = numbers.map(lambda example: {"noise": rng.random()}, processes=2)
    assert len({example["noise"] for example in drawn}) == 2000
