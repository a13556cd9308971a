"""Hugging Face's `Trainer`, taking a recipe's batches as they are."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
import transformers
from accelerate.utils import recursively_apply
from packaging.version import Version
from torch.utils.data import DataLoader

from pipeline.planner.sharding import shard_counts
from pipeline.stages.shard.base import Shard
from pipeline.training.isolation import leaks, learns_after_a_border, marks_borders
from pipeline.training.padding import without_padding
from pipeline.training.pytorch import TorchDataset, TorchIterator

_STATE_KEY = "pipeline"
# In a batch, how many tokens or examples carry loss. It is taken out before the model runs.
_COUNT_KEY = "pipeline_count"
# Accelerate marks a model that it has prepared for evaluation, and would then not wrap it for
# training. After `evaluate()` and `train()`, the ranks would not share their gradients.
_PREPARED = "_is_accelerate_prepared"
_LEAST_VERSION = "5.25"  # Earlier ones never ask `get_resumed_dataloader`.


class _Passes(TorchDataset):
    """Remembers its iterator, and starts the next one from a checkpoint if given one."""

    iterator: TorchIterator | None = None
    saved: dict[str, Any] | None = None
    skipped = 0
    # Of a dataset with no length, a resumed Trainer counts the passes from 0 again.
    _passes_before = 0

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch + self._passes_before)

    def _may_be_dealt_again(self) -> bool:
        return False

    def __iter__(self) -> Any:
        iterator = self.iterator = super().__iter__()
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


class Trainer(transformers.Trainer):
    """Takes `dataset.to_torch()` of a batched recipe, and neither batches nor shards it again.

    A recipe with no `shard` is given one. Checkpoints hold the place in the data, so resuming
    replays nothing. Every token or example has the same weight in the loss, and padding has none.
    Any other dataset is treated as `transformers.Trainer` treats it.
    """

    # The base declares these with types that are too wide or too narrow to use.
    model: Any
    state: Any
    eval_dataset: Any
    compute_loss: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if Version(transformers.__version__).release < Version(_LEAST_VERSION).release:
            raise ImportError(
                f"this Trainer needs transformers {_LEAST_VERSION} or later, since"
                f" {transformers.__version__} would resume on the wrong data; upgrade it"
            )
        super().__init__(*args, **kwargs)
        self.add_callback(_SavePlace)
        self._model_leaks: bool | None = None
        self._count: int | None = None  # Of our batch in hand, if there is one.
        self._weight = 1.0
        self._evaluated: list[tuple[float, int]] = []  # Each batch's mean loss and count.
        # This wraps the method of a subclass too, which must not train on padding either.
        self.compute_loss = partial(self._weighted_loss, self.compute_loss)

    def get_train_dataloader(self) -> Any:
        loader = self._loader_of(self.train_dataset)
        return super().get_train_dataloader() if loader is None else loader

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
        if self.get_cp_size() * self.get_sp_size() > 1:  # These divide the loss in their own way.
            return _Loader(passes, batch_size=None, pin_memory=pinned)
        collate = partial(_counted, getattr(self, "_loss_shifts_labels", False))
        return _Loader(passes, batch_size=None, pin_memory=pinned, collate_fn=collate)

    # Each batch's mean loss is weighted by its count. Many models ignore `num_items_in_batch`.

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: Any
    ) -> Any:
        batches, total = super().get_batch_samples(epoch_iterator, num_batches, device)
        if batches and _COUNT_KEY in batches[0]:
            total = torch.tensor(float(sum(batch[_COUNT_KEY] for batch in batches)), device=device)
            if self.args.average_tokens_across_devices:  # As the ranks' gradients are averaged.
                total = self.accelerator.reduce(total, "mean")
        return batches, total

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if (count := self._begin_step(model, inputs)) is None:
            return super().training_step(model, inputs, num_items_in_batch)
        self._weight = count / float(num_items_in_batch) if count else 0.0
        is_scaled = getattr(self, "loss_is_scaled_for_ga", None)
        if not (self.compute_loss_func if is_scaled is None else is_scaled):
            self._weight *= self.current_gradient_accumulation_steps  # The base divides by this.
        try:
            return super().training_step(model, inputs, None)
        finally:
            self._count = None

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        count, self._weight = self._begin_step(model, inputs), 1.0
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        if count is not None and loss is not None:
            self._evaluated.append((float(loss) if count else 0.0, count))
        return loss, logits, labels

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        self._evaluated, was_prepared = [], _PREPARED in vars(self.model)
        if isinstance(dataloader, _Loader) and isinstance(dataloader.collate_fn, partial):
            self.gather_function = partial(recursively_apply, self._gather_real_rows)
        try:
            output: Any = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self._count, self.gather_function = None, self.accelerator.gather_for_metrics
        if not (was_prepared or self.is_fsdp_enabled or self.is_deepspeed_enabled):
            vars(self.model).pop(_PREPARED, None)
        if self._evaluated:
            sums = [[loss * count, count] for loss, count in self._evaluated]
            own = torch.tensor(sums, dtype=torch.float64).sum(dim=0).float().to(self.args.device)
            total, count = self.accelerator.reduce(own, "sum").tolist()
            prefix = kwargs.get("metric_key_prefix", args[3] if len(args) > 3 else "eval")
            output.metrics[f"{prefix}_loss"] = total / max(count, 1)
        return output

    def _weighted_loss(
        self, compute: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._count is None:
            return compute(model, inputs, *args, **kwargs)
        function, count = self.compute_loss_func, max(self._count, 1)
        if function is not None:  # It divides a sum by what it is given.
            self.compute_loss_func = lambda *given, **_: function(*given, num_items_in_batch=count)
        try:
            result = compute(model, inputs, *args, **{**kwargs, "num_items_in_batch": None})
        finally:
            self.compute_loss_func = function
        if isinstance(result, tuple):
            return result[0] * self._weight, *result[1:]
        return result * self._weight

    def _gather_real_rows(self, rows: torch.Tensor) -> torch.Tensor:
        """All the ranks' rows for the metrics. With padding left out, their numbers differ."""
        rows, accelerator = torch.atleast_1d(rows), self.accelerator
        size = torch.tensor([len(rows) if self._count else 0], device=self.args.device)
        sizes = accelerator.gather(size).tolist()
        parts = accelerator.gather(accelerator.pad_across_processes(rows)).chunk(len(sizes))
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    def _begin_step(self, model: Any, inputs: Any) -> int | None:
        """Takes the count out of one of our batches, and checks that the model can take it."""
        self._count = None
        if _COUNT_KEY not in inputs:
            return None
        if marks_borders(inputs):
            if self._model_leaks is None:  # Every rank does this at its first step.
                self._model_leaks = self._probe(model, inputs)
            if self._model_leaks and inputs[_COUNT_KEY] and learns_after_a_border(inputs):
                raise self._leak_error()
        self._count = inputs.pop(_COUNT_KEY)
        return self._count

    def _probe(self, model: Any, like: Any) -> bool:
        # Only a sharded model needs its wrappers. Others would be compiled anew for the probe.
        run = model if self.is_fsdp_enabled or self.is_deepspeed_enabled else self.model.forward
        is_exact = not (self.args.bf16 or self.args.fp16 or self.args.tf32) and all(
            parameter.element_size() >= 4 for parameter in self.model.parameters()
        )
        modes = {module: module.training for module in model.modules()}
        model.eval()
        try:
            with torch.no_grad():
                return leaks(lambda probe: run(**self._prepare_inputs(probe)), like, is_exact)
        except ValueError as error:  # A model that lacks the kernels for `seq_idx` says so.
            if "packed" not in str(error):
                raise
            raise self._leak_error() from error
        finally:
            for module, mode in modes.items():
                module.training = mode

    def _leak_error(self) -> ValueError:
        return ValueError(
            f"packed examples would see each other in this {type(self.model).__name__}. Give each"
            " example its own row: use bucket() or batch() without pack(), and map"
            " functools.partial(pipeline.huggingface_inputs, flatten=False). Or keep pack(), send"
            " all of huggingface_inputs' fields and no attention_mask, and install the model's"
            " kernels that obey seq_idx, if it has any"
        )


def _counted(shifts_labels: bool, batch: Any) -> dict[str, Any]:
    inputs, count = without_padding(batch, shifts_labels)
    return {**inputs, _COUNT_KEY: count}
