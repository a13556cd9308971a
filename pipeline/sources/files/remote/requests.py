"""Making requests: overlapped, repeated while a server is failing, and abandoned on request.

Every request is a coroutine on fsspec's event loop, so overlapping takes no threads, and closing
an iterator can cancel one that is under way.
"""

import asyncio
import concurrent.futures
import errno
import logging
import os
import random
import re
import ssl
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from pipeline.engine.stopping import stop_check
from pipeline.errors import DataError
from pipeline.sources.files.paths import Url
from pipeline.sources.files.version import OutageError, StoreError

T = TypeVar("T")
U = TypeVar("U")

OVERLAP = 32
_RETRY_SECONDS = 120.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 8.0
_QUIET_SECONDS = 5.0  # A failure that lasts longer is logged.
_POLL_SECONDS = 0.25
# These are matched by name, since they come from packages that may not be installed.
_NETWORK_ERRORS = {
    *("ConnectionError", "TimeoutError", "gaierror", "IncompleteRead"),
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore
    *("Timeout", "ChunkedEncodingError", "TransportError"),  # requests and httpx
}
_PASSING_ERRNOS = {None, errno.EIO, errno.EBUSY, errno.ENETUNREACH, errno.EHOSTUNREACH}

_jitter = random.SystemRandom()
_log = logging.getLogger("pipeline")
_last_warning = -_RETRY_SECONDS


def begin(coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    from fsspec.asyn import get_loop

    return asyncio.run_coroutine_threadsafe(coroutine, get_loop())


def result_of(future: concurrent.futures.Future[T]) -> T:
    """Waits until the result arrives, or until the iterator is closed."""
    check = stop_check.get()
    try:
        while not concurrent.futures.wait([future], _POLL_SECONDS).done:
            check()
        return future.result()
    finally:
        future.cancel()


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    return result_of(begin(coroutine))


async def overlapped(request: Callable[[T], Awaitable[U]], items: Sequence[T]) -> list[U]:
    """The result of `request` for each item. The first failure cancels the rest."""
    results: list[Any] = [None] * len(items)
    waiting = enumerate(items)

    async def serve() -> None:
        for number, item in waiting:
            results[number] = await request(item)

    tasks = [asyncio.ensure_future(serve()) for _ in range(min(OVERLAP, len(items)))]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return results


async def retried(request: Callable[[], Awaitable[T]], path: str) -> T:
    """Repeats a request with growing pauses for as long as its failure may be a passing one."""
    patience = float(os.environ.get("PIPELINE_RETRY_SECONDS", _RETRY_SECONDS))
    pause, began, url = _FIRST_PAUSE_SECONDS, time.monotonic(), Url(path)
    while True:
        try:
            return await request()
        except (DataError, ImportError):
            raise
        except Exception as error:
            failure, is_passing = _explained(error, url), _is_passing(error)
        # It is raised out here, since the library's own error may quote the URL's secrets.
        waited = time.monotonic() - began
        if not is_passing:
            raise failure
        if waited >= patience:
            raise OutageError(f"{failure}; gave up after retrying for {waited:.0f} s")
        if waited >= _QUIET_SECONDS:
            _warn(f"{failure}; retrying for up to {patience:.0f} s")
        # The jitter keeps thousands of ranks from all coming back at the same moment.
        await asyncio.sleep(min(pause * _jitter.uniform(0.5, 1), patience - waited))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _warn(message: str) -> None:
    global _last_warning
    if time.monotonic() - _last_warning > 6 * _QUIET_SECONDS:
        _last_warning = time.monotonic()
        _log.warning(message)


def _status_of(error: BaseException | None) -> int | None:
    """The HTTP status behind an error of aiohttp, botocore, gcsfs, requests or httpx."""
    while error is not None:
        response = getattr(error, "response", None)
        metadata = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
        for status in (
            getattr(error, "status", None) or getattr(error, "code", None),
            getattr(response, "status_code", None),
            metadata.get("HTTPStatusCode"),
        ):
            if isinstance(status, int) and 300 <= status < 600:
                return status
        error = error.__cause__ if isinstance(error, OSError) else None  # As s3fs translates it.
    return None


def _is_passing(error: Exception) -> bool:
    if isinstance(error, TimeoutError):  # S3 reports one with the status 400.
        return True
    if status := _status_of(error):
        return status in (408, 429) or (status >= 500 and status != 501)
    if isinstance(error, ssl.SSLCertVerificationError):
        return False
    if type(error) is OSError:
        return error.errno in _PASSING_ERRNOS
    return any(kind.__name__ in _NETWORK_ERRORS for kind in type(error).__mro__)


def _explained(error: Exception, url: Url) -> OSError:
    """An error that names the file, and quotes neither a query string nor a password."""
    status = _status_of(error)
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return FileNotFoundError(f"{url}: no such file")
    cause = re.sub(r"\?[^\s'\"]+|(?<=://)[^/\s]*@", "", f"{type(error).__name__}: {error}")
    is_refusal = isinstance(error, PermissionError) or status in (401, 403)
    return (PermissionError if is_refusal else StoreError)(f"{url}: {cause}")
