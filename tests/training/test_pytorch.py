import copy
import io
from itertools import islice

import numpy as np
import pytest
from helpers import everything, plain

import pipeline

torch = pytest.importorskip("torch")
stateful = pytest.importorskip("torchdata.stateful_dataloader")
DataLoader = torch.utils.data.DataLoader

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:.*set_vital"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


def as_arrays(output):
    if isinstance(output, dict):
        return {name: as_arrays(value) for name, value in output.items()}
    assert not isinstance(output, np.ndarray)
    return output.numpy() if isinstance(output, torch.Tensor) else output


def loaded(loader, limit=None):
    return everything(map(as_arrays, loader), limit)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.fixture
def batches(pairs):
    rows = pairs.shuffle(seed=0).pack({"src": 64, "tgt": 64}, overlong="drop")
    return rows.batch(4)


@pytest.mark.parametrize(("workers", "start"), [(0, None), (1, None), (3, None), (2, "spawn")])
def test_workers_keep_the_order(batches, workers, start):
    dataset = batches.map(pipeline.t5x_inputs)
    loader = DataLoader(
        dataset.to_torch(), None, num_workers=workers, multiprocessing_context=start
    )
    assert loaded(loader) == everything(dataset)


def test_two_ranks_of_three_workers_read_six_disjoint_parts():
    def signed(example):
        return {**example, "worker": torch.utils.data.get_worker_info().id}

    parts = {}
    for rank in range(2):
        dataset = pipeline.from_arrays({"n": np.arange(23)}).shard(2, rank).map(signed)
        for example in DataLoader(dataset.to_torch(), batch_size=None, num_workers=3):
            parts.setdefault((rank, int(example["worker"])), []).append(int(example["n"]))
    assert len(parts) == 6
    assert sorted(n for part in parts.values() for n in part) == list(range(23))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_resumes_at_every_step(batches, workers):
    def new_loader():
        adapter = batches.shard(2, 1).to_torch()
        return stateful.StatefulDataLoader(adapter, batch_size=None, num_workers=workers)

    loader, outputs, states = new_loader(), [], []
    loader.dataset.set_epoch(2)
    for batch in loader:
        outputs.append(plain(as_arrays(batch)))
        states.append(through_a_file(loader.state_dict()))
    assert len(outputs) > 5
    for step, state in enumerate(states, 1):
        restored = new_loader()
        restored.load_state_dict(state)
        assert loaded(restored) == outputs[step:], f"after step {step}"


def test_state_moves_to_other_ranks_unless_workers_saved_it(batches):
    def loader(ranks, rank, workers):
        adapter = batches.shard(ranks, rank).to_torch()
        return stateful.StatefulDataLoader(adapter, batch_size=None, num_workers=workers)

    saving = loader(2, 0, 0)
    list(islice(saving, 2))
    restored = loader(3, 1, 0)
    restored.load_state_dict(saving.state_dict())
    assert loaded(restored, 2) == everything(batches)[5:9:3]

    saving = loader(2, 0, 2)
    list(islice(saving, 3))
    restored = loader(3, 0, 2)
    restored.load_state_dict(saving.state_dict())
    with pytest.raises(ValueError, match="does not fit"):
        next(iter(restored))


def test_set_epoch_reaches_workers_that_persist(batches):
    adapter, outputs = batches.to_torch(), []
    loader = DataLoader(adapter, batch_size=None, num_workers=2, persistent_workers=True)
    for epoch in range(3):
        adapter.set_epoch(epoch)
        outputs += loaded(loader)
    assert outputs == everything(batches.repeat(3))


def test_text_becomes_lists_and_a_length_is_kept(batches):
    dataset = pipeline.from_arrays({"text": ["a", "b", "c"], "n": [1, 2, 3]}).batch(2)
    loader = DataLoader(dataset.to_torch(), batch_size=None)
    assert len(loader) == 2
    assert [batch["text"] for batch in loader] == [["a", "b"], ["c"]]
    with pytest.raises(TypeError, match="no known length"):
        len(batches.to_torch())


