import io
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, column
from hypothesis import given, settings
from hypothesis import strategies as st
from records.reference import example, frame

from pipeline import DataError, FixedLenFeature, read_clips, read_tfrecord, write_video_splits

Image = pytest.importorskip("PIL.Image")


def videos_of(lengths, channels=3):
    """Noise, with an action that names each frame's video and number."""
    rng = np.random.default_rng(0)
    return [
        {
            "frames": rng.integers(0, 256, (length, 3, 5, channels), np.uint8),
            "action": np.float32([[video, number] for number in range(length)]),
        }
        for video, length in enumerate(lengths)
    ]


def png(size=(4, 4), mode="RGB"):
    Image.new(mode, size).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def write_frames(folder, shards):
    """As tensor2tensor does. A frame is `(number, image)`."""
    for shard, frames in enumerate(shards):
        records = [
            example(
                {
                    "image/encoded": ("bytes", [image]),
                    "image/format": ("bytes", [b"png"]),
                    "frame_number": ("int64", [number]),
                    "action": ("float32", [number] * 4),
                }
            )
            for number, image in frames
        ]
        (folder / f"bair-train-{shard:05}-of-{len(shards):05}").write_bytes(frame(records))


@settings(max_examples=25)
@given(
    st.lists(st.integers(1, 25), max_size=6),
    st.integers(1, 9),
    st.integers(0, 3),
    st.integers(1, 4),
    st.integers(1, 4),
)
def test_clips_agree_with_slicing_each_video(tmp_path, lengths, inputs, targets, stride, channels):
    videos, size = videos_of(lengths, channels), inputs + targets
    write_video_splits(videos, tmp_path, "p", {"train": 2}, overwrite=True)
    clips = read_clips(tmp_path, "train", input_frames=inputs, target_frames=targets, stride=stride)
    expected = [
        (number, start)
        for number, length in enumerate(lengths)
        for start in range(0, length - size + 1, stride)
    ]
    iterator, found = iter(clips.shuffle()), []
    for clip in iterator:
        number, start = map(int, clip["input_action"][0])
        found.append((number, start))
        for key, first, rest in (
            ("frames", "inputs", "targets"),
            ("action", "input_action", "target_action"),
        ):
            assert np.array_equal(clip[first], videos[number][key][start : start + inputs])
            assert np.array_equal(clip[rest], videos[number][key][start + inputs : start + size])
    assert sorted(found) == expected
    assert iterator.stats["filtered"].get("short_video", 0) == sum(n < size for n in lengths)


def test_shards_hold_whole_videos_in_tensor2tensors_form(tmp_path):
    described = write_video_splits(videos_of([3, 4, 5] * 5), tmp_path, "p")
    assert described.counts == {"train": 51, "eval": 4, "test": 5}
    assert described.modalities == {"inputs": "video", "targets": "video"}
    assert described.vocab_sizes == {"inputs": 256, "targets": 256}
    shard = read_tfrecord(tmp_path / "p-train-00001-of-00010")
    assert column(shard, "action") == [[video, n] for video in (1, 13) for n in range(4)]
    assert column(shard, "frame_number") == [0, 1, 2, 3] * 2
    first = next(iter(shard))
    assert [first[f"image/{key}"] for key in ("format", "height", "width")] == ["png", 3, 5]


def test_clips_resume_and_shard(tmp_path, small_windows):
    write_video_splits({"train": videos_of([12, 9, 14])}, tmp_path, "p", {"train": 2})
    clips = read_clips(tmp_path, "train", input_frames=2)
    assert_resumes_everywhere(clips.shuffle().batch(4), every=2)
    assert next(iter(clips.batch(4)))["inputs"].shape == (4, 2, 3, 5, 3)
    parts = [column(clips.shard(num_shards=2, index=i), "input_action") for i in range(2)]
    assert sorted(parts[0] + parts[1]) == sorted(column(clips, "input_action"))


def test_a_video_that_tensor2tensor_split_between_shards_loses_no_clip(tmp_path):
    frames = [(number, png()) for number in [0, 1, 2, 3] * 2]
    write_frames(tmp_path, [frames[:2], [], frames[2:5], frames[5:]])
    clips = read_clips(tmp_path, "train", input_frames=2)
    assert column(clips, "input_frame_number") == [[0, 1], [1, 2]] * 2
    assert clips.spec["target_action"] == (np.float32, (1, 4))


def test_numbers_that_line_up_at_the_ends_make_no_clip(tmp_path):
    write_frames(tmp_path, [[(number, png()) for number in (0, 0, 2, 3, 4)]])
    assert column(read_clips(tmp_path, "train", input_frames=2), "input_frame_number") == [[2, 3]]


def test_features_choose_the_fields(tmp_path):
    write_frames(tmp_path, [[(0, png(mode="P")), (1, png())]])
    features = {"image/format": FixedLenFeature((), str)}
    (clip,) = read_clips(tmp_path, "train", features=features)
    assert clip["input_image/format"].tolist() == ["png"]
    assert "input_action" not in clip


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (png()[:45], "not a sound PNG"),
        (b"GIF89a", "not a sound PNG"),
        (png((3000, 3000), "1"), r"shape \(3000, 3000, 1\), but the first has \(4, 4, 3\)"),
        (png(mode="I;16"), "more than 8 bits"),
    ],
    ids=["cut", "other", "large", "deep"],
)
def test_a_bad_frame_is_located(tmp_path, image, cause):
    write_frames(tmp_path, [[(0, png()), (1, image)]])
    with pytest.raises(DataError, match=rf"of-00001, the record at byte [1-9]\d+: .*{cause}"):
        list(read_clips(tmp_path, "train"))


def test_a_frame_past_the_limit_is_refused_unread(tmp_path):
    write_frames(tmp_path, [[(0, png((200, 200)))]])
    with pytest.raises(DataError, match="larger than max_record_bytes"):
        read_clips(tmp_path, "train", max_record_bytes=100_000)


def test_damage_among_the_frames_is_raised(tmp_path):
    write_frames(tmp_path, [[(number, png()) for number in range(30)]])
    path = tmp_path / "bair-train-00000-of-00001"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(DataError, match="ends inside"):
        list(read_clips(tmp_path, "train", stride=20))


@pytest.mark.parametrize(
    ("video", "cause"),
    [
        (np.zeros((2, 3, 5, 3)), "must be uint8"),
        ({"frames": np.zeros((2, 3, 5, 3), np.uint8), "action": [1]}, "2 frames, but 1"),
        (np.zeros((2, 5, 3, 3), np.uint8), "but the first had"),
    ],
)
def test_a_bad_video_is_named_and_nothing_is_written(tmp_path, video, cause):
    with pytest.raises(DataError, match=f"video 1: .*{cause}"):
        write_video_splits([*videos_of([2]), video], tmp_path, "p")
    assert not list(tmp_path.iterdir())


def test_the_example_runs(tmp_path, monkeypatch, capsys):
    script = Path(__file__).parents[3] / "examples/bouncing_shapes.py"
    monkeypatch.setattr(sys, "argv", [str(script), str(tmp_path), "--videos", "12"])
    runpy.run_path(str(script), run_name="__main__")
    assert "inputs: uint8 (8, 4, 64, 64, 3)" in capsys.readouterr().out
