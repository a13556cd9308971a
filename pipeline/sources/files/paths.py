"""What a path or a URL tells about a file, and keeping the secrets of URLs out of messages."""

from __future__ import annotations

import os
import re
from typing import Any

COMPRESSIONS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bz2": "bz2",
    ".xz": "xz",
    ".zst": "zstd",
    ".zstd": "zstd",
}
Listing = tuple[str, bool]  # What the listed URLs begin with, and whether subfolders were listed.


def is_url(path: str) -> bool:
    return "://" in path


def is_http(path: str) -> bool:
    return path.lower().startswith(("http://", "https://"))


class Url(str):
    """A URL whose text has no password or query string, so that it is safe to print and to store.

    Requests go to `address`, which is the whole URL. If the file was found by listing its folder,
    `listing` is that listing, which can find it again together with its neighbours.
    """

    address: str
    listing: Listing | None

    def __new__(cls, address: str, listing: Listing | None = None) -> Url:
        address = address_of(address)
        if is_http(address):
            text = re.sub(r"(?<=://)[^/]*@", "", re.split("[?#]", address)[0], count=1)
        else:  # Here a question mark is a wildcard, and a name before the @ may be a container.
            text = re.sub(r"(://[^/:]*):[^/]*@", r"\1@", address)
        url = super().__new__(cls, text)
        url.address, url.listing = address, listing
        return url

    def __reduce__(self) -> tuple[Any, ...]:
        return Url, (self.address, self.listing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and self.address == address_of(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.address)


def compression_of(path: str) -> str | None:
    """By the end of the name, or else of the query string, as in `download?name=a.txt.gz`."""
    name, address = (os.path.splitext(each)[1].lower() for each in (path, address_of(path)))
    return COMPRESSIONS.get(name) or COMPRESSIONS.get(address)


def with_ending(path: str, old: str, new: str) -> str:
    """The path with another ending to its name. A query string stays as it is."""
    name, *query = address_of(path).partition("?") if is_http(path) else (address_of(path),)
    changed = name.removesuffix(old) + new + "".join(query)
    return Url(changed, getattr(path, "listing", None)) if is_url(path) else changed


def address_of(path: str) -> str:
    """The path with any secrets that it has, as a plain string."""
    return path.address if isinstance(path, Url) else path
