"""The promises that every generated recipe must keep. Each check raises `Broken` if it does not."""

import json
import sys
from collections import Counter
from dataclasses import replace
from itertools import islice
from pathlib import Path

from promises.outputs import Broken, comparable, contents, examples_in, flat, require, require_same
from promises.recipes import STRETCH
from promises.stages import Shard

import pipeline

_LIBRARY = str(Path(pipeline.__file__).parent)


def stages_match_their_oracles(recipe, work, rng):
    source = recipe.prefix(0)
    require_same(flat(work.outputs(source)), recipe.source.examples(), "the source is read whole")
    for at, stage in enumerate(recipe.stages):
        before, after = recipe.prefix(at), recipe.prefix(at + 1)
        try:
            stage.check(work.outputs(before), work.outputs(after), before, work)
        except Broken as error:
            error.promise = f"{type(stage).__name__} {error.promise}"
            raise


def length_is_right(recipe, work, rng):
    try:
        length = len(work.dataset(recipe))
    except TypeError:
        return
    delivered = len(work.delivered(recipe))
    require(length == delivered, "len() counts the outputs", f"{length}, not {delivered}")


def draws_are_new_in_each_pass(recipe, work, rng):
    if not recipe.facts.draws:
        return
    outputs = [examples_in(each, recipe.facts, hidden=["step"]) for each in work.delivered(recipe)]
    uses = Counter(
        (name, dict(each.columns)[name], token)
        for each in flat(outputs)
        for token in each.tokens
        for name in recipe.facts.draws
    )
    require(max(uses.values(), default=1) == 1, "draws are new in each pass", uses.most_common(1))


def threads_change_nothing(recipe, work, rng):
    work.forget_snapshots()
    dataset = work.dataset(recipe).prefetch(rng.choice([None, 1]), threads=rng.randint(1, 3))
    with iter(dataset) as iterator:
        found = _rest(iterator, recipe)
    _require_tail(found, recipe, work, 0, "threads change nothing")


def resuming_gives_the_same_tail(recipe, work, rng):
    """The run is broken off twice, so the second state is saved by a restored iterator."""
    count = len(work.delivered(recipe))
    state, done = None, 0
    for step in sorted(rng.randint(0, count) for _ in range(2)):
        if rng.random() < 0.5:
            work.forget_snapshots()
        with _iterator(work.dataset(recipe), state) as iterator:
            found = list(islice(iterator, step - done))
            state = iterator.state_dict()
        _require_tail(found, recipe, work, done, "resuming gives the same tail", step)
        done = step
    with _iterator(work.dataset(recipe), state) as iterator:
        found = _rest(iterator, recipe, done)
    _require_tail(found, recipe, work, done, "resuming gives the same tail")


def ranks_together_deliver_everything(recipe, work, rng):
    """The stages after a `shard` must not change how the ranks divide the data."""
    if (at := _last_lossless_shard(recipe)) is None or at == len(recipe.stages) - 1:
        return
    before, whole = recipe.prefix(at).facts, recipe.with_stage(at)
    if whole.facts and before.same_members and not before.loose_members:
        parts = [work.outputs(each) for each in _on_ranks(recipe, at, recipe.stages[at].ranks)]
        found = sum(map(contents, parts), Counter())
        require_same(found, contents(work.outputs(whole)), "the ranks together deliver everything")


def other_ranks_deliver_what_was_unread(recipe, work, rng):
    if (at := _last_lossless_shard(recipe)) is None:
        return
    shard, before = recipe.stages[at], recipe.prefix(at).facts
    parts = [work.outputs(each) for each in _on_ranks(recipe, at, shard.ranks)]
    step = rng.randint(0, min(map(len, parts)))
    with iter(work.dataset(recipe)) as iterator:
        list(islice(iterator, step))
        state = iterator.state_dict()
    ranks, found = rng.choice([n for n in (1, 2, 3, 4) if n != shard.ranks]), Counter()
    detail = f"after step {step}, on {ranks} ranks"
    for each in _on_ranks(recipe, at, ranks):
        try:
            with _iterator(work.dataset(each), state) as iterator:
                tail = list(iterator)
        except ValueError as error:
            promised = at == len(recipe.stages) - 1 and before.level != "examples"
            if promised and not before.unmarked:
                raise Broken("dealt state resumes on other ranks", f"{detail}: {error}") from None
            return
        found += contents([examples_in(output, recipe.facts) for output in tail])
    unread = sum((contents(part[step:]) for part in parts), Counter())
    require_same(found, unread, "other ranks deliver what was unread", detail)


