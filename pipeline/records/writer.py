"""Writing TFRecord files, which appear under their names only once they are whole."""

import os
import zlib
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import groupby, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import numpy as np

from pipeline.columns import Bytes, Ragged
from pipeline.dataset import Dataset
from pipeline.engine.block import BLOCK_BYTES
from pipeline.engine.checks import need_columns, one_of
from pipeline.engine.threads import Workers, default_threads
from pipeline.engine.values import Column, as_column, bytes_per_row, kind_of, object_column
from pipeline.errors import DataError
from pipeline.records.encoding import Values, encode_examples, framed
from pipeline.records.features import LIST_NAMES, list_for
from pipeline.sources.files import PathLike, is_url
from pipeline.sources.streams import compression_of

Data = Dataset | Iterable[Mapping[str, Any]]
ValueBlock = tuple[dict[str, Values], int]  # With its number of rows.

_WINDOW_BITS = {"gzip": 31, "zlib": 15}  # How zlib is told the container.
_MAX_BLOCK_ROWS = 8192
_MUTABLE = (np.ndarray, list)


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
        if data._stage.endless:
            raise ValueError(f"{function}: the dataset is endless; take() some of it")
        if data._stage.level == "batches":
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
    with Workers(default_threads()) as workers:
        for columns, records in workers.map(encode, blocks, "write"):
            seen |= columns
            yield columns, records
    need_columns("sequence_features", lists, seen or None)


def value_blocks(data: Any) -> Iterator[ValueBlock]:
    blocks: Iterator[tuple[dict[str, Column], int]]
    if isinstance(data, Dataset):
        blocks = ((block, max(map(len, block.values()))) for block in data.blocks())
    else:
        blocks = _column_blocks(iter(data))
    for block, rows in blocks:
        yield {name: Values(name, _plain(name, column)) for name, column in block.items()}, rows


def check_kinds(columns: Mapping[str, Values], kinds: dict[str, int]) -> None:
    """Refuses a column that would be stored in one kind of list here and in another there."""
    for name, values in columns.items():
        kind = list_for(values.dtype)
        if len(values.flat) and kinds.setdefault(name, kind) != kind:
            both = " and ".join(sorted([LIST_NAMES[kind], LIST_NAMES[kinds[name]]]))
            raise DataError(f"column {name!r} holds both {both} values; convert it to one")


def _column_blocks(examples: Iterator[Any]) -> Iterator[tuple[dict[str, Column], int]]:
    size = 1
    while rows := list(map(_copied, islice(examples, size))):
        held = 1
        for names, group in groupby(rows, lambda row: row.keys()):
            alike = list(group)
            if not all(isinstance(name, str) for name in names):
                raise TypeError(f"the names of features must be strings, not {list(names)}")
            columns = {name: as_column(name, [row[name] for row in alike]) for name in names}
            for column in columns.values():
                held += int(np.broadcast_to(bytes_per_row(column), len(alike)).sum())
            yield columns, len(alike)
        size = max(1, min(16 * size, _MAX_BLOCK_ROWS, BLOCK_BYTES * len(rows) // held))


def _copied(example: Any) -> dict[str, Any]:
    """A generator may fill the same dict, lists and arrays again for its next example."""
    if not isinstance(example, Mapping):
        raise TypeError("each example must be a dict; to write bytes, pass raw=True")
    return {
        name: value.copy() if isinstance(value, _MUTABLE) else value
        for name, value in example.items()
    }


def _plain(name: str, column: Column) -> Column:
    """Python objects, such as lists of strings, as sequences. None is an empty one."""
    if kind_of(column) != "object" or not isinstance(column, np.ndarray) or column.ndim > 1:
        return column
    if all(isinstance(value, str | bytes) for value in column):
        return column
    rows = [np.array(() if value is None else value, object, ndmin=1) for value in column]
    if len(shapes := {row.shape[1:] for row in rows if len(row)}) > 1:
        raise DataError(f"column {name!r} has steps of several shapes: {sorted(shapes)}")
    nested = Ragged.from_rows(rows)
    flat = nested.values.ravel().tolist()
    numeric = all(isinstance(value, int | float | np.number | np.bool_) for value in flat)
    values = np.array(flat) if numeric else object_column(flat)
    return Ragged(values.reshape(nested.values.shape), nested.offsets)
