"""What identifies a recipe: its fingerprint, and an outline that ignores its files."""

from typing import Any

from pipeline.engine.stage import Stage
from pipeline.snapshot.fingerprint.digest import Fingerprint
from pipeline.snapshot.fingerprint.effects import first_state_of, have_changed_themselves
from pipeline.sources.files.finding import Files

# The fingerprints that recipes had in this process before their functions changed themselves.
_first_fingerprints: dict[tuple[object, ...], str] = {}


class Recipe:
    """The stages above a snapshot, as they are now. `storage` is how its rows are to be stored."""

    def __init__(self, stage: Stage, name: str, storage: tuple[object, ...]) -> None:
        self.stage, self.name, self._storage = stage, name, storage
        self.parts = Fingerprint()
        self.parts.add((storage, name, stage))
        self.fingerprint = self.parts.hexdigest()

    def outline(self) -> str:
        """Two snapshots of one outline hold the same dataset, perhaps of different dates."""
        outline = _Outline()
        outline.add((self.name, self.stage))
        return outline.hexdigest()

    def remember_fingerprint(self) -> None:
        if key := self._key_after_effects():
            _first_fingerprints[key] = self.fingerprint

    def fingerprint_before_effects(self) -> str | None:
        """The fingerprint that it had, if it differs only by what its own functions did."""
        return _first_fingerprints.get(self._key_after_effects() or ())

    def _key_after_effects(self) -> tuple[object, ...] | None:
        if not have_changed_themselves(self.parts.code.roots):
            return None
        return self.outline(), self._storage, *self.parts.files


class _Outline(Fingerprint):
    """Leaves out the input files, and what the functions have done to themselves."""

    def add_root(self, root: Any, label: str | None = None) -> None:
        self._note(first_state_of(root))
        self._seen[id(root)] = (len(self._seen), root)  # It is one of the stage's fields too.

    def _add_tokenizer(self, tokenizer: Any) -> None:
        self._note(first_state_of(tokenizer))

    def _add_files(self, files: Files) -> None:
        self._note("files")

    def _add_parameters(self, stage: Stage) -> None:
        # Those of a reader hold its files' sizes. Its fields tell the rest.
        if not any(isinstance(value, Files) for value in vars(stage).values()):
            super()._add_parameters(stage)