def an_interrupt_loses_one_output_at_most(recipe, work, rng):
    count = len(work.delivered(recipe))
    step, events = rng.choice([0, rng.randint(0, count)]), int(2 ** rng.uniform(0, 11))
    if rng.random() < 0.5:
        work.forget_snapshots()
    with iter(work.dataset(recipe)) as iterator:
        found = list(islice(iterator, step))
        where = _read_until_interrupted(islice(iterator, count - step), found, events)
        at = len(found)
        found += islice(iterator, min(1, count - at))
        state, done = iterator.state_dict(), len(found)
        found += _rest(iterator, recipe, done)
    expected, found = (list(map(comparable, each)) for each in (work.delivered(recipe), found))
    without_one = expected[:at] + expected[at + 1 :]
    kept = found == expected or found[: count - 1 if recipe.facts.endless else None] == without_one
    detail = f"{where}, after {at} outputs: {len(found)} of {count} came"
    require(kept, "an interrupt loses one output at most", detail)
    if done > at:
        with _iterator(work.dataset(recipe), state) as iterator:
            again = list(map(comparable, _rest(iterator, recipe, done)))
        require_same(again, found[done:], "state saved a step after an interrupt resumes", where)


def _read_until_interrupted(iterator, found, events):
    """Appends outputs to `found` until Ctrl-C strikes in the library, and says where it did.

    Python handles a signal as a function starts and after a built-in one returns, so the interrupt
    comes at one of those events.
    """
    where = None

    def count_down(frame, event, _):
        nonlocal events, where
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(_LIBRARY):
            events -= 1
            if not events:
                where = f"at {frame.f_code.co_filename[len(_LIBRARY) + 1 :]}:{frame.f_lineno}"
                raise KeyboardInterrupt

    # Python only reports an exception that strikes while it finalizes a generator.
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    sys.setprofile(count_down)
    try:
        found.extend(iterator)
    except KeyboardInterrupt:
        if where is None:
            raise
    finally:
        sys.setprofile(None)
        sys.unraisablehook = hook
    return where


def _iterator(dataset, state):
    iterator = iter(dataset)
    if state is not None:
        iterator.load_state_dict(json.loads(json.dumps(state)))
    return iterator


def _rest(iterator, recipe, done=0):
    return list(islice(iterator, STRETCH - done if recipe.facts.endless else None))


def _require_tail(found, recipe, work, start, promise, stop=None):
    expected = list(map(comparable, work.delivered(recipe)[start:stop]))
    require_same(list(map(comparable, found)), expected, promise, f"from step {start}")


def _last_lossless_shard(recipe):
    """The index of the last `shard` of a finite recipe, unless it or a later stage cuts."""
    shards = [at for at, stage in enumerate(recipe.stages) if isinstance(stage, Shard)]
    if not shards or recipe.facts.endless or recipe.stages[shards[-1]].drop_remainder:
        return None
    return shards[-1] if recipe.prefix(shards[-1] + 1).facts.cuts == recipe.facts.cuts else None


def _on_ranks(recipe, at, ranks):
    shards = (replace(recipe.stages[at], ranks=ranks, rank=rank) for rank in range(ranks))
    return [recipe.with_stage(at, shard) for shard in shards]


CHECKS = [
    stages_match_their_oracles,
    length_is_right,
    draws_are_new_in_each_pass,
    ranks_together_deliver_everything,
    threads_change_nothing,
    resuming_gives_the_same_tail,
    other_ranks_deliver_what_was_unread,
    an_interrupt_loses_one_output_at_most,
]
