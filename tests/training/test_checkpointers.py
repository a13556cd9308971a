"""The iterator beside a model, in the checkpoints of Orbax and of torch.distributed."""

import io
import json
import os
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
from helpers import column

import pipeline


def batches(ranks=1, rank=0):
    return (
        pipeline.from_arrays({"n": np.arange(100)}).shuffle().repeat().batch(2).shard(ranks, rank)
    )


def after(steps, dataset):
    iterator = iter(dataset)
    list(islice(iterator, steps))
    return iterator


def following(iterator, steps=5):
    return column(islice(iterator, steps), "n")


def test_orbax_with_grains_handler_and_on_other_ranks(tmp_path):
    orbax, grain = pytest.importorskip("orbax.checkpoint"), pytest.importorskip("grain")
    jax, args, model = pytest.importorskip("jax"), orbax.args, {"weights": np.arange(3.0)}
    iterator, same, alone = after(7, batches(2, 1)), iter(batches(2, 1)), iter(batches())
    with orbax.CheckpointManager(tmp_path) as manager:
        saved = args.Composite(
            model=args.StandardSave(model),
            data=grain.checkpoint.CheckpointSave(iterator),
            state=args.JsonSave(iterator.state_dict()),
        )
        manager.save(7, args=saved)
    with orbax.CheckpointManager(tmp_path) as manager:
        wanted = args.Composite(
            model=args.StandardRestore(model),
            data=grain.checkpoint.CheckpointRestore(same),
            state=args.JsonRestore(),
        )
        restored = manager.restore(7, args=wanted)
    alone.load_state_dict(restored["state"])
    assert restored["model"]["weights"].tolist() == [0, 1, 2]
    assert jax.tree.leaves(same.get_state()) == jax.tree.leaves(same.state_dict())
    assert following(same) == following(iterator)
    assert following(alone) == following(after(14, batches()))


def test_get_state_is_still_a_dict():
    torch, iterator, file = pytest.importorskip("torch"), after(3, batches()), io.BytesIO()
    torch.save(state := iterator.get_state(), file)
    file.seek(0)
    assert torch.load(file) == json.loads(json.dumps(state)) == iterator.state_dict()


def save_as_rank(rank, folder):
    import torch
    from torch.distributed import checkpoint

    rank = int(rank)
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    state = {"model": torch.nn.Linear(2, 2).state_dict(), "data": after(7, batches(2, rank))}
    checkpoint.save(state, checkpoint_id=f"{folder}/step")
    torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_distributed_checkpoint_from_two_ranks_to_three(tmp_path):
    torch = pytest.importorskip("torch")
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": os.pathsep.join(sys.path)}
    code = f"import sys, runpy; runpy.run_path({__file__!r})['save_as_rank'](*sys.argv[1:])"
    ranks = [
        subprocess.Popen([sys.executable, "-c", code, rank, tmp_path], env=env) for rank in "01"
    ]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    expected = following(after(14, batches()), 15)
    for rank in range(3):
        state = {"model": torch.nn.Linear(2, 2).state_dict(), "data": iter(batches(3, rank))}
        checkpoint.load(state, checkpoint_id=tmp_path / "step")
        assert following(state["data"]) == expected[rank::3]
