"""The part of our `Trainer` that decides what each token or example weighs in the loss.

Many models ignore `num_items_in_batch`, and take the mean over whatever they are given. So every
model is asked for its batch's mean, and that is weighted here by what the batch really holds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from accelerate.utils import recursively_apply

from pipeline.training.isolation import leaks, learns_after_a_border, marks_borders
from pipeline.training.padding import without_padding

# These are put in each batch, and taken out before the model runs: how many tokens or examples
# carry loss, and whether the batch is only there to keep a rank in step.
_COUNT_KEY, _FILLER_KEY = "pipeline_count", "pipeline_filler"
# Accelerate marks a model that it has prepared for evaluation, and would then not wrap it for
# training. After `evaluate()` and `train()`, the ranks would not share their gradients.
_PREPARED = "_is_accelerate_prepared"


class WeightingTrainer(transformers.Trainer):
    """Treats the batches of a loader that has its `_collator`, and leaves others to the base."""

    compute_loss_func: Any  # The base class sets it.
    # The base declares these with types that are too wide or too narrow to use.
    model: Any
    compute_loss: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._model_leaks: bool | None = None
        self._count: int | None = None  # Of our batch in hand, if there is one.
        self._weight, self._is_filler = 1.0, False
        self._evaluated: list[tuple[float, int]] = []  # Each batch's mean loss and count.
        # This wraps the method of a subclass too, which must not train on padding either.
        self.compute_loss = partial(self._weighted_loss, self.compute_loss)

    def _collator(self) -> Callable[[Any], Any] | None:
        if self.get_cp_size() * self.get_sp_size() > 1:  # These divide the loss in their own way.
            return None
        return partial(_counted, getattr(self, "_loss_shifts_labels", False))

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
        if getattr(getattr(dataloader, "collate_fn", None), "func", None) is _counted:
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
        loss, *outputs = result if isinstance(result, tuple) else (result,)
        loss = (loss if self._count else loss.nan_to_num()) * self._weight  # A mean of nothing.
        return (loss, *outputs) if outputs else loss

    def _gather_real_rows(self, rows: torch.Tensor) -> torch.Tensor:
        """All the ranks' rows for the metrics. With padding left out, their numbers differ."""
        rows, accelerator = torch.atleast_1d(rows), self.accelerator
        size = torch.tensor([0 if self._is_filler else len(rows)], device=self.args.device)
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
        self._count, self._is_filler = inputs.pop(_COUNT_KEY), inputs.pop(_FILLER_KEY)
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
    inputs, count, is_filler = without_padding(batch, shifts_labels)
    return {**inputs, _COUNT_KEY: count, _FILLER_KEY: is_filler}
