"""Which files in a folder are its data, and what their Hive partition folders say about them."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from urllib.parse import unquote

from pipeline.errors import DataError
from pipeline.sources.files.paths import COMPRESSIONS

Partition = dict[str, str | None]

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# Files that describe a dataset, and what file managers and Hadoop leave beside it.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation)(\.(md|txt|rst|cff|html|pdf))?"
    r"|(md5|sha\d+)sums?(\.txt)?|.*\.(crc|md5|sha\d+)"
    r"|dataset_infos?\.json|thumbs\.db|desktop\.ini|.*_\$folder\$",
    re.IGNORECASE,
)
# Such a table's folder keeps the files of deleted rows, and only its log tells which those are.
_TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
_SHARD_NUMBER = re.compile(r"([-_.]\d+(-of-\d+)?)+$")


def is_skipped_folder(name: str) -> bool:
    """Writers keep unfinished work in folders such as `_temporary`, but `_id=3` is a partition."""
    if name in _TABLE_LOGS:  # `data_files` must see these.
        return False
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def data_files(folder: str, names: Iterable[str], companions: tuple[str, ...] = ()) -> list[str]:
    """The data among the files below a folder, sorted. `names` are relative, with slashes.

    Files whose names end in one of `companions` belong to a data file, and are not another kind.
    """
    found = sorted(name for name in names if _is_data(name))
    for log in _TABLE_LOGS.keys() & {part for name in found for part in name.split("/")[:-1]}:
        raise DataError(
            f"{folder}: the folder holds a {_TABLE_LOGS[log]} table, whose files include deleted"
            " rows. Get the list of its current files from that table's library, and pass the list"
        )
    if not found:
        raise FileNotFoundError(f"the folder {folder} holds no data files")
    by_extension = {_extension(name): name for name in found[::-1] if not name.endswith(companions)}
    if len(by_extension) > 1:
        first, second, *_ = sorted(by_extension.values())
        endings = Counter(os.path.splitext(name)[1] for name in found)
        ending = max(filter(None, endings), key=endings.__getitem__)
        raise DataError(
            f"{folder}: the folder holds several kinds of file, such as {first} and {second}. Move"
            " those that are not data, or choose the data with a pattern such as"
            f" '{folder}/**/*{ending}'"
        )
    return found


def _is_data(name: str) -> bool:
    *folders, base = name.split("/")
    is_hidden = not base or base.startswith((".", "_")) or any(map(is_skipped_folder, folders))
    return not is_hidden and not _NOT_DATA.fullmatch(base)


def _extension(name: str) -> str:
    """The extension under any compression suffix and shard number: `.json` for `a.json-01.gz`."""
    stem, suffix = os.path.splitext(name.lower())
    plain = stem if suffix in COMPRESSIONS else stem + suffix
    return os.path.splitext(_SHARD_NUMBER.sub("", plain))[1]


def partition_of(name: str) -> Partition:
    """`{"lang": "de"}` for `lang=de/part-0.parquet`. Hive's name for a null becomes None."""
    pairs = (folder.partition("=") for folder in name.split("/")[:-1])
    return {
        unquote(key): None if value == _HIVE_NULL else unquote(value)
        for key, equals, value in pairs
        if key and equals
    }
