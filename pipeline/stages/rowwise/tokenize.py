"""Text columns become ids."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.columns import Text
from pipeline.columns.hashing import scramble
from pipeline.columns.joining import interleaved
from pipeline.columns.layout.gather import SEGMENT_IDS, SEGMENT_POS
from pipeline.columns.table import Columns
from pipeline.columns.values import Column
from pipeline.engine.block import BLOCK_BYTES, Block, Counts, Cursor, merge_blocks, split_blocks
from pipeline.engine.checks import need_columns
from pipeline.engine.facts import Facts, Kinds
from pipeline.engine.fields import SETTING
from pipeline.engine.needs import Need, Needs
from pipeline.engine.stage import Evidence, Stage, tables_from
from pipeline.stages.rowwise.base import RowWise
from pipeline.tokenizers.base import Tokenizer
from pipeline.tokenizers.specials import holds_doubles, without_doubles


def default_bos(bos: bool | None, tokenizers: Iterable[Tokenizer]) -> bool | None:
    """`bos` if given, or else what the tokenizers' libraries do. It stays None if they differ."""
    wishes = {each.adds_bos if bos is None else bool(bos) for each in tokenizers}
    return wishes.pop() if len(wishes) == 1 else None


@dataclass(frozen=True, eq=False, repr=False)
class Tokenize(RowWise):
    name = "tokenize"
    tokenizer: Tokenizer | Mapping[str, Tokenizer]
    bos: bool | None = False  # None leaves it to each tokenizer.
    eos: bool = True
    doubles: bool = field(default=False, metadata=SETTING)  # Lingvo adds EOS even after an EOS.
    # Whether the user left `bos` open, which meant False in release 0.3.0.
    is_bos_default: bool = field(default=False, repr=False, metadata=SETTING)

    def __post_init__(self) -> None:
        if self.upstream.facts.level != "examples":
            raise ValueError("tokenize works on examples; call it before pack, bucket or batch")
        for tokenizer in self._all():
            for option, special in (("bos", tokenizer.bos_id), ("eos", tokenizer.eos_id)):
                if getattr(self, option) and special is None:
                    raise ValueError(
                        f"tokenize: this tokenizer has no {option.upper()} id; pass {option}=False"
                    )
        if self.upstream.facts.kinds is not None:
            self._by_column(self.upstream.facts.kinds)

    def _all(self) -> list[Tokenizer]:
        given = self.tokenizer
        return list(given.values()) if isinstance(given, Mapping) else [given]

    def _by_column(self, kinds: Kinds) -> Mapping[str, Tokenizer]:
        if not isinstance(self.tokenizer, Mapping):
            if "text" not in kinds.values():
                raise ValueError(f"tokenize: no column holds text; the columns are {dict(kinds)}")
            return {name: self.tokenizer for name, kind in kinds.items() if kind == "text"}
        need_columns(self.name, self.tokenizer, kinds)
        for name in self.tokenizer:
            if kinds[name] not in ("text", "object"):
                raise ValueError(f"tokenize: column {name!r} is of kind {kinds[name]}, not text")
        return self.tokenizer

    def describe(self) -> Facts:
        given = self.upstream.facts
        ids: Kinds = dict.fromkeys(self._by_column(given.kinds), "sequence") if given.kinds else {}
        return given.row_wise(
            kinds=given.kinds and {**given.kinds, **ids},
            varies_by_pass=given.varies_by_pass or any(each.samples for each in self._all()),
            unseeded=given.unseeded or any(each.unseeded for each in self._all()),
        )

    @property
    def own_threads(self) -> int | None:
        return None if all(tokenizer.thread_safe for tokenizer in self._all()) else 0

    def parameters(self) -> dict[str, Any]:
        columns = list(self.tokenizer) if isinstance(self.tokenizer, Mapping) else None
        identities = [tokenizer.identity() for tokenizer in self._all()]
        return {"columns": columns, "tokenizers": identities, "bos": self.bos, "eos": self.eos}

    def functions(self) -> list[Callable[..., Any]]:
        return [each.function for each in self._all() if each.function]

    def unrevised(self) -> Stage:
        bos = False if self.is_bos_default else self.bos
        is_same = self.doubles or (self.bos is False and not self.eos)
        if is_same and not any(each.earlier for each in self._all()):
            return self
        earlier = {id(each): each.unrevised() for each in self._all()}
        given = self.tokenizer
        if isinstance(given, Mapping):
            given = {name: earlier[id(each)] for name, each in given.items()}
        return replace(self, tokenizer=earlier.get(id(given), given), bos=bos, doubles=True)

    def has_changed(self, evidence: Evidence) -> bool:
        # A later stage may have hidden a second BOS or EOS, and then the texts are encoded again.
        # Functions must not run for that, since they may remember the rows that they have seen.
        may_hide = any(each.functions() or not each.facts.keeps_rows for each in evidence.later)
        runs_again = may_hide and not any(each.functions() for each in self.lineage())
        specials = {
            (each.bos_id if self.bos else None, each.eos_id if self.eos else None)
            for each in self._all()
        }
        return any(
            holds_doubles(table[name], *ids)
            for table in (tables_from(self.unrevised()) if runs_again else evidence.stored())
            for name in table.kinds
            for ids in specials
            if not name.endswith((SEGMENT_IDS, SEGMENT_POS))
        )

    def sized(self, blocks: Cursor) -> Iterable[Block]:
        usable = Needs(self, self._texts).blocks(split_blocks(blocks, 2 * BLOCK_BYTES), whole=True)
        return merge_blocks(usable, BLOCK_BYTES // 4)

    def _texts(self, table: Columns) -> dict[str, Need]:
        """The columns to tokenize, including any that a null has made a column of objects."""
        if isinstance(self.tokenizer, Mapping):
            return dict.fromkeys(self.tokenizer, "text")
        declared = self.upstream.facts.kinds
        return {
            name: "text"
            for name, kind in (declared or table.kinds).items()
            if kind == "text"
            or (kind == "object" and not declared and str in map(type, table[name]))
        }

    def apply(self, table: Columns) -> tuple[Columns, Counts]:
        table = Needs(self, self._texts).met(table)
        texts = {name: column for name, column in table.columns.items() if isinstance(column, Text)}
        # Fields of one line share a buffer. Taken together, the tokenizer scans it only once.
        groups: dict[tuple[int, int], list[str]] = {}
        tokenizers = self._by_column(table.kinds)
        for name, tokenizer in tokenizers.items():
            groups.setdefault((id(tokenizer), id(texts[name].buffer)), []).append(name)
        ids: dict[str, Column] = {}
        counts = Counter[str]()
        for names in groups.values():
            tokenizer, keys = tokenizers[names[0]], None
            if tokenizer.samples:
                seeds = self.row_seeds(0, table)
                keys = interleaved([scramble(seeds, list(tokenizers).index(n)) for n in names])
            fields = interleaved([texts[name] for name in names])
            bos = bool(default_bos(self.bos, [tokenizer]))
            encoded = tokenizer.encode_column(fields, bos=bos, eos=self.eos, keys=keys)
            if not self.doubles:
                added = tokenizer.bos_id if bos else None, tokenizer.eos_id if self.eos else None
                encoded = without_doubles(encoded, fields, tokenizer.encode_column, *added)
            if tokenizer.method:
                counts[f"bytes_tokenized/{tokenizer.method}"] += int(fields.lengths.sum())
            for i, name in enumerate(names):
                ids[name] = column = encoded[i :: len(names)]
                counts[f"tokens/{name}"] = int(column.lengths.sum())
        return table.with_columns(ids), counts
