"""Run on each rank by test_huggingface.py: prints the examples that each `Trainer` trains on."""

import json
import os
import sys

import transformers

import pipeline
from pipeline.training.huggingface import Trainer


def trained_on(kind, dataset, folder, steps, resume=None, collator=None, **settings):
    """The first token of each example that the model sees. Example n is all n."""
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=64, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    model, seen = transformers.GPT2LMHeadModel(config), []

    def note(_, __, inputs):
        ids = inputs["input_ids"]
        firsts = ids[inputs["position_ids"] == 0] if "position_ids" in inputs else ids[:, 0]
        seen.append([n for n in firsts.tolist() if n])

    model.register_forward_pre_hook(note, with_kwargs=True)
    arguments = transformers.TrainingArguments(
        folder, max_steps=steps, use_cpu=True, report_to=[], disable_tqdm=True, **settings
    )
    trainer = kind(model, arguments, collator, train_dataset=dataset.to_torch())
    trainer.train(resume)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    return seen, trainer


def examples(count):
    return pipeline.from_arrays({"input_ids": [[n] * 4 for n in range(1, count + 1)]})


def batches(count):
    rows = examples(count).shuffle(seed=0).pack({"input_ids": 8})
    return rows.batch(2).map(pipeline.huggingface_inputs)


if __name__ == "__main__":
    rank, folder = int(os.environ["RANK"]), sys.argv[1]
    labelled = examples(24).map(lambda e: {**e, "labels": e["input_ids"]})
    plain = {"per_device_train_batch_size": 4}
    runs = {
        "sharded": trained_on(Trainer, batches(18).shard(2, rank), f"{folder}/a", 3, save_steps=1),
        "resumed": trained_on(
            Trainer, batches(18).shard(2, rank), f"{folder}/b", 3, f"{folder}/a/checkpoint-1"
        ),
        "unsharded": trained_on(Trainer, batches(18), folder, 3),
        "dispatched": trained_on(transformers.Trainer, labelled.shard(2, rank), folder, 3, **plain),
        "not dispatched": trained_on(
            transformers.Trainer,
            labelled.shard(2, rank),
            folder,
            3,
            accelerator_config={"dispatch_batches": False},
            dataloader_num_workers=1,
            **plain,
        ),
    }
    print(json.dumps({name: seen for name, (seen, _) in runs.items()}))
