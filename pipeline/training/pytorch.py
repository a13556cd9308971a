"""The adapter for PyTorch's `DataLoader` and torchdata's `StatefulDataLoader`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from pipeline.engine.checks import whole
from pipeline.engine.pool import default_threads
from pipeline.engine.stage import Stage
from pipeline.engine.threads import Workers
from pipeline.iteration.iterator import DatasetIterator
from pipeline.iteration.outputs import ReadAhead
from pipeline.iteration.run import Run
from pipeline.iteration.skipping import length_of
from pipeline.planner.sharding import shard_counts, without_shards

_PIPED_BYTES = 512 << 10


class TorchDataset(IterableDataset):
    """A recipe's outputs with tensors for arrays, in the same order for any number of workers."""

    def __init__(self, stage: Stage, ahead: ReadAhead) -> None:
        self.stage, self.ahead = stage, ahead
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # Workers may persist.
        self._lengths: dict[int, int] = {}

    def set_epoch(self, epoch: int) -> None:
        """Gives later iterations the order and the random draws of this pass of `repeat`."""
        self._epoch.fill_(whole("epoch", epoch, 0))

    def __iter__(self) -> TorchIterator:
        stage, ahead, worker = self._stage_to_read(), self.ahead, get_worker_info()
        if worker is not None and ahead.threads is None:
            threads = default_threads() // worker.num_workers
            ahead = ahead._replace(threads=threads if threads > 1 else 0)
        return TorchIterator(stage, ahead, int(self._epoch))

    def __len__(self) -> int:
        if self._may_be_dealt_again():
            raise TypeError("this dataset has no known length")
        return self.length_in(int(self._epoch))

    def length_in(self, epoch: int) -> int:
        """Packing another order of the examples may give a batch more or less."""
        if epoch not in self._lengths:
            run = Run(self.stage.refreshed(), self.ahead.threads, epoch)
            with Workers(run.threads) as workers:
                self._lengths[epoch] = length_of(run.planned, run.request(workers))
        return self._lengths[epoch]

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
        if self.stage.facts.level == "batches" and (getattr(loader, "batch_size", None) or 1) > 1:
            raise ValueError(
                "this dataset is batched already. Give the DataLoader batch_size=None, or import"
                " Trainer from pipeline.training.huggingface"
            )
        return without_shards(self.stage, accelerate.PartialState().num_processes)


class TorchIterator:
    """`StatefulDataLoader` saves and restores one of these in each worker."""

    def __init__(self, stage: Stage, ahead: ReadAhead, epoch: int) -> None:
        self._stage, self._ahead = stage, ahead
        self._convert = torch.from_numpy if get_worker_info() is None else _to_send
        self._open(epoch)

    def _open(self, epoch: int) -> None:
        self.epoch = epoch
        worker = get_worker_info()
        turn = (worker.num_workers, worker.id) if worker and worker.num_workers > 1 else None
        self._outputs = DatasetIterator(self._stage, self._ahead, epoch, turn)

    def __iter__(self) -> TorchIterator:
        return self

    def __next__(self) -> Any:
        # The iterator moves last, so that Ctrl-C during the conversion loses nothing.
        tensors = _as_tensors(self._outputs.peek(), self._convert)
        self._outputs.__next__()
        return tensors

    def state_dict(self) -> dict[str, Any]:
        return {**self._outputs.state_dict(), "epoch": self.epoch}

    def load_state_dict(self, state: Mapping[str, Any], *, saved_by: Any = None) -> None:
        self._open(state.get("epoch", 0))
        self._outputs.load_state_dict(state, saved_by=saved_by)

    def seek(self, step: int) -> None:
        self._outputs.seek(step)

    def origins(self) -> list[dict[str, Any]]:
        return self._outputs.origins()

    @property
    def step(self) -> int | None:
        return self._outputs.step

    @property
    def stats(self) -> dict[str, Any]:
        return self._outputs.stats

    def close(self) -> None:
        self._outputs.close()


class _Piped(torch.Tensor):
    """A tensor that leaves a worker through the pipe, and arrives as an ordinary one. Setting up
    shared memory for each costs more than copying a small one."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # Results are plain tensors.

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: object) -> Any:
        if self.requires_grad:  # Only PyTorch's own way keeps that.
            return self.detach().requires_grad_().__reduce_ex__(protocol)
        return torch.from_numpy, (self.numpy(),)


def _to_send(array: np.ndarray) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.as_subclass(_Piped) if array.nbytes <= _PIPED_BYTES else tensor


def _as_tensors(output: Any, convert: Callable[[np.ndarray], torch.Tensor]) -> Any:
    """Numeric arrays become tensors on the same memory, and arrays of text become lists."""
    if isinstance(output, np.ndarray):
        if output.dtype.kind in "OSU":
            return output.tolist()
        return convert(output if output.dtype.isnative else output.astype(output.dtype.name))
    if isinstance(output, dict):
        return type(output)({name: _as_tensors(value, convert) for name, value in output.items()})
    return output
