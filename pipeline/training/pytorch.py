"""The adapter for PyTorch's `DataLoader` and torchdata's `StatefulDataLoader`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from pipeline.engine.checks import whole
from pipeline.engine.iterator import DatasetIterator, ReadAhead
from pipeline.engine.stage import Stage
from pipeline.engine.threads import default_threads
from pipeline.training.recipes import Epoch, shard_counts, share_of, without_shards

_PIPED_BYTES = 1 << 20
_ALIGNMENT = 64


class TorchDataset(IterableDataset):
    """A recipe's outputs with tensors for arrays, in the same order for any number of workers."""

    def __init__(self, stage: Stage, ahead: ReadAhead) -> None:
        self.stage, self.ahead = stage, ahead
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # Workers may persist.

    def set_epoch(self, epoch: int) -> None:
        """Gives later iterations the order and the random draws of this pass of `repeat`."""
        self._epoch.fill_(whole("epoch", epoch, 0))

    def __iter__(self) -> TorchIterator:
        stage, ahead, worker = self._stage_to_read(), self.ahead, get_worker_info()
        if worker is not None and worker.num_workers > 1:
            stage = share_of(stage, worker.num_workers, worker.id)
        if worker is not None and ahead.threads is None:
            threads = default_threads() // worker.num_workers
            ahead = ahead._replace(threads=threads if threads > 1 else 0)
        return TorchIterator(stage, ahead, int(self._epoch))

    def __len__(self) -> int:
        length = self.stage.refreshed().length
        if length is None or self._may_be_dealt_again():
            raise TypeError("this dataset has no known length")
        return length

    def _may_be_dealt_again(self) -> bool:
        """Accelerate would divide one shard's length by the ranks, and end each pass early."""
        accelerate = sys.modules.get("accelerate")
        if accelerate is None or not accelerate.state.is_initialized():
            return False
        return accelerate.PartialState().num_processes in shard_counts(self.stage)

    def __bool__(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker cannot see the loader that started it.
        return {**vars(self), "stage": self._stage_to_read()}

    def _stage_to_read(self) -> Stage:
        """A loader that Accelerate has prepared deals the whole stream out among the ranks. Given
        one rank's shard it would lose the others', so it gets the recipe without its `shard`."""
        accelerate = sys.modules.get("accelerate")
        loader = accelerate and accelerate.state.GradientState().active_dataloader
        dataset = getattr(loader, "dataset", None)
        if accelerate is None or getattr(dataset, "dataset", dataset) is not self:
            return self.stage
        if self.stage.level == "batches" and (getattr(loader, "batch_size", None) or 1) > 1:
            raise ValueError(
                "this dataset is batched already. Give the DataLoader batch_size=None, or import"
                " Trainer from pipeline.training.huggingface"
            )
        return without_shards(self.stage, accelerate.PartialState().num_processes)


class TorchIterator:
    """`StatefulDataLoader` saves and restores one of these in each worker."""

    def __init__(self, stage: Stage, ahead: ReadAhead, epoch: int) -> None:
        self._stage, self._ahead = stage, ahead
        self._in_worker = get_worker_info() is not None
        self._open(epoch)

    def _open(self, epoch: int) -> None:
        self.epoch = epoch
        stage = Epoch(self._stage, epoch) if epoch else self._stage
        self._outputs = DatasetIterator(stage, self._ahead)

    def __iter__(self) -> TorchIterator:
        return self

    def __next__(self) -> Any:
        output = next(self._outputs)
        return _to_send(output) if self._in_worker else _converted(output, torch.from_numpy)

    def state_dict(self) -> dict[str, Any]:
        return {**self._outputs.state_dict(), "epoch": self.epoch}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._open(state.get("epoch", 0))
        self._outputs.load_state_dict(state)

    @property
    def stats(self) -> dict[str, Any]:
        return self._outputs.stats

    def close(self) -> None:
        self._outputs.close()


class _Sent(torch.Tensor):
    """A tensor that leaves a worker in our own way, and arrives as an ordinary one.

    PyTorch sets up shared memory for each tensor, which costs as much as piping 300 KB. So small
    outputs go through the pipe, and the tensors of a large one share one piece of memory.
    """

    __torch_function__ = torch.nn.Parameter.__torch_function__  # Results are plain tensors.
    parcel: torch.Tensor | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        if self.requires_grad:  # Only PyTorch's own way keeps that.
            return self.detach().requires_grad_().__reduce_ex__(protocol)
        array = self.numpy()
        if self.parcel is not None and array.flags.c_contiguous:
            start = self.data_ptr() - self.parcel.data_ptr()
            if 0 <= start < len(self.parcel):  # Unless a `collate_fn` has moved it.
                return _unwrapped, (self.parcel, start, array.dtype, array.shape)
        return torch.from_numpy, (array,)


def _unwrapped(parcel: torch.Tensor, start: int, dtype: np.dtype, shape: Any) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, dtype, parcel.numpy(), start))


def _to_send(output: Any) -> Any:
    sizes: list[int] = []
    _converted(output, lambda array: sizes.append(array.nbytes + -array.nbytes % _ALIGNMENT))
    if sum(sizes) <= _PIPED_BYTES:
        return _converted(output, lambda array: torch.from_numpy(array).as_subclass(_Sent))
    parcel = torch.empty(sum(sizes), dtype=torch.uint8).share_memory_()
    starts = accumulate(sizes, initial=0)

    def wrapped(array: np.ndarray) -> _Sent:
        tensor = _unwrapped(parcel, next(starts), array.dtype, array.shape).as_subclass(_Sent)
        tensor.numpy()[...], tensor.parcel = array, parcel
        return tensor

    return _converted(output, wrapped)


def _converted(output: Any, convert: Callable[[np.ndarray], Any]) -> Any:
    """The output with each numeric array converted, and arrays of text as lists."""
    if isinstance(output, np.ndarray):
        return output.tolist() if output.dtype.kind in "OSU" else convert(output)
    if isinstance(output, dict):
        return type(output)({name: _converted(value, convert) for name, value in output.items()})
    return output
