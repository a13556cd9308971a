"""Records what a function reads in a worker process, for the snapshots that its parent writes."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count, islice
from typing import Any, NamedTuple, TypeVar

from pipeline.snapshot.fingerprint.dependencies import Dependencies
from pipeline.snapshot.fingerprint.digest import Fingerprint
from pipeline.snapshot.fingerprint.recording import Recorder, recorders_of
from pipeline.snapshot.fingerprint.sampling import Sampler

T = TypeVar("T")


class RecordRequest(NamedTuple):
    number: int  # It changes when another snapshot begins, which must hear of everything again.
    snapshots: str


class Relay:
    """The parent's side, for one function."""

    def __init__(self, function: Any) -> None:
        self._function, self._number = function, 0
        self._recorders: list[Recorder] = []

    def request(self) -> RecordRequest | None:
        """What to send with a task. None unless a snapshot of the function is being written."""
        if (recorders := recorders_of(self._function)) != self._recorders:
            self._recorders, self._number = recorders, self._number + 1
        return RecordRequest(self._number, recorders[0].snapshots) if recorders else None

    def receive(self, record: Dependencies | None) -> None:
        if record is not None:
            for recorder in self._recorders:
                _add(recorder.used, record)


class WorkerRecorder:
    """The worker's side. It keeps one record across tasks, and sends back what is new in it."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._request: RecordRequest | None = None

    def _begin(self, request: RecordRequest) -> None:
        walk = Fingerprint()
        walk.add_root(self._function)
        walk.code.forget_results()
        self._request, self._recorder = request, Recorder(None, walk.code, request.snapshots)
        self._outcomes = Sampler(self._recorder).following(self._task() for _ in count())
        self._sent = Dependencies()

    def run(
        self, task: Callable[[], T], request: RecordRequest | None
    ) -> tuple[T, Dependencies | None]:
        if request is None:
            return task(), None
        if request != self._request:
            self._begin(request)
        self._task: Callable[[], Any] = task
        with self._recorder.listening():
            outcome = next(self._outcomes)
        return outcome, self._news()

    def _news(self) -> Dependencies | None:
        used, sent = self._recorder.used, self._sent
        added = list(islice(reversed(used.marks), len(used.marks) - len(sent.marks)))
        now_certain = sent.guessed - used.guessed
        marks = {thing: used.marks[thing] for thing in (*reversed(added), *now_certain)}
        written = used.written - sent.written
        if not (marks or written or used.incomplete != sent.incomplete):
            return None
        news = Dependencies(marks, used.guessed & marks.keys(), written, used.incomplete)
        _add(sent, news)
        return news


def _add(used: Dependencies, news: Dependencies) -> None:
    """As `update`, in a time that does not grow with `used`. Each row may name another file."""
    for thing, mark in news.marks.items():
        if thing not in news.guessed:
            used.guessed.discard(thing)
        elif thing not in used.marks:
            used.guessed.add(thing)
        used.marks.setdefault(thing, mark)
    used.written |= news.written
    used.incomplete |= news.incomplete
