"""Finds the sources that a changed recipe has in common with the old one."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from pipeline.engine.stage import Stage
from pipeline.engine.threads import Workers
from pipeline.iteration.identity import data_of, difference_of_recipes, recipe_of
from pipeline.planner.walking import Later, stores
from pipeline.stages.order.copy import SeekableCopy
from pipeline.stages.order.cut import Take
from pipeline.stages.order.mix import Mix
from pipeline.stages.order.repeat import Repeat
from pipeline.stages.order.shuffle import Shuffle
from pipeline.stages.rowwise.base import RowWise
from pipeline.stages.rowwise.functions import Filter, Map
from pipeline.stages.shape.batch import Batching
from pipeline.stages.shape.pack import Pack
from pipeline.stages.shard.base import Dealing

_EDITED = "one of its functions now gives other examples"


class Branch(NamedTuple):
    """One source of a plan, with the stages that are its own."""

    stage: Stage  # The last of those.
    number: int  # That stage's place in the plan's `lineage`.
    later: Later
    name: tuple[str, ...] | None  # In each mixture that it is in, if they all have names.
    is_read: bool  # False if its weight is 0.

    def shorter(self) -> Iterator["Branch"]:
        """This branch, and then without each last stage that a new recipe may change."""
        yield self
        stage = self.stage
        if stage.facts.by_row or isinstance(stage, Repeat):
            later = (stage, *self.later)
            yield from self._replace(
                stage=stage.inputs[0], number=self.number - 1, later=later
            ).shorter()


def branches_of(planned: Stage) -> list[Branch]:
    found: list[Branch] = []

    def visit(branch: Branch) -> None:
        """Here `number` is that of the first stage."""
        stage, first = branch.stage, branch.number
        if not _is_shared(stage):
            last = first + len([*stage.lineage()]) - 1
            found.append(branch._replace(number=last, name=branch.name or None))
            return
        for index, each in enumerate(stage.inputs):
            name, is_read = branch.name, branch.is_read
            if isinstance(stage, Mix):
                name = (*name, stage.names[index]) if stage.names and name is not None else None
                is_read = is_read and stage.weights[index] > 0
            visit(Branch(each, first, (stage, *branch.later), name, is_read))
            first += len([*each.lineage()])

    visit(Branch(planned, 0, (), (), True))
    return found


def _is_shared(stage: Stage) -> bool:
    """Whether the stage, or one before it, mixes sources, shapes examples or deals to all ranks."""
    if stores(stage) or not stage.inputs:
        return False
    if isinstance(stage, Mix | Pack | Batching) or stage.facts.counts_rounds:
        return True
    return len(stage.inputs) == 1 and _is_shared(stage.inputs[0])


def kept_sources(
    old: Stage, continued: Collection[int], new: Stage, edited: Collection[int], workers: Workers
) -> list[tuple[Branch, Branch]]:
    """Each source of the old plan that the new one has too, and its counterpart there.

    Sources with names pair up by those, and others by having the same stages and data. One that
    the old plan has `continued` already must go on from the same stage. None can go on from a stage
    whose functions were `edited` to give other rows.
    """
    olds, news, kept, removed = branches_of(old), branches_of(new), [], []
    for branch in olds:
        named = _namesakes(branch, olds, news)
        for other in named or [each for each in news if not (branch.name and each.name)]:
            try:
                pair = _common_part(branch, continued, other, edited, workers)
            except ValueError as error:
                if named or len(olds) == len(news) == 1 or error.args == (_EDITED,):
                    raise _changed(branch, error) from None
                continue
            kept.append(pair)
            news.remove(other)
            break
        else:
            removed.append(branch)
    if not kept and not all(branch.name for branch in (*olds, *news)):
        raise ValueError("saved_by: the two recipes have no source in common; nothing can go on")
    _check_none_starts_again(removed, [branch for branch in news if not branch.name])
    return kept


def _namesakes(branch: Branch, olds: list[Branch], news: list[Branch]) -> list[Branch]:
    """The new sources of this name, which may have moved into another group of a nested mixture."""
    if not (name := branch.name):
        return []
    if same := [each for each in news if each.name == name]:
        return same
    was, now = ([b for b in side if b.name and b.name[-1] == name[-1]] for side in (olds, news))
    return now if len(was) == 1 else []


def _check_none_starts_again(removed: list[Branch], unnamed: list[Branch]) -> None:
    """A source that has changed must not pass for one that was removed and another that is new."""

    def paths(branches: list[Branch]) -> set[str]:
        stages = (stage for branch in branches for stage in branch.stage.lineage())
        return {file.path for stage in stages for file in getattr(stage, "files", ())}

    if shared := paths(removed) & paths(unnamed):
        raise ValueError(
            f"saved_by: the source that reads {min(shared)} has other data or stages than before,"
            " and cannot go on from its old place. To start it afresh, give it a name in mix"
        )


def _common_part(
    old: Branch, continued: Collection[int], new: Branch, edited: Collection[int], workers: Workers
) -> tuple[Branch, Branch]:
    choices = [each for each in old.shorter() if each.number in continued] or list(old.shorter())
    described = [(each, recipe_of(each.stage)) for each in new.shorter()]
    cause = None
    for branch in choices:
        entries = recipe_of(branch.stage)
        for other, other_entries in described:
            if entries == other_entries:
                data_of(other.stage, workers, data_of(branch.stage, workers))
                if branch.number not in edited:
                    return branch, other
                cause = _EDITED
    raise ValueError(cause or difference_of_recipes(recipe_of(choices[0].stage), described[0][1]))


def _changed(branch: Branch, error: ValueError) -> ValueError:
    source = f"source {'/'.join(branch.name)!r}" if branch.name else "the source"
    return ValueError(
        f"saved_by: {source} cannot go on from its old place ({error}). Keep its reading and"
        " shuffling as they were or, to start it afresh, give it a new name in mix"
    )


def check_later_stages(branch: Branch, *, is_old: bool, epoch: int) -> None:
    """Raises unless it can be told which of the source's examples each later stage gave."""
    repeats = sum(isinstance(stage, Repeat) for stage in branch.later)
    if repeats + bool(epoch) > 1:
        raise ValueError("saved_by: a source may be followed by one repeat only, or by set_epoch")
    for index, stage in enumerate(branch.later):
        if isinstance(stage, Dealing):
            can_follow = stage.any_ranks or not is_old
        elif isinstance(stage, Take):  # It limits the steps, and does not split the data.
            can_follow = not stage.splits or stage.facts.level != "examples"
        elif isinstance(stage, SeekableCopy):  # One copy for all passes would hide their numbers.
            is_reused = epoch or any(isinstance(each, Repeat) for each in branch.later[index:])
            can_follow = stage.upstream.facts.varies_by_pass or not is_reused
        else:
            can_follow = isinstance(
                stage, RowWise | Map | Filter | Mix | Shuffle | Repeat | Pack | Batching
            )
        if not can_follow:
            raise ValueError(
                f"saved_by: the {'old' if is_old else 'new'} recipe has {stage.name} where its"
                " sources no longer have places of their own. A run can change if each source is"
                " split, shuffled and repeated before mix, and shard comes last"
            )
