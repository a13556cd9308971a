"""`read_snapshot`: a finished snapshot as a dataset, without the recipe that made it."""

from pipeline.dataset import Dataset
from pipeline.printing import printed_as_called
from pipeline.snapshot.options import pinned_prefix, read_options
from pipeline.snapshot.source import Stored
from pipeline.snapshot.store.catalog import current
from pipeline.sources.files.finding import PathLike


@printed_as_called
def read_snapshot(
    path: PathLike,
    *,
    snapshot_name: str | None = None,
    num_reader_threads: int | None = None,
    reader_buffer_size: int | None = None,
    reader_path_prefix: PathLike = "",
) -> Dataset:
    """The snapshot last written or read under `path`, the path that was given to `snapshot`.

    It has an exact `len`, can be indexed, and `shuffle` mixes all of it in bounded memory.
    """
    options = read_options(num_reader_threads, reader_buffer_size)
    return Dataset(
        Stored(*current(path, snapshot_name, pinned_prefix(reader_path_prefix)), options)
    )
