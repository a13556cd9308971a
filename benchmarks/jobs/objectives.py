"""BERT's masking and T5's span corruption, from ids in memory to batches."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import FIRST, LATER, Job, Result, Run
from benchmarks.inputs import DOCUMENTS, SPM_MODEL
from benchmarks.recipes import import_ours

_MOST_TOKENS = 5_000_000
_SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_EOS = _SPECIALS.index("[SEP]")
_TARGETS = {FIRST: 5, LATER: 5}

masking = Job("mask-tokens", "BERT's masking, rows of 512", "M tokens/s", [DOCUMENTS, SPM_MODEL])
spans = Job("corrupt-spans", "T5's span corruption of 568", "M tokens/s", [DOCUMENTS, SPM_MODEL])


@masking.prepare
@spans.prepare
def prepare(run: Run) -> None:
    """Saves real ids, moved up to make room for BERT's special tokens, and such a vocabulary."""
    import pipeline

    tokenizer = pipeline.SentencePieceTokenizer(run.path(SPM_MODEL))
    documents = pipeline.read_jsonl(run.path(DOCUMENTS), ["text"]).tokenize(tokenizer)
    ids = np.concatenate([block["text"].values for block in documents.blocks()])
    np.save(run.scratch / "ids.npy", ids[:_MOST_TOKENS] + len(_SPECIALS))
    words = [*_SPECIALS, *(f"w{number}" for number in range(tokenizer.vocab_size + 100))]
    (run.scratch / "vocab.txt").write_text("\n".join(words))


def _rows(run: Run, length: int) -> np.ndarray:
    ids = np.load(run.scratch / "ids.npy")
    return ids[: len(ids) // length * length].reshape(-1, length)


def _ours(run: Run, length: int, objective: Callable[[Any, Any], Any]) -> Result:
    import pipeline

    import_ours()
    rows, tokenizer = _rows(run, length), pipeline.WordPieceTokenizer(run.scratch / "vocab.txt")
    run.start()
    batches = objective(pipeline.from_arrays({"ids": rows}), tokenizer).batch(run.batch_size)
    return run.passes(lambda: iter(batches), rows.size / 1e6)


@masking.ours
def masked(run: Run) -> Result:
    return _ours(run, 512, lambda ids, tokenizer: ids.mask_tokens(tokenizer))


@spans.ours
def corrupted(run: Run) -> Result:
    def corrupt(ids: Any, tokenizer: Any) -> Any:
        sentinels = range(tokenizer.vocab_size - 1, tokenizer.vocab_size - 101, -1)
        return ids.corrupt_spans(tokenizer, sentinel_ids=sentinels)

    return _ours(run, 568, corrupt)


def _collated(run: Run, examples: list[Any], tokens: int, collate: Callable[[Any], Any]) -> Result:
    size = run.batch_size
    run.start()
    starts = range(0, len(examples), size)
    return run.passes(lambda: (collate(examples[at : at + size]) for at in starts), tokens / 1e6)


def collator(tensors: str, with_special_mask: bool, run: Run) -> Result:
    """Its examples are ready as int64, and so is their `special_tokens_mask` if it gets one."""
    import torch
    from transformers import BertTokenizer, DataCollatorForLanguageModeling

    tokenizer = BertTokenizer.from_pretrained(run.scratch)
    collate = DataCollatorForLanguageModeling(tokenizer, return_tensors=tensors)
    rows = _rows(run, 512).astype(np.int64)
    examples: list[Any] = list(torch.from_numpy(rows) if tensors == "pt" else rows)
    if with_special_mask:
        examples = [{"input_ids": ids, "special_tokens_mask": [0] * 512} for ids in rows.tolist()]
    return _collated(run, examples, rows.size, collate)


for _name, _options in {
    "PyTorch": ("pt", False),
    "NumPy": ("np", False),
    "NumPy with special_tokens_mask": ("np", True),
}.items():
    masking.peer(f"Hugging Face's collator, {_name}", targets=_TARGETS)(
        partial(collator, *_options)
    )


@spans.peer("NumPy, one example at a time", targets=_TARGETS)
def one_at_a_time(run: Run) -> Result:
    """`transformers` has no collator for T5. Its example script also draws for each row in turn."""
    rows, rng = _rows(run, 568), np.random.default_rng(0)
    hidden, count = 85, 28  # The tokens and spans that T5 hides in 568.
    sentinels = 2**20 - np.arange(count)

    def sizes(total: int) -> np.ndarray:
        cuts = np.sort(rng.choice(total - 1, count - 1, replace=False)) + 1
        return np.diff(cuts, prepend=0, append=total)

    def corrupt(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        kept, gone = sizes(len(ids) - hidden), sizes(hidden)
        is_gone = np.repeat(np.arange(2 * count) % 2 == 1, np.stack([kept, gone], 1).ravel())
        inputs = np.insert(ids[~is_gone], kept.cumsum(), sentinels)
        targets = np.insert(ids[is_gone], gone.cumsum() - gone, sentinels)
        return np.append(inputs, _EOS), np.append(targets, _EOS)

    def collate(examples: list[np.ndarray]) -> list[np.ndarray]:
        return [np.stack(side) for side in zip(*map(corrupt, examples), strict=True)]

    return _collated(run, list(rows), rows.size, collate)
