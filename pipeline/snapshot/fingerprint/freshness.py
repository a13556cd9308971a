"""Keeps with a snapshot what its functions used, and tells later whether it is out of date."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import replace

from pipeline.errors import DataError
from pipeline.snapshot.fingerprint.dependencies import Dependencies, Thing
from pipeline.snapshot.fingerprint.effects import Effects
from pipeline.snapshot.fingerprint.recipe import Recipe
from pipeline.snapshot.fingerprint.recording import Recorder
from pipeline.snapshot.fingerprint.trial import Trial, first_outputs, trial_for
from pipeline.snapshot.fingerprint.watched import settle, stamps_of_named, unchanged
from pipeline.snapshot.format.manifest import Manifest

# Reads the first rows of the snapshot with this manifest, in the form of `first_outputs`.
StoredOutputs = Callable[[Manifest], list[bytes]]

_OTHER_OUTPUTS = "its functions now give other outputs"
_MOST_UNRECORDED_FILES = 8  # With more, the rows probably name files, and later rows name others.


def dependencies_of(manifest: Manifest) -> Dependencies:
    """Release 0.3.0 recorded none."""
    data = manifest.about.get("used")
    return Dependencies.from_bytes(data) if data else Dependencies(incomplete=True)


class Watch:
    """Made just before a write."""

    def __init__(self, recipe: Recipe, snapshots: str) -> None:
        parts = recipe.parts
        settle(file.path for file in parts.files)
        parts.code.forget_results()
        self.named = stamps_of_named(parts.possible_paths())
        self.recorder = Recorder(recipe.stage, parts.code, snapshots)
        self._recipe, self._effects = recipe, Effects(parts.code.roots)
        self._checked = 0

    def check_servers(self) -> None:
        """Raises once a function has used a server, unless the snapshot's name stands in for it."""
        marks = self.recorder.used.marks
        if self._recipe.name or len(marks) == self._checked:
            return
        things = list(marks)  # Other threads may be adding to them.
        servers = [each for each in things[self._checked :] if each.kind == "server"]
        self._checked = len(things)
        if servers:
            raise ValueError(
                f"snapshot: a function connects to {servers[0]}, and there is no telling when its"
                " data changes. Pass snapshot_name= to stand in for it, and change that name"
                " whenever the server would give other data"
            )

    def finish(
        self, manifest: Manifest, stored: StoredOutputs, inner: Iterable[Manifest]
    ) -> Manifest:
        """The manifest with the record. `inner` are those of snapshots that the recipe read."""
        self.check_servers()
        used, trial = self.recorder.used, None
        if self.recorder.code:
            used.update(*map(dependencies_of, inner))
        may_miss_changes = used.incomplete or self.recorder.code.obeys_settings
        if may_miss_changes and not used.reads_own_output():
            trial = trial_for(self._recipe.stage, stored(manifest), self.recorder)
        self._effects.note()
        self._recipe.remember_fingerprint()
        record = {"used": used.without_outputs().to_bytes(), "trial": trial}
        # A named file that has changed is a function's output, unless `used` says that it was read.
        return replace(manifest, watched=unchanged(self.named), about=manifest.about | record)


def first_change(manifest: Manifest) -> str | None:
    """Which of the things that the functions named or used has changed. It runs none of them."""
    if changed := manifest.watched.keys() - unchanged(manifest.watched).keys():
        return f"{Thing('file', min(changed))} has changed"
    thing = dependencies_of(manifest).first_change()
    return f"{thing} has changed" if thing else None


def failed_trial(
    recipe: Recipe, manifest: Manifest, stored: StoredOutputs, path: str
) -> str | None:
    """Runs the first outputs again if the record may be incomplete, and says what is amiss."""
    code, is_recorded = recipe.parts.code, "used" in manifest.about
    if not (manifest.about["trial"] if is_recorded else code and not code.is_self_contained):
        return None
    effects = Effects(code.roots)
    if is_recorded:
        cause = None if Trial(*manifest.about["trial"]).passes(recipe.stage) else _OTHER_OUTPUTS
        effects.note()
    else:
        cause = _check_unrecorded(recipe, manifest, stored, path, effects)
    recipe.remember_fingerprint()
    return cause


def _check_unrecorded(
    recipe: Recipe, manifest: Manifest, stored: StoredOutputs, path: str, effects: Effects
) -> str | None:
    """A snapshot of release 0.3.0 stands if what its functions use now is older than it is."""
    recipe.parts.code.forget_results()
    recorder = Recorder(recipe.stage, recipe.parts.code, path)
    outputs = first_outputs(recipe.stage, None, recorder)
    have_state, used = effects.note(), recorder.used.without_outputs()
    named = set(map(os.path.abspath, manifest.watched))
    things = [t for t in used.marks if t.kind == "variable" or os.path.abspath(t.name) not in named]
    newer = [thing for thing in things if _is_newer(thing, manifest.about["created"])]
    if newer:
        cause = f"{newer[0]} has changed"
    elif sum(thing.kind == "file" for thing in things) > _MOST_UNRECORDED_FILES:
        cause = "it has no record of the many files that its functions read"
    elif (things or used.incomplete) and outputs != stored(manifest):
        cause = _OTHER_OUTPUTS
    else:
        return None
    if have_state and first_outputs(recipe.stage, None) != outputs:
        raise DataError(
            f"the snapshot under {path} is out of date, because {cause}. Its functions remember the"
            ' rows that they were checked on, so run the program once with mode="write"'
        )
    return cause


def _is_newer(thing: Thing, moment: float) -> bool:
    exists = thing.kind != "variable" and os.path.exists(thing.path())
    return exists and os.stat(thing.path()).st_ctime > moment
