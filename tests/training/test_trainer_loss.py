"""What the Trainer learns from: every token or example alike, no padding, and no other example."""

import json
import runpy
from functools import partial
from pathlib import Path

import pytest

import pipeline

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
SCRIPT = runpy.run_path(str(Path(__file__).with_name("weighted_ranks.py")))
Trainer, compare = SCRIPT["Trainer"], SCRIPT["compare"]


def assert_right(result):
    assert result["loss"][0] == pytest.approx(result["loss"][1], rel=1e-5)
    assert result["error"] < 1e-5, result


def test_two_ranks_learn_and_measure_what_the_examples_alone_give(launch, tmp_path):
    for process in launch("tests/training/weighted_ranks.py", tmp_path, ranks=2):
        results = json.loads(process.communicate(timeout=300)[0].splitlines()[-1])
        for result in results.values():
            assert_right(result)
        assert [result["rows"] for result in results.values()] == [3, 5, 5]
        assert results["classes"]["labels"] == SCRIPT["CLASSES"]


def test_a_loss_of_the_users_own_is_weighted_too(tmp_path):
    class Own(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels, outputs = inputs.pop("labels"), model(**inputs)
            loss = torch.nn.functional.cross_entropy(outputs.logits, labels)
            return (loss, outputs) if return_outputs else loss

    def summed(outputs, labels, num_items_in_batch):
        total = torch.nn.functional.cross_entropy(outputs.logits, labels, reduction="sum")
        return total / num_items_in_batch

    assert_right(compare("classes", tmp_path, Own))
    assert_right(compare("classes", tmp_path, compute_loss_func=summed))


def trainer_of(model_type, batches, folder):
    sizes = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    more = {
        "llama": {"intermediate_size": 16},
        "mixtral": {"intermediate_size": 16, "num_key_value_heads": 2},
        "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    }
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes, **more.get(model_type, {}))
    arguments = transformers.TrainingArguments(
        folder, max_steps=2, use_cpu=True, report_to=[], disable_tqdm=True, save_strategy="no"
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    return Trainer(model, arguments, train_dataset=batches.to_torch())


EXAMPLES = pipeline.from_arrays({"ids": [[4, 5, 6, 7, 8, 9], [5, 6, 7], [8, 9]]})
# The first row holds one example, and only the second holds two.
PACKED = EXAMPLES.pack({"ids": 6}, strategy="ordered").batch(1).map(pipeline.huggingface_inputs)


def sees_the_example_before(model):
    *_, batch = PACKED.to_torch()
    del batch["seq_idx"]  # It needs kernels for a GPU.
    with torch.no_grad():
        packed, alone = model.eval()(**batch).logits[:, 3:], model(batch["input_ids"][:, 3:]).logits
    return not torch.allclose(packed, alone, atol=1e-6)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "bloom", "mpt", "mamba", "lfm2"])
def test_packing_is_refused_for_just_the_models_that_leak(name, tmp_path):
    trainer = trainer_of(name, PACKED, tmp_path)
    leaks = sees_the_example_before(trainer.model)
    assert leaks == (name in ("bloom", "mpt", "mamba", "lfm2"))
    if leaks:
        for run in (trainer.train, partial(trainer.evaluate, PACKED.to_torch())):
            with pytest.raises(ValueError, match=r"see each other.*flatten=False"):
                run()
        rows = EXAMPLES.batch(4, pad_remainder=True).map(
            partial(pipeline.huggingface_inputs, flatten=False)
        )
        trainer = trainer_of(name, rows, tmp_path)
    assert 0 < trainer.train().training_loss < 20


def test_packed_rows_need_the_converters_fields_and_no_attention_mask(tmp_path):
    masked = PACKED.map(lambda batch: {**batch, "attention_mask": batch["input_ids"] >= 0})
    with pytest.raises(ValueError, match="no attention_mask"):
        trainer_of("llama", masked, tmp_path).train()
    raw = EXAMPLES.rename(ids="input_ids").pack({"input_ids": 16}).batch(1)
    with pytest.raises(ValueError, match="huggingface_inputs"):
        trainer_of("llama", raw, tmp_path).train()


def test_a_release_that_resumes_wrongly_is_refused(monkeypatch):
    monkeypatch.setattr("pipeline.training.huggingface.transformers.__version__", "5.24.1")
    with pytest.raises(ImportError, match=r"transformers 5\.25 or later"):
        Trainer()


def test_examples_without_labels_teach_nothing_and_are_still_predicted(tmp_path):
    unlabelled = pipeline.from_arrays({"input_ids": [[4, 5], [6]], "labels": [[-100] * 2, [-100]]})
    trainer = trainer_of("mamba", unlabelled.batch(3, pad_remainder=True), tmp_path)
    assert trainer.train().training_loss == 0
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())
    assert trainer.predict(trainer.train_dataset).label_ids.tolist() == [[-100, -100]] * 2
