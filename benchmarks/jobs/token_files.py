"""Megatron's token files to shuffled rows with labels and positions, as tensors."""

from __future__ import annotations

from functools import partial

import numpy as np

from benchmarks.harness import FIRST, Job, Result, Run
from benchmarks.inputs import DOCUMENTS, SPM_MODEL
from benchmarks.recipes import import_ours

_LENGTH, _BATCH_SIZE = 4096, 8
_TOKENS = 60_000_000  # The documents are repeated up to this many, since nothing is tokenized.

job = Job("token-files", "Token files to rows of 4,096", "M tokens/s", [DOCUMENTS, SPM_MODEL])


@job.prepare
def write(run: Run) -> None:
    import pipeline

    tokenizer = pipeline.SentencePieceTokenizer(run.path(SPM_MODEL))
    ids = pipeline.read_jsonl(run.path(DOCUMENTS), "text").tokenize(tokenizer)
    pipeline.write_tokens(ids, run.scratch / "once")
    copies = max(1, _TOKENS // _count(run, "once"))
    pipeline.write_tokens(
        pipeline.read_tokens([run.scratch / "once"] * copies), run.scratch / "all"
    )


def _count(run: Run, name: str = "all") -> int:
    return (run.scratch / f"{name}.bin").stat().st_size // 2


@job.ours
def ours(run: Run) -> Result:
    import torch  # noqa: F401

    import pipeline

    import_ours()
    run.start()
    batches = (
        pipeline.read_tokens(run.scratch / "all")
        .shuffle()
        .pack({"ids": _LENGTH}, strategy="concat")
        .shuffle()
        .batch(_BATCH_SIZE)
        .map(pipeline.with_decoder_inputs)
        .to_torch()
    )
    return run.passes(lambda: batches, _count(run) / 1e6)


class _Tokenizer:
    """All that `GPTDataset` asks of one."""

    def __init__(self, eod: int) -> None:
        self.eod, self.vocab_size, self.unique_identifiers = eod, 65_000, {"class": "benchmark"}


def megatron(workers: int, run: Run) -> Result:
    """Its shuffled index is built on the clock. Its tensors are int64, and ours int32."""
    import torch
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split
    from torch.utils.data import DataLoader

    run.start()
    files = IndexedDataset(prefix := str(run.scratch / "all"))
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=_LENGTH,
        tokenizer=_Tokenizer(int(files[0][-1])),
        reset_position_ids=True,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    rows = GPTDataset(
        files, prefix, np.arange(len(files), dtype=np.int32), None, Split.train, config
    )
    torch.set_num_threads(1)  # Its operations on one row are too small to share among threads.
    loader = DataLoader(rows, _BATCH_SIZE, num_workers=workers)
    return run.passes(lambda: loader, _count(run) / 1e6)


for _name, _workers in {"in the training process": 0, "with 2 workers": 2}.items():
    job.peer(f"Megatron's GPTDataset, {_name}", targets={FIRST: 3})(partial(megatron, _workers))
