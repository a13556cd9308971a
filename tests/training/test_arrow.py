import numpy as np
import pytest

import pipeline

datasets = pytest.importorskip("datasets")


def test_ids_and_weights_become_input_ids_and_labels():
    columns = {"name": ["é", ""], "score": [0.5, 2.0], "chat": [[{"a": 1}], []]}
    source = pipeline.from_arrays(
        {"ids": [[5, 6, 7], [8]], "loss_weights": [[0, 1, 1], [1]], "grid": np.eye(2), **columns}
    )
    table = source.to_huggingface()
    assert isinstance(table, datasets.Dataset)
    assert table.to_dict() == {
        "input_ids": [[5, 6, 7], [8]],
        "labels": [[-100, 6, 7], [8]],
        "grid": [[1, 0], [0, 1]],
        **columns,
    }
    assert len(source.take(0).to_huggingface()) == 0


@pytest.mark.parametrize(
    "mask", ["loss_mask", "completion_mask", "assistant_masks", "attention_mask"]
)
def test_the_datas_own_masks_become_labels(mask):
    source = pipeline.from_arrays({"input_ids": [[5, 6, 7], [8]], mask: [[0, 1, 1], [1]]})
    assert source.to_huggingface().to_dict()["labels"] == [[-100, 6, 7], [8]]


def test_labels_that_are_not_those_of_the_tokens():
    padded = {"input_ids": [[5, 0]], "attention_mask": [[1, 0]], "labels": [[8, 9]]}
    assert pipeline.from_arrays(padded).to_huggingface().to_dict() == padded
    for labels in (1, "maths", ["maths"], [3, 4, 5]):
        source = {"ids": [[5, 6]], "loss_weights": [[0, 1]], "labels": [labels]}
        with pytest.raises(pipeline.DataError, match="'labels' must have one number for each"):
            pipeline.from_arrays(source).to_huggingface()


def test_what_no_table_can_hold_is_refused():
    source = pipeline.from_arrays({"ids": [[5, 6]], "loss_weights": [[0.5, 1]]})
    with pytest.raises(ValueError, match="0 and 1 only"):
        source.to_huggingface()
    for dataset in (source.repeat(), source.batch(1)):
        with pytest.raises(ValueError, match="finite dataset of examples"):
            dataset.to_huggingface()
    with pytest.raises(pipeline.DataError, match="column 'mixed'"):
        pipeline.from_arrays({"mixed": [{"a": 1}, {"a": "b"}]}).to_huggingface()


def test_trl_trains_lora_on_the_answers_alone(tmp_path):
    trl, peft, transformers = map(pytest.importorskip, ("trl", "peft", "transformers"))
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
    pairs = pipeline.from_arrays({"prompt": ["2 + 2?", "Hi"], "completion": ["Four.", "Hello"]})
    trainer = trl.SFTTrainer(
        transformers.LlamaForCausalLM(config),
        trl.SFTConfig(tmp_path, max_steps=2, use_cpu=True, bf16=False, report_to=[]),
        train_dataset=pairs.tokenize_chat(tokenizer).to_huggingface(),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM"),
    )
    (batch,) = trainer.get_train_dataloader()
    learned = {tokenizer.decode(row[row != -100]) for row in batch["labels"]}
    assert learned == {"Four.<|im_end|>", "Hello<|im_end|>"}
    trainer.train()
    assert all(value.any() for name, value in trainer.model.named_parameters() if "lora_B" in name)
