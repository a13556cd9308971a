"""tensor2tensor's video problems: a record for each frame, read as clips."""

from collections.abc import Iterable, Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Text
from pipeline.columns.table import Columns
from pipeline.columns.values import Column
from pipeline.dataset import Dataset
from pipeline.engine.checks import whole
from pipeline.engine.threads import Workers
from pipeline.errors import DataError
from pipeline.printing import printed_as_called
from pipeline.records.proto.example import ReadingSpec
from pipeline.records.proto.features import Features, FixedLenFeature, checked_features
from pipeline.records.proto.inference import first_records, infer_spec
from pipeline.records.proto.values import ValueBlock, Values
from pipeline.records.proto.wire import Records
from pipeline.records.splits.clips import FRAME_NUMBER, IMAGE, Clips
from pipeline.records.splits.description import Description, Problem, split_name
from pipeline.records.splits.frames import BadFrame, FrameDecoder, encode_frames, pillow
from pipeline.records.splits.writing import DEFAULT_SPLITS, SplitWriter
from pipeline.records.tfrecord.framing import FRAME_BYTES
from pipeline.records.tfrecord.source import SeekableRecords
from pipeline.sources.files.finding import PathLike
from pipeline.sources.files.streams import MAX_RECORD_BYTES

Videos = Iterable[np.ndarray | Mapping[str, Any]]

_ABOUT_IMAGE = ("image/format", "image/height", "image/width")
_FRAME_FEATURES = {IMAGE: FixedLenFeature((), bytes), FRAME_NUMBER: FixedLenFeature((), int)}


def write_video_splits(
    videos: Videos | Mapping[str, Videos],
    folder: PathLike,
    name: str,
    splits: Mapping[str, int] = DEFAULT_SPLITS,
    *,
    overwrite: bool = False,
) -> Description:
    """As `write_splits`, with a record for each frame, and each video whole in one shard.

    A video is uint8 frames of [time, height, width, channels], or a dict of those as "frames" and
    of other fields with a value for each frame, such as an "action" of [time, 4].
    """
    pillow()
    first_shapes: dict[str, tuple[int, ...]] = {}

    def blocks_of(stream: Videos) -> Iterator[ValueBlock]:
        checked = (_fields(number, video, first_shapes) for number, video in enumerate(stream))
        with Workers() as workers:
            yield from workers.map(_frame_records, checked, "write")

    return SplitWriter(folder, name, splits, (), overwrite).write(
        videos,
        blocks_of,
        modalities={"inputs": "video", "targets": "video"},
        vocab_sizes={"inputs": 256, "targets": 256},
        whole_blocks=True,
    )


def _fields(number: int, video: Any, first: dict[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    # Copies, since a generator may draw its next video in the same array.
    given = video if isinstance(video, Mapping) else {"frames": video}
    fields = {name: np.array(values, ndmin=1) for name, values in given.items()}
    frames = fields.get("frames", np.zeros(0))
    if frames.dtype != np.uint8 or frames.ndim != 4 or not frames.size or frames.shape[3] > 4:
        found = f"{frames.dtype} {frames.shape}" if "frames" in fields else f"{list(fields)}"
        raise DataError(
            f"video {number}: 'frames' must be uint8 [time, height, width, 1 to 4 channels], not"
            f" {found}"
        )
    for name, values in fields.items():
        if name in (*_FRAME_FEATURES, *_ABOUT_IMAGE):
            raise DataError(f"video {number}: {name!r} is written for you; leave it out")
        if len(values) != len(frames):
            raise DataError(f"video {number}: {len(frames)} frames, but {len(values)} of {name!r}")
    shapes = {name: values.shape[1:] for name, values in fields.items()}
    if first and shapes != first:
        raise DataError(f"video {number}: a frame has {shapes}, but the first had {first}")
    first |= shapes
    return fields


def _frame_records(fields: dict[str, np.ndarray]) -> ValueBlock:
    frames = fields.pop("frames")
    count, height, width, _ = frames.shape
    about = Text.from_rows(["png"] * count), np.full(count, height), np.full(count, width)
    columns: dict[str, Column] = {
        IMAGE: Bytes.from_rows(encode_frames(frames)),
        **dict(zip(_ABOUT_IMAGE, about, strict=True)),
        FRAME_NUMBER: np.arange(count),
        **fields,
    }
    return {name: Values(name, column) for name, column in columns.items()}, count


@printed_as_called
def read_clips(
    folder: PathLike,
    split: str,
    name: str | None = None,
    *,
    input_frames: int = 1,
    target_frames: int = 1,
    stride: int = 1,
    features: Features | None = None,
    max_record_bytes: int = MAX_RECORD_BYTES,
) -> Dataset:
    """Clips of a video problem, as uint8 `inputs` and `targets` of [time, height, width, channels].

    A clip starts at every `stride`-th frame of a video, if it fits. Each other field `k`, or each
    of `features`, becomes `input_k` and `target_k`.
    """
    lengths = whole("input_frames", input_frames), whole("target_frames", target_frames, 0)
    stride, limit = whole("stride", stride), whole("max_record_bytes", max_record_bytes)
    problem = Problem(folder, name)
    source = SeekableRecords(problem.files(split_name(split)), limit)
    sample = first_records(source)
    if features is not None:
        extras = checked_features("features", features)
    else:
        spec = problem.description or infer_spec(source, sample, fixed_lengths=True)
        extras = {
            key: feature
            for key, feature in spec.features.items()
            if key not in (*_FRAME_FEATURES, *_ABOUT_IMAGE)
        }
    if varying := [key for key, each in extras.items() if not isinstance(each, FixedLenFeature)]:
        raise ValueError(
            f"read_clips: the size of {varying[0]!r} varies; pass the fields to read as"
            " features=, each a FixedLenFeature"
        )
    return Dataset(
        Clips(
            source.files,
            limit,
            input_frames=lengths[0],
            target_frames=lengths[1],
            stride=stride,
            frame_shape=_frame_shape(source, sample),
            record_bytes=FRAME_BYTES + int(sample.lengths("record").mean() if len(sample) else 0),
            reading=ReadingSpec(_FRAME_FEATURES | extras | {IMAGE: _FRAME_FEATURES[IMAGE]}),
        )
    )


def _frame_shape(source: SeekableRecords, sample: Columns) -> tuple[int, int, int]:
    if not len(sample):
        return 1, 1, 1
    records = Records(sample["record"][:1])
    image: Any = ReadingSpec(_FRAME_FEATURES).parse(records)[IMAGE][0]
    try:
        if records.first_fault:
            raise BadFrame(f"this is not a video's frame: {records.first_fault[1]}")
        if prod(shape := FrameDecoder().shape(image)) > source.max_record_bytes:
            raise BadFrame(
                f"a frame of shape {shape} is larger than max_record_bytes"
                f" ({source.max_record_bytes}); raise that if the file is sound"
            )
    except BadFrame as error:
        raise source.bad_row(sample, 0, str(error)) from None
    return shape
