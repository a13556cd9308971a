"""Web servers, which may lack ranges, ETags, sizes or listings."""

from __future__ import annotations

import asyncio
import html
import os
import re
import shutil
import tempfile
import weakref
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any
from urllib.parse import urljoin

from xxhash import xxh3_128

from pipeline.sources.files.paths import Url, address_of, compression_of
from pipeline.sources.files.remote.requests import overlapped, retried
from pipeline.sources.files.remote.stores import Store, same_version
from pipeline.sources.files.version import StoreError, Version

# Without ranges, so much of a file's start is read by hanging up early. More takes a copy.
_START_BYTES = 2 << 20
_MOST_COPIES = 256  # Each holds a file descriptor.
_BY_CONTENT = "content:"  # Starts the stamp of a file whose server says nothing of its version.
_ENCODED_URL = re.compile(r"([\w\-.~:/?#@!$&'()*+,;=\[\]]|%[0-9a-fA-F]{2})*", re.ASCII)
_LINK = re.compile(r"""<a\s[^>]*?href=["']([^"'?#]+)["']""", re.IGNORECASE)


class _Copy:
    """A download in a temporary file that has no name, so that it cannot outlive the process."""

    def __init__(self) -> None:
        self.file, self.size, self.stamp = tempfile.TemporaryFile(), 0, ""  # noqa: SIM115
        weakref.finalize(self, self.file.close)


_copies: OrderedDict[Version, _Copy] = OrderedDict()  # The least recently used comes first.
_downloading: weakref.WeakValueDictionary[Version, asyncio.Lock] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_downloading.clear)


