"""A digest of plain data, which is the same in every process."""

import sys
from collections.abc import Iterable
from types import CodeType, MappingProxyType
from typing import Any

import numpy as np
from xxhash import xxh3_128

from pipeline.snapshot.fingerprint.code import behaviour_of
from pipeline.snapshot.format.objects import raw_bytes

_PLAIN = frozenset({type(None), bool, int, float, complex, str, range, type(...)})


class ValueDigest:
    """Takes in numbers, strings, containers and arrays. A subclass takes in other objects."""

    def __init__(self) -> None:
        self.opaque: list[str] = []  # What could not be taken in, and where it was met.
        self._hash = xxh3_128(f"{sys.implementation.name} {sys.version_info[:2]}".encode())
        self._seen: dict[int, tuple[int, object]] = {}
        self._trail: list[str] = []

    def hexdigest(self) -> str:
        return self._hash.hexdigest()

    def add(self, value: Any, label: str | None = None) -> None:
        self._trail.append(label or "")
        try:
            self._add(value)
        except RecursionError:
            if len(self._trail) > 1:
                raise
            self._give_up("something nested too deeply")
        finally:
            self._trail.pop()

    def _note(self, *words: object) -> None:
        self._hash.update(repr(words).encode(errors="backslashreplace"))

    def _give_up(self, what: str) -> None:
        self._note("opaque")
        self.opaque.append(f"{what} (in {' > '.join(filter(None, self._trail))})")

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in _PLAIN:
            self._add_plain([value])
        elif kind is bytes:
            self._note("bytes", len(value))
            self._hash.update(value)
        elif kind is tuple:
            self._add_items("tuple", value)
        elif kind is frozenset:
            self._add_set(value)
        elif kind is CodeType:
            self._add(behaviour_of(value))
        elif id(value) in self._seen:
            self._note("again", self._seen[id(value)][0])
        else:
            self._seen[id(value)] = (len(self._seen), value)  # Kept, so that its id stays its own.
            self._add_container(value, kind)

    def _add_container(self, value: Any, kind: type) -> None:
        if kind is list:
            self._add_items("list", value)
        elif kind in (dict, MappingProxyType):
            self._add_items("keys", list(value))
            self._add_items("values", list(value.values()))
        elif kind is set:
            self._add_set(value)
        elif kind in (np.ndarray, np.memmap):
            self._add_array(value)
        else:
            self._add_object(value, kind)

    def _add_object(self, value: Any, kind: type) -> None:
        self._give_up(f"a {kind.__qualname__}")

    def _add_plain(self, values: Any) -> None:
        self._note(*values)

    def _add_items(self, tag: str, items: Any) -> None:
        self._note(tag, len(items))
        if _PLAIN.issuperset(map(type, items)):
            self._add_plain(items)
        else:
            for item in items:
                self._add(item)

    def _add_set(self, items: Iterable[Any]) -> None:
        # Its own order follows PYTHONHASHSEED and addresses.
        plain = _PLAIN.issuperset(map(type, items))
        self._add_items("set", sorted(items, key=repr if plain else self._digest_apart))

    def _digest_apart(self, value: Any) -> str:
        apart = type(self)()
        apart._seen = dict(self._seen)
        apart.add(value)
        return apart.hexdigest()

    def _add_array(self, array: np.ndarray) -> None:
        self._note("array", array.dtype, array.shape)
        if array.dtype.hasobject:
            self._add_items("objects", array.reshape(-1).tolist())
        elif array.size:
            rows = np.atleast_1d(array)
            step = max(1, (64 << 20) * len(rows) // max(1, rows.nbytes))  # It may need a copy.
            for start in range(0, len(rows), step):
                self._hash.update(raw_bytes(rows[start : start + step]).data)
