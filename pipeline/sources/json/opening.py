"""Chooses the columns and the source for some JSON files, from how they start."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

from pipeline.sources.base import Source
from pipeline.sources.files.finding import Files, is_url
from pipeline.sources.json.documents import JsonDocuments, rewriter_for
from pipeline.sources.json.lines import JsonLines
from pipeline.sources.json.types import Sample
from pipeline.sources.text.line_blocks import first_lines
from pipeline.sources.text.lines import read_lines

_PROBED_FILES = 16  # Opening every file to see its form would make starting slow.


def sample_of(
    files: Files, names: tuple[str, ...] | None, field: str | None, encoding: str, limit: int
) -> Sample:
    heads = (first_lines(f, encoding, limit, rewriter_for(f, encoding, field)) for f in files)
    return Sample(chain.from_iterable(heads), names)


def json_source(
    files: Files,
    sample: Sample,
    dtypes: Mapping[str, str],
    field: str | None,
    reading: tuple[str, int, bool],
) -> Source:
    encoding, limit, skip = reading
    sample.check_names(files[0].path, dtypes)
    types = {name: sample.type_of(name, dtypes.get(name)) for name in sample.names}
    format = JsonLines(types, all_keys=not sample.are_chosen)
    if skip:
        alike = tuple(name for name in dtypes if sample.type_of(name) == types[name])
        format = replace(format, skips_by=alike)
    format = replace(format, given=tuple(dtypes))
    # With no sound record to take the columns from, skipping would quietly lose everything.
    skip = skip and bool(types)
    probed = [files[0], *(file for file in files[1:_PROBED_FILES] if not is_url(file.path))]
    if any(rewriter_for(file, encoding, field) for file in probed):
        return JsonDocuments(files, format, limit, encoding, skip, field)
    return read_lines(files, format, encoding, limit, skip)
