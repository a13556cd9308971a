"""Looking at remote files and folders, with as few requests as their store allows."""

from __future__ import annotations

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from urllib.parse import unquote

from pipeline.errors import DataError
from pipeline.sources.files.paths import Listing, Url, is_http
from pipeline.sources.files.remote.requests import overlapped, run
from pipeline.sources.files.remote.stores import S3, Store
from pipeline.sources.files.remote.web import Web
from pipeline.sources.files.version import Version

_WORTH_LISTING = 8  # So many files of one folder are looked at by listing it.


def store_of(url: str) -> Store:
    return (Web if is_http(url) else S3 if url.startswith("s3://") else Store)(url)


class RemotePlaces:
    """Looks at servers for one search, and remembers what it has seen so as not to ask again."""

    def __init__(self) -> None:
        self._seen: dict[str, Version | str | None] = {}  # A file, "folder", or None for nothing.

    def pinned(self, path: str) -> Url:
        return path if isinstance(path, Url) else Url(path)

    def kind(self, path: str) -> str | None:
        self.look_at([path])
        seen = self._seen[path]
        return "file" if isinstance(seen, Version) else seen

    def file(self, path: str) -> Version:
        url = self.pinned(path)
        if self.kind(url) is None:
            raise FileNotFoundError(f"{url}: no such file")
        if not isinstance(file := self._seen[url], Version):
            raise DataError(f"{url}: not a regular file")
        return file

    def look_at(self, paths: Iterable[str]) -> None:
        """Looks at all of these at once: by listing where that pays, and else one by one."""
        urls = [url for url in dict.fromkeys(map(self.pinned, paths)) if url not in self._seen]
        for listing in _listings_for(urls):
            with suppress(
                PermissionError
            ):  # One may be allowed to read files but not to list them.
                self._listed(*listing)
        if not (unseen := [(url, store_of(url)) for url in urls if url not in self._seen]):
            return

        async def look(place: tuple[Url, Store]) -> None:
            url, store = place
            try:
                self._seen[url] = await store.look(url) or "folder"
            except (FileNotFoundError, PermissionError) as error:
                # A server may refuse to say that no file has a pattern for its name.
                if isinstance(error, PermissionError) and not re.search(r"[*?[]|@\d", url):
                    raise
                self._seen[url] = None

        run(overlapped(look, unseen))

    def below(self, folder: str) -> dict[str, str]:
        """The URL of each file below a folder, by its name in there."""
        path, query = _split_query(self.pinned(folder).address)
        return self._names(path.rstrip("/") + "/", "", query, deep=True)

    def matches(self, pattern: str) -> list[str]:
        path, query = _split_query(pattern)
        scheme, _, rest = path.partition("://")
        host, _, rest = rest.partition("/")
        parts = rest.split("/")
        first = next((number for number, part in enumerate(parts) if glob.has_magic(part)), None)
        if first is None:
            return []
        folder, wildcards = "/".join([f"{scheme}://{host}", *parts[:first], ""]), parts[first:]
        prefix = re.split(r"[*?[]", wildcards[0])[0]
        found = self._names(folder, prefix, query, deep=len(wildcards) > 1 or wildcards == ["**"])
        if is_http(path):
            wildcards = list(map(unquote, wildcards))
        return [found[name] for name in sorted(found) if _matches(name.split("/"), wildcards)]

    def _names(self, folder: str, prefix: str, query: str, deep: bool) -> dict[str, str]:
        urls = self._listed(folder + prefix + query, deep)
        names = (_split_query(url.address)[0].removeprefix(folder) for url in urls)
        return dict(zip(map(unquote, names) if is_http(folder) else names, urls, strict=True))

    def _listed(self, start: str, deep: bool) -> list[Url]:
        found = run(store_of(start).listed(start, deep))
        self._seen.update({url: file for url, file in found.items() if file})
        return list(found)


def _split_query(address: str) -> tuple[str, str]:
    path, mark, query = address.partition("?") if is_http(address) else (address, "", "")
    return path, mark + query


def _listings_for(urls: Sequence[Url]) -> set[Listing]:
    """The listings that found these files before, and those of folders that hold many of them."""
    by_folder = defaultdict(list)
    for url in urls:
        if not url.listing and not is_http(url) and not glob.has_magic(url):
            by_folder[url.rpartition("/")[0]].append(url.address)
    crowded = (names for names in by_folder.values() if len(names) >= _WORTH_LISTING)
    before = {url.listing for url in urls if url.listing and len(urls) > 1}
    return before | {(os.path.commonprefix(names), False) for names in crowded}  # noqa: RUF071


def _matches(names: list[str], wildcards: list[str]) -> bool:
    """Whether the parts of a path match those of a pattern, by the rules of Python's `glob`."""
    if not names or not wildcards:
        return not names and not wildcards
    is_hidden = names[0].startswith(".") and not wildcards[0].startswith(".")
    if wildcards[0] != "**":
        is_match = not is_hidden and fnmatchcase(names[0], wildcards[0])
        return is_match and _matches(names[1:], wildcards[1:])
    if _matches(names, wildcards[1:] or ["*"]):
        return True
    return not is_hidden and _matches(names[1:], wildcards)
