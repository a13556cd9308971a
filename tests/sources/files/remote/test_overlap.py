import gzip
import threading

import pytest
from helpers import column

import pipeline
from pipeline import DataError


def save(path, number):
    if path.suffix == ".parquet":
        arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        parquet.write_table(arrow.table({"text": [f"row {number}"]}), path)
    else:
        data = f"text\nrow {number}\n".encode()
        path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


READERS = {
    "parquet": pipeline.read_parquet,
    "tsv": lambda files: pipeline.read_tsv(files, columns=["text"], header=True),
    "csv.gz": lambda files: pipeline.read_csv(files, columns=["text"], header=True),
}


@pytest.mark.parametrize(("ending", "earlier_reads"), [("parquet", 0), ("tsv", 1), ("csv.gz", 0)])
def test_footers_and_headers_are_fetched_together(tmp_path, site, ending, earlier_reads):
    names = [f"{number}.{ending}" for number in range(5)]
    for number, name in enumerate(names):
        save(tmp_path / name, number)
    together = threading.Barrier(4, timeout=20)

    def hold(request):
        """Answers for the last four headers only once all of them have been asked for."""
        reads = site.requests.count(("GET", request.path))
        if request.command == "GET" and request.path[1] != "0" and reads == earlier_reads + 1:
            together.wait()

    site.refusal = hold
    dataset = READERS[ending]([f"{site.url}/{name}" for name in names])
    assert column(dataset, "text") == [f"row {number}" for number in range(5)]
    assert not together.broken


@pytest.mark.parametrize("ending", ["tsv", "csv.gz"])
def test_the_rows_before_a_bad_header_come_out(tmp_path, site, ending):
    save(tmp_path / f"0.{ending}", 0)
    (tmp_path / f"1.{ending}").write_bytes(b"PK\3\4\0\0")
    iterator = iter(READERS[ending](f"{site.url}/*.{ending}"))
    assert next(iterator) == {"text": "row 0"}
    with pytest.raises(DataError, match=f"1.{ending}"):
        next(iterator)
