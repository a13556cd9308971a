import json
import runpy
from functools import partial
from itertools import chain
from pathlib import Path

import pytest

import pipeline

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
SCRIPT = runpy.run_path(str(Path(__file__).with_name("trainer_ranks.py")))
Trainer, trained_on = SCRIPT["Trainer"], SCRIPT["trained_on"]


@pytest.fixture(scope="module")
def gpt2():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return model, transformers.AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize("flatten", [True, False])
def test_the_packed_loss_equals_the_unpacked(gpt2, testdata, flatten):
    model, tokenizer = gpt2
    pairs = pipeline.read_tsv(testdata / "sample.tsv", ["prompt", "completion"]).take(6)
    examples = pairs.tokenize_completion(tokenizer)
    rows = examples.pack({"ids": 96}, aligned={"loss_weights": "ids"}).batch(6)
    (batch,) = rows.map(partial(pipeline.huggingface_inputs, flatten=flatten)).to_torch()
    assert next(iter(rows))["ids_segment_ids"].max() > 1
    total = count = 0
    with torch.no_grad():
        for example in examples.to_torch():
            ids, learned = example["ids"].long()[None], example["loss_weights"][None] > 0
            total += model(ids, labels=ids.where(learned, -100)).loss * learned.sum()
            count += learned.sum()
        assert batch["loss_tokens"] == count
        torch.testing.assert_close(model(**batch).loss, total / count, rtol=1e-5, atol=0)


@pytest.mark.parametrize("flatten", [True, False])
def test_a_filler_gives_no_loss_and_no_gradient(gpt2, flatten):
    model, _ = gpt2
    batches = pipeline.from_arrays({"ids": [[5, 6, 7]]}).pack({"ids": 8}).batch(1).shard(2, 1)
    (filler,) = batches.map(partial(pipeline.huggingface_inputs, flatten=flatten)).to_torch()
    loss = model(**filler).loss
    assert loss == 0
    assert not any(each.any() for each in torch.autograd.grad(loss, list(model.parameters())))


def test_the_fields_are_those_of_the_flattening_collator():
    examples = [[5, 6, 7], [8, 9], [1, 2, 3, 4]]
    collator = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    expected = collator([{"input_ids": example} for example in examples])
    (batch,) = (
        pipeline.from_arrays({"ids": examples}).batch(3).map(pipeline.huggingface_inputs).to_torch()
    )
    torch.testing.assert_close({name: batch[name] for name in expected}, expected)


def test_two_ranks_train_on_every_example_once(launch, tmp_path):
    processes = launch("tests/training/trainer_ranks.py", tmp_path, ranks=2)
    outputs = [process.communicate(timeout=300)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    for run, count in {
        "sharded": 18,
        "unsharded": 18,
        "dispatched": 24,
        "not dispatched": 24,
    }.items():
        assert sorted(chain(*first[run], *second[run])) == list(range(1, count + 1)), run
    assert second["sharded"][-1] == []  # A filler.
    assert [first["resumed"], second["resumed"]] == [first["sharded"][1:], second["sharded"][1:]]


@pytest.mark.parametrize("has_length", [False, True])
def test_each_pass_has_a_new_order_and_any_checkpoint_resumes(tmp_path, has_length):
    dataset = SCRIPT["examples"](12).shuffle(seed=0).batch(3).map(pipeline.huggingface_inputs)
    dataset = dataset if has_length else dataset.filter(bool)
    train = partial(trained_on, Trainer, dataset, steps=6, gradient_accumulation_steps=2)
    seen, unbroken = train(folder=tmp_path, save_steps=1)
    assert seen == [batch["input_ids"][0, ::4].tolist() for batch in dataset.repeat(3)]
    for step in range(1, 6):
        rest, resumed = train(folder=tmp_path / "more", resume=str(tmp_path / f"checkpoint-{step}"))
        assert rest == seen[2 * step :], f"after step {step}"
        torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict())


def test_evaluation_takes_the_adapter_too(tmp_path):
    _, trainer = trained_on(Trainer, SCRIPT["batches"](8), tmp_path, 1)
    adapter = SCRIPT["batches"](8).to_torch()
    loss = trainer.evaluate(adapter)["eval_loss"]
    assert loss == pytest.approx(sum(trainer.model(**batch).loss.item() for batch in adapter) / 2)


def test_settings_that_would_lose_data_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"shard\(num_shards=1"):
        trained_on(Trainer, SCRIPT["batches"](8).shard(2, 0), tmp_path, 1)
    with pytest.raises(ValueError, match="batched already"):
        trained_on(transformers.Trainer, SCRIPT["batches"](8), tmp_path, 1)


def test_epochs_of_unequal_length_lose_nothing_and_resume(tmp_path):
    lengths = [2 + n % 5 for n in range(1, 16)]
    examples = pipeline.from_arrays({"input_ids": [[n] * k for n, k in enumerate(lengths, 1)]})
    rows = examples.shuffle(seed=1).pack({"input_ids": 8}, strategy="ordered")
    dataset = rows.batch(1).map(pipeline.huggingface_inputs)
    sizes = [dataset.to_torch().length_in(epoch) for epoch in range(4)]
    assert sizes[0] < max(sizes)
    run = partial(trained_on, Trainer, dataset, steps=-1, num_train_epochs=4)
    seen, _ = run(tmp_path / "a", save_steps=sizes[0] + 1)
    assert sorted(chain(*seen)) == sorted([*range(1, 16)] * 4)
    rest, _ = run(tmp_path / "b", resume=str(tmp_path / f"a/checkpoint-{sizes[0] + 1}"))
    assert rest == seen[sizes[0] + 1 :]
