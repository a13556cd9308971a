"""Lingvo's `TextPackedInput`, as a recipe of stages."""

from collections.abc import Sequence
from typing import Any

from pipeline.dataset import Dataset
from pipeline.engine.stage import Stage
from pipeline.lingvo.fields import Fields
from pipeline.lingvo.noising import DenoisePairs, MaskPairs
from pipeline.lingvo.packing import PackByFactor
from pipeline.lingvo.pairs import SIDES, Arrange, FilterPairs, Truncate
from pipeline.lingvo.params import Params
from pipeline.lingvo.passes import Cycle
from pipeline.lingvo.patterns import find_sources, mixing_groups, read_columns, read_protos
from pipeline.printing import call_text
from pipeline.sources.files.finding import Files
from pipeline.stages.order.mix import Mix
from pipeline.stages.order.repeat import Repeat
from pipeline.stages.order.shuffle import Shuffle
from pipeline.stages.rowwise.tokenize import Tokenize
from pipeline.stages.shape.batch import Batch
from pipeline.stages.shape.bucket import Bucket
from pipeline.stages.shape.pack import Pack

_SMALL_INPUT_BYTES = 256 << 10  # Up to this, an input is read once for all its passes.
_LEAST_SHUFFLED = 4096  # Smaller windows would only be slower.
_BUCKET_WINDOW_BYTES = 8 << 20  # With given bounds any size gives the same batches; this is quick.


class TextPackedInput(Dataset):
    """Batches of sentence pairs with Lingvo's fields: `batch.src.ids`, `batch.tgt.labels`, ...

    Takes Lingvo's parameters as keywords, and keeps them in `params`. `packing_factor="auto"`
    packs densely, and `strs=False` leaves out the texts.
    """

    def __init__(self, file_pattern: Any, **params: Any) -> None:
        self.params = Params.of({"file_pattern": file_pattern, **params})
        super().__init__(_Recipe(self.params).build())
        self._calls = (call_text(type(self).__name__, (file_pattern,), params),)

    @property
    def global_batch_size(self) -> int:
        """As in Lingvo, the pairs in a batch before packing. With "auto", its rows."""
        return self.params.batch_pairs

    def GlobalBatchSize(self) -> int:
        """Lingvo's spelling of `global_batch_size`."""
        return self.global_batch_size


