"""Writing small files, and collecting what a reader makes of them."""

import bz2
import gzip
import lzma

import zstandard

from pipeline import DataError

COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": zstandard.ZstdCompressor(write_checksum=True).compress,
}


def saved(path, data):
    """Compressed, if the name says so."""
    data = data.encode() if isinstance(data, str) else data
    path.write_bytes(COMPRESSORS.get(path.suffix, bytes)(data))
    return path


def rows_and_error(dataset):
    """Each example's values, up to the first `DataError`, and its message or ""."""
    rows = []
    try:
        for example in dataset.prefetch(threads=0):
            values = example.values()
            rows.append([each.tolist() if hasattr(each, "tolist") else each for each in values])
    except DataError as error:
        return rows, str(error)
    return rows, ""


def rows_of(dataset):
    rows, error = rows_and_error(dataset)
    assert not error
    return rows


def filtered(dataset):
    iterator = iter(dataset)
    list(iterator)
    return iterator.stats["filtered"]
