"""Trains a small causal language model on packed text, on any number of ranks, and resumes exactly.

    python examples/language_model_torch.py
    torchrun --nproc-per-node 2 examples/language_model_torch.py --checkpoint model.pt

Kill it and run it again, and it goes on from the checkpoint with the same losses. It may also go on
with other ranks, sources, weights, rows and batches, and then loses and repeats no token:

    python examples/language_model_torch.py --checkpoint model.pt --steps 200 --length 256 \\
        --source pairs testdata/sample.tsv 1 --source notes testdata/sample.md 3
"""

import argparse
import os
import time
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import pipeline

TESTDATA = Path(__file__).parents[1] / "testdata"
HEAD_SIZE = 32
LONGEST_ROW = 2048


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.combine = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, mask):
        heads = self.project(x).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, attn_mask=mask[:, None])
        x = x + self.combine(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self, vocab_size, width, layers):
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(LONGEST_ROW, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(layers))
        self.output = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))

    def forward(self, batch):
        """The sum of the losses, which is 0 for a batch of padding."""
        mask = pipeline.causal_mask(batch["text_segment_ids"], batch["text_segment_pos"])
        x = self.tokens(batch["decoder_inputs"]) + self.positions(batch["text_segment_pos"])
        for layer in self.layers:
            x = layer(x, mask)
        logits, labels = self.output(x).flatten(0, 1), batch["labels"].flatten().long()
        losses = functional.cross_entropy(logits, labels, reduction="none")
        return (losses * batch["loss_weights"].flatten()).sum()


def total(value):
    """The sum over all the ranks."""
    value = value.detach().clone()
    if dist.is_initialized():
        dist.all_reduce(value)
    return value


def recipe(tokenizer, sources, length, batch_size):
    """The global batches. Each source is a name, a file of one example a line, and a weight."""
    ids = {
        name: pipeline.read_text(path)
        .tokenize(tokenizer)
        .shuffle(seed=zlib.crc32(name.encode()))
        .repeat()
        for name, path, _ in sources
    }
    mixed = pipeline.mix(ids, {name: float(weight) for name, _, weight in sources}, by="tokens")
    return mixed.pack({"text": length}, overlong="split").batch(batch_size)


def main(args):
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device(args.device)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or int(os.environ.get("LOCAL_RANK", 0)))

    tokenizer = pipeline.SentencePieceTokenizer(args.spm_model)
    sources = args.source or [["pairs", str(TESTDATA / "sample.tsv"), "1"]]
    settings = {"sources": sources, "length": args.length, "batch_size": args.batch_size}

    def own_batches(settings):
        return recipe(tokenizer, **settings).shard(ranks, rank).map(pipeline.with_decoder_inputs)

    batches = iter(own_batches(settings).to_torch())

    torch.manual_seed(0)
    model = LanguageModel(tokenizer.vocab_size, args.width, args.layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate)
    parts, done = {"model": model, "optimizer": optimizer, "batches": batches}, 0
    if args.checkpoint and args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location="cpu")
        done = saved["step"]
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        old = None if saved["settings"] == settings else own_batches(saved["settings"])
        batches.load_state_dict(saved["batches"], saved_by=old)
    replica = model
    if ranks > 1:
        # After the optimizer, whose imports would hold on to the group and keep its threads alive.
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        replica = nn.parallel.DistributedDataParallel(model)

    waits, started = [], time.perf_counter()
    for step in range(done + 1, args.steps + 1):
        asked = time.perf_counter()
        batch = next(batches)
        waits.append(time.perf_counter() - asked)
        batch = {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            # Every token counts the same, whichever rank has it.
            loss = replica(batch) / total(batch["loss_tokens"].sum()).clamp(min=1)
        optimizer.zero_grad()
        (loss * ranks).backward()  # DistributedDataParallel takes the mean of the ranks' gradients.
        optimizer.step()
        mean = total(loss).item()
        if rank == 0:
            print(f"step {step} loss {mean:.6f}", flush=True)
        if rank == 0 and args.checkpoint and step % args.save_every == 0:
            # One rank's state of the batches serves them all.
            saved = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**saved, "step": step, "settings": settings}, f"{args.checkpoint}.new")
            os.replace(f"{args.checkpoint}.new", args.checkpoint)
    if rank == 0 and len(waits) > 1:
        print(f"tokens of rank 0: {batches.stats['delivered_tokens_by_source']}")
        share = sum(waits[1:]) / (time.perf_counter() - started - waits[0])
        print(
            f"waiting for data: {waits[0]:.2f} s for the first batch, then {share:.2%} of the time"
        )
    if ranks > 1:
        dist.barrier()
        del replica  # It holds the group too, and a thread of that may abort the exit.
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--source", nargs=3, action="append", metavar=("NAME", "FILE", "WEIGHT"), help="repeatable"
    )
    parser.add_argument("--spm-model", default=TESTDATA / "sample.spm.model")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--checkpoint", type=Path, help="a file to save to and resume from")
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=4, help="rows on each rank")
    parser.add_argument("--length", type=int, default=128, help=f"at most {LONGEST_ROW}")
    parser.add_argument("--width", type=int, default=64, help=f"a multiple of {HEAD_SIZE}")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    main(parser.parse_args())
