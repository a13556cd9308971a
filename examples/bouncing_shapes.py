"""Draws videos of bouncing shapes, writes them as three splits, and reads batches of clips.

Needs the `video` extra:  python examples/bouncing_shapes.py FOLDER
"""

import argparse

import numpy as np

import pipeline

SIZE, FRAMES, RADIUS = 64, 20, 6


def draw_video(rng: np.random.Generator) -> dict[str, np.ndarray]:
    """A disc and a square. The action is how far each moves after the frame."""
    room = SIZE - 2 * RADIUS
    time = np.arange(FRAMES + 1)[:, None, None]
    flight = rng.uniform(0, room, (2, 2)) + time * rng.uniform(-4, 4, (2, 2))
    centres = RADIUS + np.abs((flight + room) % (2 * room) - room)  # Folded back at the walls.
    frames = np.zeros((FRAMES, SIZE, SIZE, 3), np.uint8)
    pixels = np.moveaxis(np.indices((SIZE, SIZE)), 0, -1)
    for shape, norm in enumerate([2, np.inf]):
        distance = np.linalg.norm(pixels - centres[:-1, shape, None, None], norm, axis=-1)
        frames[distance <= RADIUS] = rng.integers(64, 256, 3)
    return {"frames": frames, "action": np.diff(centres, axis=0).reshape(FRAMES, 4)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--videos", type=int, default=120)
    arguments = parser.parse_args()

    rng = np.random.default_rng(0)
    description = pipeline.write_video_splits(
        (draw_video(rng) for _ in range(arguments.videos)),
        arguments.folder,
        "bouncing_shapes",
        {"train": 10, "eval": 1, "test": 1},
        overwrite=True,
    )
    print("frames written:", description.counts)

    clips = pipeline.read_clips(
        arguments.folder, "train", "bouncing_shapes", input_frames=4, target_frames=2
    )
    batches = clips.shuffle(seed=0).batch(8, drop_remainder=True)
    for name, (dtype, shape) in batches.spec.items():
        print(f"{name}: {dtype} {shape}")
    errors = [np.mean(batch["targets"] != batch["inputs"][:, -1:]) for batch in batches]
    print(f"{len(errors)} batches; repeating the last input gets {np.mean(errors):.1%} wrong")


if __name__ == "__main__":
    main()
