"""Hugging Face's `Trainer`, taking a recipe's batches as they are."""

from __future__ import annotations

import math
from contextlib import suppress
from itertools import islice
from typing import Any

import transformers
from packaging.version import Version
from torch.utils.data import DataLoader

from pipeline.planner.sharding import shard_counts
from pipeline.stages.shard.base import Shard
from pipeline.training.pytorch import TorchDataset, TorchIterator
from pipeline.training.weighting import WeightingTrainer

_STATE_KEY = "pipeline"
_LEAST_VERSION = "5.25"  # Earlier ones never ask `get_resumed_dataloader`.


class _Passes(TorchDataset):
    """Remembers its iterator, and starts the next one from a checkpoint if given one."""

    iterator: TorchIterator | None = None
    saved: dict[str, Any] | None = None
    skipped = 0
    # Of a dataset with no length, a resumed Trainer counts the passes from 0 again.
    _passes_before = 0
    # The Trainer gives every epoch one length, and would leave out the end of a longer one.
    longest_epoch: int | None = None

    def __len__(self) -> int:
        return super().__len__() if self.longest_epoch is None else self.longest_epoch

    def measure_epochs(self, args: Any) -> None:
        """Finds the length of the longest epoch that training will reach, if they have lengths."""
        with suppress(TypeError):
            steps = max(1, self.length_in(0) // args.gradient_accumulation_steps)
            epochs = math.ceil(
                args.max_steps / steps if args.max_steps > 0 else args.num_train_epochs
            )
            self.longest_epoch = max(map(self.length_in, range(max(1, epochs))))

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch + self._passes_before)

    def _may_be_dealt_again(self) -> bool:
        return False

    def __iter__(self) -> Any:
        iterator = self.iterator = super().__iter__()
        if self.longest_epoch and self.saved and self.saved["epoch"] > iterator.epoch:
            return iter(())  # After shorter epochs, the Trainer's own count lags behind.
        saved, skipped, self.saved, self.skipped = self.saved, self.skipped, None, 0
        if saved is None:
            return islice(iterator, skipped, None)
        self._passes_before += saved["epoch"] - iterator.epoch
        iterator.load_state_dict(saved)
        return iterator


class _Loader(DataLoader):
    dataset: _Passes

    def set_epoch(self, epoch: int) -> None:
        self.dataset.set_epoch(epoch)


class _SavePlace(transformers.TrainerCallback):
    """Keeps the iterator's state where every checkpoint's trainer_state.json includes it."""

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        passes = getattr(others.get("train_dataloader"), "dataset", None)
        if isinstance(passes, _Passes) and passes.iterator is not None:
            # Only rank 0 writes the file. Where the reading is divided, its state fits no other.
            shards = [stage for stage in passes.stage.lineage() if isinstance(stage, Shard)]
            if all(stage.facts.level == "batches" for stage in shards):
                state.stateful_callbacks[_STATE_KEY] = passes.iterator.state_dict()


class Trainer(WeightingTrainer):
    """Takes `dataset.to_torch()` of a batched recipe, and neither batches nor shards it again.

    A recipe with no `shard` is given one. Checkpoints hold the place in the data, so resuming
    replays nothing. Every token or example has the same weight in the loss, and padding has none.
    Any other dataset is treated as `transformers.Trainer` treats it.
    """

    # The base declares these with types that are too wide or too narrow to use.
    state: Any
    eval_dataset: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if Version(transformers.__version__).release < Version(_LEAST_VERSION).release:
            raise ImportError(
                f"this Trainer needs transformers {_LEAST_VERSION} or later, since"
                f" {transformers.__version__} would resume on the wrong data; upgrade it"
            )
        super().__init__(*args, **kwargs)
        self.add_callback(_SavePlace)

    def get_train_dataloader(self) -> Any:
        loader = self._loader_of(self.train_dataset)
        if loader is None:
            return super().get_train_dataloader()
        loader.dataset.measure_epochs(self.args)
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        named = isinstance(dataset, str) and isinstance(self.eval_dataset, dict)
        loader = self._loader_of(self.eval_dataset[dataset] if named else dataset)
        return super().get_eval_dataloader(eval_dataset) if loader is None else loader

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        loader = self._loader_of(test_dataset)
        return super().get_test_dataloader(test_dataset) if loader is None else loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, _Loader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.dataset.saved = self.state.stateful_callbacks.get(_STATE_KEY)
        dataloader.dataset.skipped = num_batches
        return dataloader

    def _loader_of(self, dataset: Any) -> _Loader | None:
        if not isinstance(dataset, TorchDataset) or dataset.stage.facts.level != "batches":
            return None
        args, stage = self.args, dataset.stage
        if args.dataloader_num_workers:
            raise ValueError(
                "leave dataloader_num_workers at 0: the dataset reads ahead on its own threads"
            )
        # Ranks that hold parts of one model read the same batches.
        ranks = args.world_size // (self.get_tp_size() * self.get_cp_size() * self.get_sp_size())
        shards = set(shard_counts(stage))
        if not shards and 1 < ranks == args.world_size:
            stage = Shard(stage, ranks, args.process_index)
        elif ranks not in (shards or {1}):
            raise ValueError(
                f"the model has {ranks} data-parallel ranks, so the recipe must end with"
                f" shard(num_shards={ranks}, index=<this process's data-parallel rank>)"
            )
        pinned = args.dataloader_pin_memory and args.device.type != "cpu"
        passes = _Passes(stage, dataset.ahead)
        return _Loader(passes, batch_size=None, pin_memory=pinned, collate_fn=self._collator())
