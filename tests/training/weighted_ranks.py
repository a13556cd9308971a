"""Run on each rank by test_trainer_loss.py: one step and one evaluation of data that needs padding.

It prints each result beside that of the same model on every example alone, with no padding.
"""

import json
import sys

import torch
import transformers

import pipeline
from pipeline.training.huggingface import Trainer

IDS = [[3 + n, *range(20, 20 + length)] for n, length in enumerate([1, 9, 2, 7, 3])]
CLASSES = [1, 2, 1, 2, 1]
SIZES = {"vocab_size": 40, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def model_for(task):
    transformers.set_seed(0)
    if task == "classes":
        dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        config = transformers.BertConfig(**SIZES, **dropout, intermediate_size=8, num_labels=3)
        return transformers.BertForSequenceClassification(config)
    if task == "packed":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=8))
    return transformers.MambaForCausalLM(
        transformers.MambaConfig(**SIZES)
    )  # It takes its own mean.


def batches_for(task):
    """Three batches, of which the last is short, so that a second rank gets a filler."""
    if task == "packed":
        rows = pipeline.from_arrays({"ids": IDS}).pack({"ids": 12}, strategy="ordered")
        return rows.batch(1).map(pipeline.huggingface_inputs)
    labels = CLASSES if task == "classes" else IDS
    return pipeline.from_arrays({"input_ids": IDS, "labels": labels}).batch(2, pad_remainder=True)


def expected(task):
    model, total, count = model_for(task), 0, 0
    for ids, label in zip(
        torch.nested.nested_tensor(IDS, layout=torch.jagged), CLASSES, strict=True
    ):
        weight, labels = (
            (1, torch.tensor([label])) if task == "classes" else (len(ids) - 1, ids[None])
        )
        total, count = total + weight * model(ids[None], labels=labels).loss, count + weight
    (total / count).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    return (total / count).item(), model


def compare(task, folder, kind=Trainer, **options):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=1,
        gradient_accumulation_steps=4,
        optim="sgd",
        learning_rate=1,
        max_grad_norm=0,
        save_strategy="no",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    data, (loss, stepped) = batches_for(task).to_torch(), expected(task)
    trainer = kind(model_for(task), arguments, train_dataset=data, **options)
    predicted = trainer.predict(data)
    trainer.train()
    pairs = zip(trainer.model.parameters(), stepped.parameters(), strict=True)
    return {
        "loss": [predicted.metrics["test_loss"], loss],
        "error": torch.stack([(one - other).abs().max() for one, other in pairs]).max().item(),
        "rows": len(predicted.label_ids),
        "labels": predicted.label_ids.tolist(),
    }


if __name__ == "__main__":
    print(json.dumps({task: compare(task, sys.argv[1]) for task in ("packed", "rows", "classes")}))
