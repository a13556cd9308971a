"""Lingvo's SentencePair message."""

from dataclasses import dataclass

from pipeline.columns import Text
from pipeline.engine.facts import Kinds
from pipeline.records.proto.parsing import Parsing
from pipeline.records.proto.wire import Records, as_text, tag


@dataclass(frozen=True, eq=False, repr=False)
class SentencePairs(Parsing):
    """Turns `record` into the texts `src` and `tgt`. A missing side is empty."""

    name = "sentence_pairs"

    @property
    def kinds(self) -> Kinds:
        return {"src": "text", "tgt": "text"}

    def parse(self, records: Records) -> dict[str, Text]:
        sides, columns = records.fields(records.whole), {}
        for name, number in (("src", 1), ("tgt", 2)):
            sentences = records.fields(sides.tagged(tag(number))).tagged(tag(1))
            columns[name], invalid = as_text(sentences.spans(records.buffer, records.count))
            records.complain(invalid, f"the {name} sentence is not valid UTF-8")
        return columns