@pytest.mark.parametrize("workers", [0, 2])
def test_text_packed_input(text_packed_input, workers):
    loader = DataLoader(text_packed_input.to_torch(), batch_size=None, num_workers=workers)
    assert loaded(loader, 5) == everything(text_packed_input, 5)
    assert next(iter(loader)).src.ids.shape == (4, 48)


def test_an_error_in_a_worker_names_the_line(tmp_path):
    (tmp_path / "bad.tsv").write_text("a\tb\nc\n")
    dataset = pipeline.read_tsv(tmp_path / "bad.tsv", ["x", "y"]).batch(1)
    with pytest.raises(pipeline.DataError, match="line 2"):
        list(DataLoader(dataset.to_torch(), batch_size=None, num_workers=2))


@pytest.fixture(params=["piped", "shared"])
def either_way(request, monkeypatch):
    if request.param == "shared":
        monkeypatch.setattr("pipeline.training.pytorch._PIPED_BYTES", 0)


def reshaped_in_place(batch):
    batch["x"].t_()
    batch["n"].add_(1).unsqueeze_(0)
    return batch


def test_workers_send_any_arrays_as_a_collate_function_leaves_them(either_way):
    columns = {"on": np.ones(4, bool), "x": np.ones((4, 3)).cumsum(1), "n": np.arange(4)}
    adapter = pipeline.from_arrays({**columns, "none": np.zeros((4, 0))}).batch(3).to_torch()
    sent, direct = (
        list(DataLoader(adapter, None, num_workers=workers, collate_fn=reshaped_in_place))
        for workers in (2, 0)
    )
    assert loaded(through_a_file(sent)) == loaded(direct)


@pytest.mark.parametrize("size", [None, 2])
def test_workers_send_ordinary_tensors_whoever_makes_the_batch(either_way, size):
    dataset = pipeline.from_arrays({"x": np.arange(12.0).reshape(4, 3)})
    outputs = [output["x"] for output in DataLoader(dataset.to_torch(), size, num_workers=2)]
    assert {type(tensor) for tensor in outputs} == {torch.Tensor}
    assert sorted(torch.stack(outputs).flatten().tolist()) == list(range(12))


def copied_and_tracked(batch):
    return {"x": batch["x"].requires_grad_(), "copy": copy.deepcopy(batch)["x"]}


def test_a_collate_function_may_copy_tensors_and_ask_for_gradients():
    adapter = pipeline.from_arrays({"x": np.ones((2, 3))}).batch(2).to_torch()
    (batch,) = DataLoader(adapter, None, num_workers=1, collate_fn=copied_and_tracked, timeout=30)
    assert [(each.requires_grad, each.tolist()) for each in batch.values()] == [
        (True, [[1] * 3] * 2)
    ] * 2


def test_big_endian_numbers_become_tensors():
    (example,) = pipeline.from_arrays({"x": np.array([[1, 2]], ">i4")}).to_torch()
    assert example["x"].tolist() == [1, 2]


@pytest.mark.parametrize("is_packed", [False, True])
def test_unpack_takes_tensors_and_leaves_other_values_as_they_are(is_packed):
    columns = {"refs": [["x", "y"], ["z"]], "answer": [{"a": 1}, "four"]}
    examples = pipeline.from_arrays({"ids": [[5, 6], [7]], **columns})
    rows = examples.pack({"ids": 4}, strategy="ordered") if is_packed else examples
    (batch,) = rows.batch(2).to_torch()
    scores = torch.tensor([0.5, 2], dtype=torch.bfloat16)
    results = pipeline.unpack(batch, per_example={"score": scores})
    assert {name: [each[name] for each in results] for name in columns} == columns
    assert [each["score"] for each in results] == [0.5, 2]


def test_ctrl_c_during_the_conversion_loses_no_batch(monkeypatch):
    from_numpy, faults = torch.from_numpy, [False, True, False, False]

    def convert(array):
        if faults.pop(0):
            raise KeyboardInterrupt
        return from_numpy(array)

    monkeypatch.setattr(torch, "from_numpy", convert)
    batches = iter(pipeline.from_arrays({"x": range(6)}).batch(2).to_torch())
    first = next(batches)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert [batch["x"].tolist() for batch in (first, *batches)] == [[0, 1], [2, 3], [4, 5]]
