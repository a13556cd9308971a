"""Conversations in JSON lines to ids, through a Hugging Face chat template."""

from __future__ import annotations

import json
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.harness import FIRST, LATER, Job, Result, Run, Sequences, from_lists
from benchmarks.inputs import CHAT_TOKENIZER, PAIRS
from benchmarks.recipes import import_ours, write_conversations

_CHATS_A_CALL = 1000

job = Job("chat", "Conversations to ids", "MB/s", [PAIRS, CHAT_TOKENIZER])


def _file(run: Run) -> Path:
    return run.scratch / "chats.jsonl"


job.prepare(lambda run: write_conversations(run, _file(run)))


def _started(run: Run) -> Any:
    import jinja2.sandbox  # noqa: F401
    from transformers import AutoTokenizer

    # Loading imports much, and imports are off the clock.
    tokenizer = AutoTokenizer.from_pretrained(Path(run.path(CHAT_TOKENIZER)).parent)
    run.start()
    return tokenizer


@job.ours
def ours(run: Run) -> Result:
    import pipeline

    import_ours()
    ids = pipeline.read_jsonl(_file(run)).tokenize_chat(_started(run))
    return run.passes(
        ids.blocks,
        run.megabytes(PAIRS),
        lambda block: [Sequences(block["ids"].values, block["ids"].lengths)],
    )


def templates(size: int, run: Run) -> Result:
    """It gives no loss weights, unless the template has been written to mark the turns."""
    tokenizer = _started(run)

    def ids() -> Any:
        with _file(run).open() as lines:
            while chats := [json.loads(line)["messages"] for line in islice(lines, size)]:
                yield tokenizer.apply_chat_template(chats, return_dict=False)

    return run.passes(ids, run.megabytes(PAIRS), lambda rows: [from_lists(rows)])


for _name, _size in {"in batches": _CHATS_A_CALL, "one at a time": 1}.items():
    job.peer(f"apply_chat_template, {_name}", targets={FIRST: 3, LATER: 3})(
        partial(templates, _size)
    )
