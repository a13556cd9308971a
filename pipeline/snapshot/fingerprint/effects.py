"""Tells the changes that functions make to their own state from those that the user makes.

A filter that remembers what it has seen has another fingerprint after the write. Without this
record, the next pass would write a new snapshot, and the filter would leave that one empty.
"""

import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from pipeline.snapshot.fingerprint.digest import Fingerprint

# For each state that a function reached by running in this process, the state it started from.
_first_states: dict[str, str] = {}
# The functions seen to have state. Another recipe may change it too, through a shared memo.
_stateful: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _state_of(root: Any) -> str:
    fingerprint = Fingerprint()
    fingerprint.add_root(root)
    return fingerprint.hexdigest()


def first_state_of(root: Any) -> str:
    state = _state_of(root)
    return _first_states.get(state, state)


def have_changed_themselves(roots: Iterable[Any]) -> bool:
    return bool(_first_states) and any(_state_of(root) in _first_states for root in roots)


class Effects:
    """Made before the functions run."""

    def __init__(self, roots: list[Any]) -> None:
        others = list(_stateful.values()) if roots else []
        self._before = [(root, _state_of(root)) for root in (*roots, *others)]

    def note(self) -> bool:
        """Called after they have run. Returns whether any has changed."""
        changed = False
        for root, before in self._before:
            if (after := _state_of(root)) != before:
                changed, _first_states[after] = True, _first_states.get(before, before)
                with suppress(TypeError):  # Not every callable can be referred to weakly.
                    _stateful[id(root)] = root
        return changed
