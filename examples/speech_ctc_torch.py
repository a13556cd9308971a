"""Trains a small CTC model from a manifest of recordings, which it first synthesises.

    python examples/speech_ctc_torch.py

Each letter is a vowel: the harmonics of a voice of some pitch, shaped by that letter's formants.
"""

import argparse
import json
import tempfile
import wave
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import pipeline

RATE, FRAME = 8000, 160  # Samples in a second, and in one frame of the features.
FORMANTS = {"a": (730, 1090), "e": (530, 1840), "i": (270, 2290), "o": (570, 840), "u": (300, 870)}
LETTERS = "_" + "".join(FORMANTS)  # Id 0 is CTC's blank.


def spoken(text, rng):
    harmonics = rng.uniform(100, 160) * np.arange(1, 24)[:, None]
    sounds = []
    for letter in text:
        time = np.arange(rng.integers(600, 1200)) / RATE
        gains = np.exp(-(((harmonics - FORMANTS[letter]) / 90) ** 2)).sum(axis=1)
        vowel = gains @ np.sin(2 * np.pi * harmonics * time) * np.hanning(len(time))
        sounds += [0.2 * vowel, np.zeros(rng.integers(200, 400))]
    samples = np.concatenate(sounds)
    return samples + rng.normal(0, 0.005, len(samples))


def write_corpus(folder, count):
    rng, lines = np.random.default_rng(0), []
    for number in range(count):
        text = "".join(rng.choice(list(FORMANTS), rng.integers(2, 11)))
        samples, path = spoken(text, rng), str(folder / f"{number}.wav")
        with wave.open(path, "wb") as audio:
            audio.setparams((1, 2, RATE, 0, "NONE", ""))
            audio.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
        lines.append(json.dumps({"path": path, "duration": len(samples) / RATE, "text": text}))
    (folder / "manifest.jsonl").write_text("\n".join(lines))
    return folder / "manifest.jsonl"


def spectrogram(path):
    with wave.open(path) as audio:
        samples = np.frombuffer(audio.readframes(audio.getnframes()), "<i2") / 32768
    frames = samples[: len(samples) // FRAME * FRAME].reshape(-1, FRAME)
    return np.log1p(np.abs(np.fft.rfft(frames * np.hanning(FRAME)))).astype(np.float32)


def with_features(batch):
    """Decodes one batch of the manifest. It runs after `shard`, so only for this rank."""
    clips = [spectrogram(path) for path in batch["path"]]
    frames = np.array([len(clip) for clip in clips])
    padded = [np.pad(clip, ((0, frames.max() - len(clip)), (0, 0))) for clip in clips]
    return {**batch, "features": np.stack(padded), "frames": frames}


def letter_ids(text):
    return [LETTERS.index(letter) for letter in text]


def log_probabilities(model, batch):
    """Of each letter in each frame, as [rows, frames, letters]."""
    return model(torch.as_tensor(batch["features"]).transpose(1, 2)).transpose(1, 2).log_softmax(-1)


def main(args, folder):
    manifest = pipeline.read_jsonl(write_corpus(folder, args.recordings))
    parts = manifest.split({"train": 0.9, "dev": 0.1}, by="text")
    batches = (
        parts["train"]
        .tokenize({"text": letter_ids}, eos=False)
        .shuffle(seed=0)
        .repeat()
        .bucket([0.5, 1.0, 2.0], max_tokens=args.batch_seconds, by="duration")
        .shard(num_shards=1, index=0)  # Give the number of ranks, and this one's index.
        .map(with_features)
    )

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv1d(FRAME // 2 + 1, 64, 5, padding=2),
        nn.ReLU(),
        nn.Conv1d(64, len(LETTERS), 3, padding=1),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for step, batch in enumerate(batches.take(args.steps), 1):
        losses = functional.ctc_loss(
            log_probabilities(model, batch).transpose(0, 1),
            torch.as_tensor(batch["text"]).long(),
            torch.as_tensor(batch["frames"]),
            torch.as_tensor((batch["text_segment_ids"] > 0).sum(axis=1)),
            reduction="none",
        )
        real = torch.as_tensor(batch["example_mask"])  # False for the rows that `shard` adds.
        loss = losses[real].sum() / real.sum().clamp(min=1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 25 == 0:
            print(f"step {step} loss {loss.item():.4f}", flush=True)

    exact = []
    for batch in parts["dev"].bucket(max_tokens=args.batch_seconds, by="duration"):
        decoded = with_features(batch)
        best = log_probabilities(model, decoded).argmax(-1)
        for each in pipeline.unpack(batch, per_example={"best": best, "frames": decoded["frames"]}):
            heard = "".join(LETTERS[i] for i, _ in groupby(each["best"][: each["frames"]]) if i)
            exact.append(heard == each["text"])
    print(f"transcribed exactly: {np.mean(exact):.0%} of {len(exact)} held-out recordings")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recordings", type=int, default=400)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--batch-seconds", type=float, default=16, help="of padded audio")
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args(), Path(temporary))