class Web(Store):
    """It uses fsspec's session, so headers and credentials that are set for fsspec apply."""

    @asynccontextmanager
    async def _answer(self, method: str, url: str, **headers: str) -> AsyncIterator[Any]:
        import aiohttp
        import yarl

        options = {
            "timeout": aiohttp.ClientTimeout(sock_connect=30, sock_read=30),
            # Some servers call a .gz file's own compression its Content-Encoding.
            "auto_decompress": not compression_of(url),
            **self.system.kwargs,
        }
        options["headers"] = {
            **options.get("headers", {}),
            "Accept-Encoding": "identity",
            **headers,
        }
        # Encoding a signed URL a second time would spoil its signature.
        address = address_of(url)
        target = yarl.URL(address, encoded=bool(_ENCODED_URL.fullmatch(address)))
        session = await self.system.set_session()
        async with session.request(method, target, **options) as answer:
            if answer.status != 416:  # That one says that the file ends before the range starts.
                answer.raise_for_status()
            yield answer

    async def look(self, url: Url) -> Version | None:
        answer = await self._describe(url)
        if answer.url.path.endswith("/") and answer.content_type == "text/html":
            return None
        if _may_change_unseen(answer):
            await asyncio.sleep(1)
            answer = await self._describe(url)
        size, stamp = _size(answer, url), _stamp(answer)
        if size is not None and stamp and not _may_change_unseen(answer):
            return Version(url, size, stamp)
        copy = await retried(partial(self._download, url), url)
        file = Version(url, copy.size, copy.stamp)
        _keep(file, copy)
        return file

    async def _describe(self, url: str) -> Any:
        async def request() -> Any:
            import aiohttp

            # A signed URL is good for GET alone, and some servers know no HEAD.
            with suppress(aiohttp.ClientResponseError):
                async with self._answer("HEAD", url) as answer:
                    if _size(answer, url) is not None:
                        return answer
            async with self._answer("GET", url, Range="bytes=0-0") as answer:
                return answer

        return await retried(request, url)

    async def listed(self, start: str, deep: bool) -> dict[Url, Version | None]:
        """The files that the folder's index page links to."""
        path, mark, query = address_of(start).partition("?")
        folder = path.rpartition("/")[0] + "/"

        async def page() -> str:
            async with self._answer("GET", folder + mark + query) as answer:
                return await answer.text(errors="replace")

        links = _LINK.findall(await retried(page, folder))
        files: dict[Url, Version | None] = {}
        inner = []
        for link in sorted({urljoin(folder, html.unescape(link)) for link in links}):
            name, slash, rest = link.removeprefix(folder).partition("/")
            if link.startswith(folder) and name and not slash:
                files[Url(link + mark + query)] = None
            elif link.startswith(folder) and name and not rest and deep and name[0] != ".":
                inner.append(link + mark + query)
        for below in await overlapped(partial(self.listed, deep=True), inner):
            files |= below
        return files

    async def read(self, file: Version, start: int, stop: int) -> bytes:
        if file not in _copies and not file.stamp.startswith(_BY_CONTENT):
            data = await retried(partial(self._get, file, start, stop), file.path)
            if data is not None:
                return data
        copy = await self._copy_of(file)
        return os.pread(copy.file.fileno(), stop - start, start)

    async def _get(self, file: Version, start: int, stop: int) -> bytes | None:
        """None if the server knows no ranges, and this one is far into the file."""
        async with self._answer("GET", file.path, Range=f"bytes={start}-{stop - 1}") as answer:
            _check_answer(file, answer)
            if answer.status != 206 and stop > _START_BYTES:
                return None
            first = 0
            if answer.status == 206:
                first = int(re.findall(r"\d+", answer.headers["Content-Range"])[0])
                data = await answer.read()
            else:
                try:
                    data = await answer.content.readexactly(stop)
                except asyncio.IncompleteReadError as error:
                    data = error.partial
        if first > start or not (data := data[start - first : stop - first]):
            raise ConnectionError("the answer does not hold the bytes that were asked for")
        # A server may send less of a range than was asked for.
        if len(data) < stop - start:
            rest = await self._get(file, start + len(data), stop)
            return rest and data + rest
        return data

    async def _copy_of(self, file: Version) -> _Copy:
        async with _downloading.setdefault(file, asyncio.Lock()):
            copy = _copies.get(file)
            if copy is None:
                copy = await retried(partial(self._download, file.path, file), file.path)
            _keep(file, copy)
            return copy

    async def _download(self, url: str, listed: Version | None = None) -> _Copy:
        """The whole file, which must be the `listed` version if that is given."""
        by_content = listed is None or listed.stamp.startswith(_BY_CONTENT)
        while (
            listed and _copies and shutil.disk_usage(tempfile.gettempdir()).free < 2 * listed.size
        ):
            _copies.popitem(last=False)
        copy, digest = _Copy(), xxh3_128()
        async with self._answer("GET", url) as answer:
            if listed and not by_content:
                _check_answer(listed, answer)
            async for part in answer.content.iter_any():
                digest.update(part)
                try:
                    copy.size += copy.file.write(part)
                    copy.file.flush()
                except OSError as error:
                    raise StoreError(
                        "this server's files must be downloaded whole, but that failed in"
                        f" {tempfile.gettempdir()} ({error.strerror}); set TMPDIR to another folder"
                    ) from None
        copy.stamp = _BY_CONTENT + digest.hexdigest()
        if listed and by_content and copy.stamp != listed.stamp:
            raise listed.changed(copy.size)
        if listed and copy.size != listed.size:
            raise ConnectionError("the download was cut short")
        if listed and not by_content:  # The file may have been rewritten while it was being sent.
            await self.check(listed)
        return copy

    def checks_reads(self, file: Version) -> bool:
        return file not in _copies

    def release(self, file: Version) -> None:
        if not file.stamp.startswith(_BY_CONTENT):
            _copies.pop(file, None)

    async def check(self, file: Version) -> None:
        if not file.stamp.startswith(_BY_CONTENT):  # That would take another download.
            _check_answer(file, await self._describe(file.path))


def _keep(file: Version, copy: _Copy) -> None:
    _copies[file] = copy
    _copies.move_to_end(file)
    if len(_copies) > _MOST_COPIES:
        _copies.popitem(last=False)


def _stamp(answer: Any) -> str:
    return answer.headers.get("ETag") or answer.headers.get("Last-Modified", "")


def _size(answer: Any, url: str) -> int | None:
    """The size of the whole file, if the answer tells it."""
    if answer.headers.get("Content-Encoding", "identity") != "identity" and not compression_of(url):
        return None
    if answer.status in (206, 416):
        total = answer.headers.get("Content-Range", "").rpartition("/")[2]
        return int(total) if total.isdigit() else None
    return answer.content_length


def _may_change_unseen(answer: Any) -> bool:
    """Last-Modified counts whole seconds, so it misses a second edit within the current one."""
    if "ETag" in answer.headers:
        return False
    try:
        now, modified = (
            parsedate_to_datetime(answer.headers[h]) for h in ("Date", "Last-Modified")
        )
        return now == modified
    except (KeyError, ValueError):
        return False


def _check_answer(file: Version, answer: Any) -> None:
    size = _size(answer, file.path)
    stamps = [answer.headers[name] for name in ("ETag", "Last-Modified") if name in answer.headers]
    is_same = not stamps or any(same_version(stamp, file.stamp) for stamp in stamps)
    if answer.status == 416 or size not in (None, file.size) or not is_same:
        raise file.changed(size)
