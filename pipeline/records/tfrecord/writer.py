"""Writing TFRecord files, which appear under their names only once they are whole."""

import os
import zlib
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

from pipeline.columns import Bytes
from pipeline.dataset import Dataset
from pipeline.engine.checks import need_columns, one_of
from pipeline.engine.threads import Workers
from pipeline.records.proto.encoding import encode_examples, framed
from pipeline.records.proto.values import ValueBlock, Values, check_kinds, value_blocks
from pipeline.sources.files.finding import PathLike, is_url
from pipeline.sources.files.paths import compression_of

Data = Dataset | Iterable[Mapping[str, Any]]

_WINDOW_BITS = {"gzip": 31, "zlib": 15}  # How zlib is told the container.


def write_tfrecord(
    data: Data | Iterable[bytes],
    path: PathLike,
    *,
    sequence_features: Collection[str] = (),
    raw: bool = False,
    compression: str | None = None,
) -> int:
    """Writes a dataset, or dicts, as a tf.Example each, and returns how many there were.

    Columns named in `sequence_features` become the feature lists of a SequenceExample. With `raw`,
    each record is a `bytes`, or a dataset's one column, as it is. `compression` is "gzip", "zlib"
    or "none"; by default a name that ends in .gz or .zlib decides.
    """
    check_data("write_tfrecord", data)
    target = local_path(path)
    by_name = "zlib" if target.suffix == ".zlib" else compression_of(target.name)
    compression = compression or by_name or "none"
    one_of("compression", compression, ("none", *_WINDOW_BITS))
    lists = feature_names(sequence_features)
    if raw and lists:
        raise ValueError("raw records have no sequence_features")
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder; pass the name of a file")
    if raw and not isinstance(data, Dataset):
        data = ({"record": record} if isinstance(record, bytes) else record for record in data)
    count, kinds = 0, dict[str, int]()
    with staging(target.parent) as stage:
        with (
            _opened(stage / target.name, compression) as write,
            closing(framed_blocks(value_blocks(data), lists, raw)) as blocks,
        ):
            for columns, records in blocks:
                check_kinds(columns, kinds)
                write(records.values)
                count += len(records)
        os.replace(stage / target.name, target)
    return count


def check_data(function: str, data: Any) -> None:
    if isinstance(data, Dataset):
        if data._stage.facts.endless:
            raise ValueError(f"{function}: the dataset is endless; take() some of it")
        if data._stage.facts.level == "batches":
            raise ValueError(f"{function} writes examples; call it before batch or bucket")
    elif isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        raise TypeError(
            f"{function} takes the data first, as a Dataset or an iterable of examples, not"
            f" {type(data).__name__}"
        )


def feature_names(names: Collection[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def local_path(path: PathLike) -> Path:
    if is_url(os.fspath(path)):
        raise ValueError(f"{path}: records are written to a local disk; upload them afterwards")
    return Path(path).expanduser().resolve()


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A hidden folder inside `folder`, from which finished files are renamed."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", suffix=".incomplete", dir=folder) as stage:
        yield Path(stage)


def sync(stream: IO[Any]) -> None:
    stream.flush()
    os.fsync(stream.fileno())


@contextmanager
def _opened(path: Path, compression: str) -> Iterator[Callable[[Any], Any]]:
    with path.open("wb") as stream:
        if compression == "none":
            yield stream.write
        else:
            deflater = zlib.compressobj(wbits=_WINDOW_BITS[compression])
            yield lambda data: stream.write(deflater.compress(data))
            stream.write(deflater.flush())
        sync(stream)


def framed_blocks(
    blocks: Iterable[ValueBlock], lists: Collection[str], raw: bool = False
) -> Generator[tuple[dict[str, Values], Bytes], None, None]:
    """Each block's columns, and its records ready to be written. The threads do the encoding."""

    def encode(block: ValueBlock) -> tuple[dict[str, Values], Bytes]:
        columns, rows = block
        if not raw:
            return columns, framed(encode_examples(columns, lists, rows))
        only, *others = columns.values() or [None]
        if not only or others or only.is_sequence or only.shape or not isinstance(only.flat, Bytes):
            raise ValueError(f"raw records need one column of bytes, not {list(columns)}")
        return columns, framed(only.flat)

    seen: dict[str, Any] = {}
    with Workers() as workers:
        for columns, records in workers.map(encode, blocks, "write"):
            seen |= columns
            yield columns, records
    need_columns("sequence_features", lists, seen or None)
