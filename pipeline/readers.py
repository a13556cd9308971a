"""The functions that start a dataset. Each imports its parser, to keep `import pipeline` quick."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.columns.conversion import as_column
from pipeline.dataset import Dataset
from pipeline.engine.checks import by_column, whole
from pipeline.errors import DataError
from pipeline.printing import printed_as_called
from pipeline.sources.arrays import Arrays
from pipeline.sources.bad_records import skips_bad
from pipeline.sources.files.finding import Files, PathLike, Patterns
from pipeline.sources.files.streams import MAX_RECORD_BYTES

if TYPE_CHECKING:
    from pipeline.sources.tables.head import TableOptions
    from pipeline.stages.rowwise.partitions import Partitions

Names = Sequence[str] | str | None
Dtypes = Mapping[str, Any] | None


@printed_as_called
def read_text(
    files: Patterns,
    *,
    encoding: str = "utf-8",
    bad_records: str = "error",
    max_record_bytes: int = MAX_RECORD_BYTES,
) -> Dataset:
    """One example a line, blank or not, in the column `text`.

    `files` is a path, a folder, a glob, `name@N` or a list of those. Folders named `key=value`
    give further columns, and .gz, .zst, .bz2 and .xz files are decompressed. With
    `bad_records="skip"`, records that cannot be read are left out and counted in `stats`.
    A record of more than `max_record_bytes` is always an error.
    """
    from pipeline.sources.text.line_format import PlainText
    from pipeline.sources.text.lines import read_lines

    reading = _reading(encoding, max_record_bytes, bad_records)
    found = Files.find(files)
    return Dataset(_partitions(found).added_to(read_lines(found, PlainText(), *reading)))


@printed_as_called
def read_tsv(
    files: Patterns,
    columns: Names = None,
    *,
    dtypes: Dtypes = None,
    header: bool | None = None,
    skip_lines: int = 0,
    separator: str = "\t",
    quoted: bool | None = None,
    extra_fields: bool = False,
    encoding: str = "utf-8",
    bad_records: str = "error",
    max_record_bytes: int = MAX_RECORD_BYTES,
) -> Dataset:
    """One example a line, split at tabs. Quotes are text. Other options are as in `read_text`.

    Args:
        columns: the names of the fields, or None to take them from a header. A first line that
            has all these names is a header, and they pick from its columns.
        dtypes: the columns that hold numbers, as in `{"score": "float32"}`. The rest are text.
        header: whether each file has one, where the first line should not decide.
        skip_lines: the number of lines above each file's header or first record.
        separator: one ASCII character.
        quoted: whether fields are quoted as in CSV. By default, if a table with a header shows it.
        extra_fields: lets lines have more fields than there are columns, and ignores those.
    """
    options = _table_options(columns, separator, quoted, header, skip_lines, extra_fields)
    if separator is None:
        raise ValueError("read_tsv needs a separator; read_csv finds it from the header")
    reading = _reading(encoding, max_record_bytes, bad_records)
    return _read_table("read_tsv", Files.find(files), options, dtypes, reading)


@printed_as_called
def read_csv(
    files: Patterns,
    columns: Names = None,
    *,
    dtypes: Dtypes = None,
    header: bool | None = None,
    skip_lines: int = 0,
    separator: str | None = None,
    extra_fields: bool = False,
    encoding: str = "utf-8",
    bad_records: str = "error",
    max_record_bytes: int = MAX_RECORD_BYTES,
) -> Dataset:
    """One example a record of a CSV file with a header. Quoted fields may hold line breaks.

    `columns` picks from the header. For a file without one, pass `header=False` too. Unless
    `separator` is given, it is the header's comma, semicolon, tab or bar. See `read_tsv`.
    """
    options = _table_options(columns, separator, True, header, skip_lines, extra_fields)
    reading = _reading(encoding, max_record_bytes, bad_records)
    return _read_table("read_csv", Files.find(files), options, dtypes, reading)


@printed_as_called
def read_jsonl(
    files: Patterns,
    columns: Names = None,
    *,
    dtypes: Dtypes = None,
    field: str | None = None,
    encoding: str = "utf-8",
    bad_records: str = "error",
    max_record_bytes: int = MAX_RECORD_BYTES,
) -> Dataset:
    """One example for each JSON object, be they one a line or the elements of one array.

    The first records settle the types: text, numbers, sequences of numbers, or Python objects for
    anything else. A null, a missing key or a value of another type is delivered as it is, and is
    an error only in a stage that needs it as text or as an array. Other options are as in
    `read_text`.

    Args:
        columns: the keys to read, by default all. "translation.en" is a key inside another.
        dtypes: types that every value must fit, as in `{"ids": "int32", "note": object}`.
        field: for files that are one object, the key under which it has the array of records.
    """
    from pipeline.sources.json.opening import json_source, sample_of

    if not isinstance(field, str | None):
        raise TypeError(f"field must be the name of a key, not {field!r}")
    encoding, limit, _ = reading = _reading(encoding, max_record_bytes, bad_records)
    found = Files.find(files)
    partitions = _partitions(found, columns, _dtypes(dtypes, objects=True))
    sample = sample_of(found, partitions.file_names, field, encoding, limit)
    if sample.names:
        _check_typed(partitions.file_dtypes, sample.names)
    source = json_source(found, sample, partitions.file_dtypes, field, reading)
    return Dataset(partitions.added_to(source))


@printed_as_called
def read_parallel(
    files: Mapping[str, Patterns],
    *,
    encoding: str = "utf-8",
    bad_records: str = "error",
    max_record_bytes: int = MAX_RECORD_BYTES,
) -> Dataset:
    """Line i of each file in `{"src": "train.en", "tgt": "train.de"}` makes example i.

    Where a column has several files, they pair up in order. Options are as in `read_text`.
    """
    from pipeline.sources.text.lines import is_seekable
    from pipeline.sources.text.parallel import SeekableParallel, StreamedParallel

    if not isinstance(files, Mapping) or not files:
        raise TypeError("read_parallel needs files by column, as in {'src': 'a.en', 'tgt': 'a.de'}")
    encoding, limit, skip = _reading(encoding, max_record_bytes, bad_records)
    sides = {name: Files.find(patterns) for name, patterns in files.items()}
    if len(set(map(len, sides.values()))) > 1:
        raise DataError(f"read_parallel needs equally many files for each column, not {sides}")
    found = Files(chain.from_iterable(zip(*sides.values(), strict=True)))
    kind = SeekableParallel if is_seekable(found, encoding) else StreamedParallel
    source = kind(found, _names(list(sides)) or (), encoding, skip, limit)
    return Dataset(_partitions(next(iter(sides.values()))).added_to(source))


@printed_as_called
def read_parquet(
    files: Patterns, columns: Names = None, *, dtypes: Dtypes = None, bad_records: str = "error"
) -> Dataset:
    """One example a row, with every column or only `columns`. Needs the `parquet` extra.

    Strings, bytes, numbers, tensors and lists of numbers become columns of those. Other types hold
    Python objects. Nulls, `columns` and `dtypes` are treated as in `read_jsonl`.
    """
    from pipeline.sources.arrow.parquet import Parquet

    found = Files.find(files)
    partitions = _partitions(found, columns, _dtypes(dtypes, objects=True))
    source = Parquet(found, partitions.file_names, partitions.file_dtypes, skips_bad(bad_records))
    return Dataset(partitions.added_to(source))


@printed_as_called
def from_arrow(
    table: Any, columns: Names = None, *, dtypes: Dtypes = None, bad_records: str = "error"
) -> Dataset:
    """The rows of a `pyarrow.Table` or a Hugging Face `datasets.Dataset`, as in `read_parquet`.

    Whatever else exports an Arrow stream works too, such as a pandas or Polars data frame.
    """
    from pipeline.sources.arrow.columns import array_at
    from pipeline.sources.arrow.table import ArrowTable, table_and_rows
    from pipeline.sources.arrow.types import chosen_names, path_to

    table, rows = table_and_rows(table, _names(columns))
    types = _dtypes(dtypes, objects=True)
    names = chosen_names("from_arrow", [table.schema], _names(columns), types)
    arrays = {name: array_at(table, path_to(table.schema, name) or []) for name in names}
    return Dataset(ArrowTable(arrays, types, skips_bad(bad_records), rows))


@printed_as_called
def from_arrays(columns: Mapping[str, Any]) -> Dataset:
    """Examples from arrays, `Ragged`s, or lists of strings, numbers or sequences."""
    given = by_column("from_arrays' argument", columns)
    return Dataset(Arrays({name: as_column(name, values) for name, values in given.items()}))


@printed_as_called
def from_iterable(factory: Callable[[], Iterable[Mapping[str, Any]]]) -> Dataset:
    """The dicts that `factory()` yields. Each pass calls it again, and must get the same ones."""
    from pipeline.sources.iterable import FromIterable

    if not callable(factory):
        raise TypeError(
            "from_iterable needs a function that returns the examples, so that every pass can start"
            " again: pass a generator function without calling it, or `lambda: examples`"
        )
    return Dataset(FromIterable(factory))


@printed_as_called
def read_snapshot(
    path: PathLike,
    *,
    snapshot_name: str | None = None,
    num_reader_threads: int | None = None,
    reader_buffer_size: int | None = None,
    reader_path_prefix: PathLike = "",
) -> Dataset:
    """The finished snapshot under `path`, the path that was given to `snapshot`.

    If the path holds snapshots of several recipes, pass one's own folder or its `snapshot_name`.
    It has an exact `len`, can be indexed, and `shuffle` mixes all of it in bounded memory.
    """
    from pipeline.snapshot.options import pinned_prefix, read_options
    from pipeline.snapshot.source import Stored
    from pipeline.snapshot.store.catalog import current

    options = read_options(num_reader_threads, reader_buffer_size)
    return Dataset(
        Stored(*current(path, snapshot_name, pinned_prefix(reader_path_prefix)), options)
    )


def _read_table(
    reader: str,
    files: Files,
    options: "TableOptions",
    dtypes: Dtypes,
    reading: tuple[str, int, bool],
) -> Dataset:
    from pipeline.sources.tables.delimited import Delimited
    from pipeline.sources.tables.head import first_head, places_of
    from pipeline.sources.tables.layout import names_in_header
    from pipeline.sources.text.lines import read_lines

    encoding, limit, _ = reading
    partitions = _partitions(files, options.columns, _dtypes(dtypes))
    options, types = options._replace(columns=partitions.file_names), partitions.file_dtypes
    might_be_quoted = options.quoted is None and options.header is not False
    if might_be_quoted and first_head(files, options, encoding, limit).is_saved_quoted():
        options = options._replace(quoted=True)
    names = options.columns or names_in_header(first_head(files, options, encoding, limit))
    if names:
        places = places_of(list(types), names)  # As in `columns`, letter case does not matter.
        pairs = zip(types.items(), places, strict=True)
        types = {name if at is None else names[at]: dtype for (name, dtype), at in pairs}
        _check_typed(types, names)
    numbers = {name: types[name] for name in names if types.get(name, "str") != "str"}
    source = read_lines(files, Delimited(reader, options, names, numbers), *reading)
    return Dataset(partitions.added_to(source))


def _partitions(files: Files, columns: Names = None, dtypes: Dtypes = None) -> "Partitions":
    from pipeline.stages.rowwise.partitions import Partitions

    return Partitions(files, _names(columns), dtypes)


def _table_options(
    columns: Names,
    separator: str | None,
    quoted: bool | None,
    header: bool | None,
    skip_lines: int,
    extra_fields: bool,
) -> "TableOptions":
    from pipeline.sources.tables.head import TableOptions

    for name, value in (("quoted", quoted), ("header", header)):
        if not (value is None or isinstance(value, bool)):
            raise TypeError(f"{name} must be True, False or None, not {value!r}")
    if separator is not None and not (
        isinstance(separator, str) and len(separator.encode()) == 1 and separator not in '\r\n"\0'
    ):
        raise ValueError(
            f"separator must be one ASCII character but a quote or a line end, not {separator!r}"
        )
    if columns is None and header is False:
        raise ValueError("with header=False, pass the names of the fields as columns=")
    skipped = whole("skip_lines", skip_lines, 0)
    if skipped > 1000:
        raise ValueError("skip_lines is for titles of up to 1000 lines; use skip() for records")
    return TableOptions(_names(columns), separator, quoted, header, skipped, bool(extra_fields))


def _reading(encoding: str, max_record_bytes: int, bad_records: str) -> tuple[str, int, bool]:
    try:
        "".encode(encoding)
    except LookupError:
        raise ValueError(f"encoding must be one such as 'utf-8', not {encoding!r}") from None
    return encoding, whole("max_record_bytes", max_record_bytes), skips_bad(bad_records)


def _names(columns: Names) -> tuple[str, ...] | None:
    if columns is None:
        return None
    names = (columns,) if isinstance(columns, str) else tuple(columns)
    if isinstance(columns, Mapping | set) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns must be a list of names, not {columns!r}; types go in dtypes=")
    if not names or len(set(names)) < len(names):
        raise ValueError(f"columns must be one or more different names, not {list(names)}")
    return names


def _dtypes(dtypes: Dtypes, objects: bool = False) -> dict[str, str]:
    """Each as "str", "object" or the name of a dtype, which JSON can hold."""
    if not isinstance(dtypes or {}, Mapping):
        raise TypeError(f"dtypes must be a dict such as {{'score': 'float32'}}, not {dtypes!r}")
    names = {}
    for column, given in (dtypes or {}).items():
        try:
            dtype = None if given is None else np.dtype(given)
        except TypeError:
            dtype = None
        if dtype is None or dtype.kind not in "biufU" + "O" * objects:
            choices = "a numeric dtype, bool, str or object" if objects else "numeric, bool or str"
            raise ValueError(f"dtypes: that of {column!r} must be {choices}, not {given!r}")
        names[column] = "str" if dtype.kind == "U" else dtype.name
    return names


def _check_typed(dtypes: Mapping[str, str], names: Sequence[str]) -> None:
    if unknown := [name for name in dtypes if name not in names]:
        raise ValueError(f"dtypes: there is no column {unknown[0]!r}; there are {list(names)}")
