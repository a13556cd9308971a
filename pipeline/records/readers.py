"""The functions that start a dataset from TFRecord files."""

from pipeline.dataset import Dataset
from pipeline.engine.checks import whole
from pipeline.printing import printed_as_called
from pipeline.records.proto.example import Examples, ReadingSpec
from pipeline.records.proto.features import Features, checked_features
from pipeline.records.proto.inference import first_records, infer_spec
from pipeline.records.splits.description import Problem, split_name
from pipeline.records.tfrecord.source import read_records
from pipeline.sources.bad_records import skips_bad
from pipeline.sources.base import Source
from pipeline.sources.files.finding import Files, PathLike, Patterns
from pipeline.sources.files.streams import MAX_RECORD_BYTES
from pipeline.stages.rowwise.partitions import Partitions


@printed_as_called
def read_tfrecord(
    files: Patterns,
    features: Features | None = None,
    *,
    sequence_features: Features | None = None,
    raw: bool = False,
    compression: str | None = None,
    bad_records: str = "error",
    max_record_bytes: int = MAX_RECORD_BYTES,
) -> Dataset:
    """A column for each feature of the files' tf.Examples or SequenceExamples.

    With neither `features` nor `sequence_features`, both are inferred from the first records.
    With `raw`, each record is bytes in the column `record`. Files compressed with "gzip" or "zlib"
    are recognised. `bad_records="skip"` counts records that are damaged or do not fit the spec.
    """
    reading, skip_bad = _given_spec(features, sequence_features), skips_bad(bad_records)
    if raw and reading:
        raise ValueError("raw records are not parsed, so they take no features")
    limit = whole("max_record_bytes", max_record_bytes)
    found = Files.find(files)
    source = read_records(found, compression, limit, skip_bad)
    stage = source if raw else _examples(source, reading, skip_bad)
    return Dataset(Partitions(found).added_to(stage))


@printed_as_called
def read_split(
    folder: PathLike,
    split: str,
    name: str | None = None,
    *,
    features: Features | None = None,
    sequence_features: Features | None = None,
    bad_records: str = "error",
    max_record_bytes: int = MAX_RECORD_BYTES,
) -> Dataset:
    """One split, such as "train", of a problem that `write_splits` or tensor2tensor wrote.

    `name` chooses among several problems in the folder. An incomplete set of shards is refused.
    """
    reading, skip_bad = _given_spec(features, sequence_features), skips_bad(bad_records)
    problem, split = Problem(folder, name), split_name(split)
    limit = whole("max_record_bytes", max_record_bytes)
    source = read_records(problem.files(split), None, limit, skip_bad)
    if problem.description and not reading:
        reading = problem.description.reading
    return Dataset(_examples(source, reading, skip_bad))


def _given_spec(features: Features | None, lists: Features | None) -> ReadingSpec | None:
    if features is None and lists is None:
        return None
    reading = ReadingSpec(
        {} if features is None else checked_features("features", features),
        {} if lists is None else checked_features("sequence_features", lists),
    )
    if not reading.kinds:
        raise ValueError("features is empty; name some, or leave it out to read them all")
    return reading


def _examples(source: Source, reading: ReadingSpec | None, skip_bad: bool) -> Examples:
    reading = reading or infer_spec(source, first_records(source))
    return Examples(source, reading, skip_bad=skip_bad)
