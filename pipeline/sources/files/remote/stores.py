"""Object stores, and whatever else fsspec can reach."""

from __future__ import annotations

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from typing import Any

from pipeline.sources.files.paths import Url, address_of
from pipeline.sources.files.remote.requests import OVERLAP, overlapped, retried, run
from pipeline.sources.files.version import Version

# What each kind of store calls the thing that changes with a file's content, best first.
_VERSION_KEYS = (
    *("ETag", "etag", "blob_id", "sha", "CRC"),
    *("mtime", "LastModified", "last_modified", "modify", "created"),
)
_FSSPEC_BASES = ("fsspec.spec", "fsspec.asyn")


def filesystem(url: str) -> Any:
    try:
        import fsspec
    except ImportError:
        raise ImportError(f"{Url(url)} needs fsspec: install the `remote` extra") from None
    options = {}
    if url.startswith("s3://"):  # Its client would otherwise make only ten requests at a time.
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": 2 * OVERLAP, **configured}
    return fsspec.core.url_to_fs(address_of(url), **options)[0]


@cache
def _threads(pid: int) -> ThreadPoolExecutor:
    """For file systems that only block. A forked process needs threads of its own."""
    return ThreadPoolExecutor(OVERLAP // 2, "fsspec")


class Store:
    """A file system of fsspec. Every request is retried, and every read checks the version."""

    def __init__(self, url: str) -> None:
        self.system = filesystem(url)

    async def call(
        self, method: str, url: str, *after: Any, before: tuple[Any, ...] = (), **options: Any
    ) -> Any:
        """Calls one of the file system's methods, past any listing that it has cached.

        The URL is passed between the arguments `before` and `after`.
        """
        address = address_of(url)
        arguments = *before, address, *after

        def blocking() -> Any:
            system = filesystem(address)  # Connections that threads cannot share are not shared.
            system.invalidate_cache()
            return getattr(system, method)(*arguments, **options)

        async def attempt() -> Any:
            if self.system.async_impl and hasattr(self.system, f"_{method}"):
                self.system.invalidate_cache()
                return await getattr(self.system, f"_{method}")(*arguments, **options)
            return await asyncio.wrap_future(_threads(os.getpid()).submit(blocking))

        return await retried(attempt, url)

    async def look(self, url: Url) -> Version | None:
        """The file as it is now, or None for a folder."""
        info = await self.call("info", url)
        if info["type"] == "directory":
            return None
        return Version(url, info["size"], _version(info) or str(await self.call("ukey", url)))

    async def listed(self, start: str, deep: bool) -> dict[Url, Version | None]:
        """The files whose URLs begin with `start`: in that folder, or with `deep` below it too.

        A file is None if the listing does not tell its version.
        """
        folder, _, prefix = address_of(start).rpartition("/")
        found = await self._searched(folder, prefix, deep) or await self._walk(folder, prefix, deep)
        root = self.system._strip_protocol(folder).rstrip("/") + "/"
        files: dict[Url, Version | None] = {}
        for name, info in found.items():
            if info["type"] != "directory" and name.startswith(root + prefix) and name[-1] != "/":
                url = Url(f"{folder}/{name.removeprefix(root)}", (address_of(start), deep))
                files[url] = (
                    Version(url, info["size"], stamp) if (stamp := _version(info)) else None
                )
        return files

    async def _searched(self, folder: str, prefix: str, deep: bool) -> dict[str, Any]:
        """The result of the store's own search, which takes few requests, or else nothing.

        The search that fsspec falls back on takes a folder that fails to list for an empty one. So
        it is avoided, and an empty result must not be trusted.
        """
        kinds = [kind for kind in type(self.system).__mro__ if kind.__module__ not in _FSSPEC_BASES]
        if not any(vars(kind).keys() & {"find", "_find"} for kind in kinds):
            return {}
        with suppress(FileNotFoundError):
            if prefix and not any(character in folder + prefix for character in "*?["):
                # Stores that can will list only the names that have the prefix.
                return await self.call("glob", f"{folder}/{prefix}*{'/**' * deep}", detail=True)
            if deep:
                return await self.call("find", folder, detail=True)
        return {}

    async def _walk(self, folder: str, prefix: str, deep: bool) -> dict[str, Any]:
        """As `_searched`, with a listing for each folder."""
        root = self.system._strip_protocol(folder).rstrip("/") + "/"
        try:
            listing = await self.call("ls", folder, detail=True)
        except FileNotFoundError:
            return {}
        found = {info["name"]: info for info in listing if info["name"].startswith(root + prefix)}
        for name, info in list(found.items()):
            if deep and info["type"] == "directory" and (inner := name[len(root) :].rstrip("/")):
                found |= await self._walk(f"{folder}/{inner}", "", deep)
        return found

    async def read(self, file: Version, start: int, stop: int) -> bytes:
        """The bytes of a range. Unless `checks_reads`, the caller must then `check` the file."""
        return await self.call("cat_file", file.path, start=start, end=stop)

    def checks_reads(self, file: Version) -> bool:
        """Whether `read` itself notices that the file has changed."""
        return False

    def release(self, file: Version) -> None:
        """Frees what was kept for reading a file, which has now been read to its end."""

    async def check(self, file: Version) -> None:
        now = await self.look(Url(file.path))
        if not now or now.size != file.size or not same_version(now.stamp, file.stamp):
            raise file.changed(now.size if now else None)


class S3(Store):
    """Its answers carry the object's ETag, which saves a request for checking it."""

    def checks_reads(self, file: Version) -> bool:
        return True

    async def read(self, file: Version, start: int, stop: int) -> bytes:
        return await retried(partial(self._get, file, start, stop), file.path)

    async def _get(self, file: Version, start: int, stop: int) -> bytes:
        bucket, key, version = self.system.split_path(address_of(file.path))
        options = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}"}
        options |= self.system.req_kw | ({"VersionId": version} if version else {})
        try:
            answer = await self.system._call_s3("get_object", **options)
        except OSError as error:
            if "InvalidRange" in str(error.__cause__):
                raise file.changed() from None
            raise
        try:
            if not same_version(answer.get("ETag", file.stamp), file.stamp):
                raise file.changed()
            return await answer["Body"].read()
        finally:
            answer["Body"].close()


def request(method: str, url: str, *after: Any, **options: Any) -> Any:
    """Makes a `Store.call` and waits for its result."""
    return run(Store(url).call(method, url, *after, **options))


def request_ranges(folder: str, ranges: list[tuple[str, int, int]]) -> list[bytes]:
    """Ranges of files in a folder that are never rewritten, whose versions need no check."""
    call = partial(Store(folder).call, "cat_file")
    return run(overlapped(lambda each: call(each[0], start=each[1], end=each[2]), ranges))


def _version(info: dict[str, Any]) -> str:
    value = next(filter(None, map(info.get, _VERSION_KEYS)), "")
    return str(value.timestamp() if isinstance(value, datetime) else value)


def same_version(stamp: str, other: str) -> bool:
    """Some servers quote an ETag, or mark it as weak, in one kind of answer but not in another."""
    return stamp.removeprefix("W/").strip('"') == other.removeprefix("W/").strip('"')