class _Recipe:
    """Builds the stages, in three steps.

    Each source is read and tokenized. Each group of sources that may share a batch is mixed,
    filtered, noised, and bucketed or packed. Last, the groups' batches are mixed and laid out.
    """

    def __init__(self, params: Params) -> None:
        self.p = p = params
        self.sources = find_sources(p.file_pattern, p.input_file_type)
        self.all = range(len(self.sources))
        self.widths = dict(p.widths)
        if all(map(p.is_masked, self.all)) and not p.packing_factor:
            self.widths["tgt"] = self.widths["src"]
        if p.quality_score_filter_fn and all(map(p.is_monolingual, self.all)):
            raise ValueError("quality_score_filter_fn needs three columns, not single_column_input")

    def build(self) -> Stage:
        p = self.p
        groups = mixing_groups(
            len(self.sources), p.use_within_batch_mixing, p.batch_mixing_partition_boundaries
        )
        weights = [source.weight for source in self.sources]
        if not all(weight >= 0 for weight in weights) or not any(weights):
            raise ValueError("the weights in file_pattern must not be negative, nor all 0")
        groups = [group for group in groups if any(weights[i] for i in group)]
        batches = self._mixed(
            [self._batched(self._pairs(group)) for group in groups],
            [sum(weights[i] for i in group) for group in groups],
        )
        is_fixed = p.packing_factor or p.pad_to_max_seq_length
        return Fields(
            batches,
            self.widths,
            p.sos_id("src" if all(map(p.is_masked, self.all)) else "tgt"),
            {side: tuple(p.language_of(side, i) for i in self.all) for side in SIDES},
            (p.batch_rows[0] if is_fixed else 1, max(p.batch_rows)),
            p.floats,
            bool(p.strs),
        )

    def _mixed(self, stages: Sequence[Stage], weights: Sequence[float], salt: int = 0) -> Stage:
        if len(stages) == 1:
            return stages[0]
        return Mix(tuple(stages), tuple(weights), _own_seed(self.p.file_random_seed, salt))

    def _records(self, files: Files, source: int) -> Stage:
        p = self.p
        if p.input_file_type == "sentence_proto":
            stage = read_protos(files, p.reader_options)
        else:
            names = ["src", "tgt", "score"][: 3 if p.quality_score_filter_fn else 2]
            names = names[:1] if p.is_monolingual(source) else names
            stage = read_columns(files, names, p.reader_options)
        count = None if p.repeat_count < 0 else p.repeat_count
        seed = None if p.require_sequential_order else _own_seed(p.file_random_seed, source)
        if sum(files.identity()) <= _SMALL_INPUT_BYTES:
            return Cycle(stage, count, seed)
        if seed is not None:
            stage = Shuffle(stage, seed, max(p.file_buffer_size, _LEAST_SHUFFLED))
        return Repeat(stage, count)

    def _tokenized(self, source: int) -> Stage:
        p, widths, tokenizers = self.p, self.widths, self.p.tokenizers
        stage = self._records(self.sources[source].files, source)
        target = "src" if p.is_monolingual(source) else "tgt"
        columns = {"src": "src", "tgt": target, "src_text": "src", "tgt_text": target}
        constants: dict[str, int | float] = {"source_id": source}
        if p.quality_score_filter_fn and p.is_monolingual(source):
            constants["score"] = 0.0
        elif p.quality_score_filter_fn:
            columns["score"] = "score"
        stage = Arrange(stage, columns, constants)
        encoded = {"src": tokenizers["src"]} if p.is_masked(source) else tokenizers
        for eos in sorted({tokenizer.append_eos for tokenizer in encoded.values()}):
            alike = {side: each for side, each in encoded.items() if each.append_eos == eos}
            stage = Tokenize(stage, alike, eos=eos, doubles=True)
        if p.is_masked(source):
            same = {name: name for name in stage.facts.kinds or ()}
            stage = Arrange(stage, {**same, "tgt": "src"})
            widths = dict.fromkeys(SIDES, min(widths.values()))
            tokenizers = dict.fromkeys(SIDES, tokenizers["src"])
        return Truncate(stage, widths, tokenizers) if p.keep_truncated else stage

    def _pairs(self, group: range) -> Stage:
        p = self.p
        weights = [self.sources[i].weight for i in group]
        stage = self._mixed([self._tokenized(i) for i in group], weights, group.stop)
        limits = {side: min(self.widths[side], p.bucket_upper_bound[-1]) for side in SIDES}
        texts = ("src_text", "tgt_text") if p.input_file_type == "tsv" else ()
        filled = (*texts, *SIDES) if p.packing_factor else texts
        unscored = tuple(filter(p.is_monolingual, group))
        stage = FilterPairs(stage, limits, filled, p.quality_score_filter_fn, unscored)
        # Every group gets the same stages, so that their batches have the same columns.
        seed = _own_seed(p.seed, group.start)
        if p.mass and (masked := tuple(filter(p.is_masked, self.all))):
            sos_ids = p.sos_id("src"), p.sos_id("src" if len(masked) == len(self.all) else "tgt")
            stage = MaskPairs(stage, masked, seed, p.mass, *sos_ids)
        if noised := tuple(i for i in self.all if p.noise and p.task_of(i) in p.noise.task_ids):
            eos_id = p.tokenizers["src"].eos_id
            stage = DenoisePairs(stage, noised, seed, p.noise, eos_id, not p.packing_factor)
        return stage

    def _batched(self, pairs: Stage) -> Stage:
        p, columns = self.p, pairs.facts.kinds or {}
        if not p.packing_factor:
            return Bucket(
                pairs,
                tuple(p.bucket_upper_bound),
                p.batch_rows,
                by=("clean" if "clean" in columns else "src", "tgt"),
                pad_to="longest",
                flush_every_n=p.flush_every_n,
                across_passes=True,
                adjust_every_n=p.bucket_adjust_every_n,
                window_bytes=_BUCKET_WINDOW_BYTES,
                pad_remainder=bool(p.pad_to_max_seq_length),
            )
        aligned = {name: "tgt" for name in ("tgt_ids", "tgt_weights") if name in columns}
        if p.packing_factor == "auto":
            rows = Pack(pairs, self.widths, aligned=aligned)
            return Batch(rows, p.batch_rows[0], pad_remainder=True)
        widths = {**self.widths, **dict.fromkeys(aligned, self.widths["tgt"])}
        return PackByFactor(
            pairs, widths, p.batch_rows[0], p.batch_pairs, p.flush_every_n, pad_remainder=True
        )


def _own_seed(seed: int, number: int) -> int:
    """A seed for the `number`-th stage of a kind. `seed + number` would be another run's seed."""
    return seed + (number << 32)
