import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from itertools import islice

import pytest
from helpers import column, everything, write_lines

import pipeline
from pipeline.engine.threads import Workers


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name == "pipeline"]


@pytest.fixture(autouse=True)
def no_iterators_of_other_tests():
    gc.collect()


@pytest.fixture
def endless(tmp_path):
    path = write_lines(tmp_path / "lines.txt", range(2000))
    text = pipeline.read_text(path).tokenize(pipeline.ByteTokenizer())
    return text.shuffle().repeat().pack({"text": 64}).batch(8).prefetch(threads=2)


def test_closing_dropping_and_finishing_all_end_the_threads(endless):
    with iter(endless) as iterator:
        next(iterator)
        assert our_threads()
    assert not our_threads()
    assert list(iterator) == []
    next(iter(endless))
    assert not our_threads()
    finished = iter(endless.take(2))
    assert len(list(finished)) == 2
    assert not our_threads()


def test_closing_does_not_wait_for_a_slow_window():
    def slow(example):
        time.sleep(0.05 if example["x"] > 600 else 0)
        return example

    iterator = iter(pipeline.from_arrays({"x": range(100_000)}).map(slow).prefetch(threads=2))
    next(iterator)
    iterator.close()
    assert not our_threads()


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts files through /proc")
def test_many_passes_leave_nothing_behind(endless):
    files = len(os.listdir("/proc/self/fd"))
    gc.disable()  # Letting go must not depend on the collector.
    try:
        for _ in range(50):
            list(endless.take(2))
            next(iter(endless))
        held = [each for each in gc.get_objects() if type(each).__name__ == "Block"]
    finally:
        gc.enable()
    assert (len(os.listdir("/proc/self/fd")), our_threads(), len(held)) == (files, [], 0)


@pytest.mark.parametrize("threads", [None, 3])
def test_an_error_arrives_after_all_that_came_before_it(threads):
    broken = {700}

    def fragile(example):
        if example["x"] in broken:
            raise KeyError("broken")
        return example

    iterator = iter(pipeline.from_arrays({"x": range(2000)}).map(fragile, threads=threads).batch(7))
    assert column(islice(iterator, 100), "x")[-1] == list(range(693, 700))
    with pytest.raises(KeyError, match="broken"):
        next(iterator)
    assert not our_threads()
    broken.clear()
    assert next(iterator)["x"].tolist() == list(range(700, 707))


def test_functions_run_one_at_a_time_unless_given_threads():
    threads, barrier = set(), threading.Barrier(4, timeout=10)
    numbers = pipeline.from_arrays({"x": range(8)})
    list(numbers.repeat(50).map(lambda e: threads.add(threading.get_ident()) or e))
    assert len(threads) == 1
    together = numbers.map(lambda e: {"x": e["x"], "turn": barrier.wait()}, threads=4)
    assert column(together, "x") == list(range(8))


PROGRAM = """
import sys, time, pipeline
texts = pipeline.from_arrays({"text": ["some text"] * 5000}).tokenize(pipeline.ByteTokenizer())
batches = iter(texts.repeat().pack({"text": 64}).batch(8).prefetch(threads=2))
next(batches)
time.sleep(0.2)
print("ready", flush=True)
"""


@pytest.mark.parametrize(
    ("ending", "code"),
    [("", 0), ("raise KeyError", 1), ("for _ in batches: pass", -signal.SIGINT)],
)
def test_the_process_ends_with_its_queues_full(ending, code, pytestconfig):
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM + ending],
        cwd=pytestconfig.rootpath,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.readline() == b"ready\n"
        if code < 0:
            process.send_signal(signal.SIGINT)
        assert process.wait(timeout=20) == code


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_works_in_another_process_while_running_here(endless, method):
    with iter(endless) as running:
        next(running)
        with multiprocessing.get_context(method).Pool(1) as pool:
            there = pool.apply_async(everything, (endless, 3)).get(timeout=60)
    assert there == everything(endless, 3)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_running_iterator_goes_on_after_a_fork(endless):
    context, iterator = multiprocessing.get_context("fork"), iter(endless)
    next(iterator)
    results = context.Queue()
    child = context.Process(target=lambda: results.put(everything(iterator, 60)))
    child.start()
    assert results.get(timeout=60) == everything(iterator, 60)
    child.join()


def test_a_single_item_starts_no_thread():
    with Workers(2) as workers:
        assert list(workers.map(lambda _: our_threads(), [0], "test")) == [[]]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_caller_is_one_of_the_threads(size):
    barrier = threading.Barrier(size, timeout=10)

    def meet(_):
        barrier.wait()
        return threading.get_ident()

    with Workers(size) as workers:
        threads = set(workers.map(meet, range(size), "test"))
        assert len(our_threads()) == size - 1
    assert len(threads) == size
    assert threading.get_ident() in threads


def test_ctrl_c_in_a_later_task_is_not_held_back():
    caller, taken, interrupted = threading.get_ident(), threading.Event(), threading.Event()

    def items():
        yield from (0, 1)
        assert taken.wait(10)  # Item 0 is then with the other thread.

    def work(_):
        if threading.get_ident() == caller:
            raise KeyboardInterrupt
        taken.set()
        interrupted.wait(10)

    with Workers(2) as workers:
        with pytest.raises(KeyboardInterrupt):
            next(workers.map(work, items(), "test"))
        interrupted.set()
