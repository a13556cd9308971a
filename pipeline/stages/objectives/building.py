"""Makes each objective's stage, with the special ids that it needs from any kind of tokenizer."""

from collections.abc import Iterable
from typing import Any

from pipeline.engine.checks import chance, whole
from pipeline.engine.stage import Stage
from pipeline.stages.objectives.masking import MaskTokens
from pipeline.stages.objectives.spans import CorruptSpans
from pipeline.tokenizers.base import Tokenizer
from pipeline.tokenizers.foreign.wrapping import as_tokenizer


def corrupt_spans(
    upstream: Stage,
    tokenizer: Any,
    column: str | None,
    seed: int,
    noise_density: float,
    mean_noise_span_length: float,
    sentinel_ids: Iterable[int] | None,
) -> Stage:
    wrapped = as_tokenizer(tokenizer)
    listed = _find_sentinels(wrapped) if sentinel_ids is None else sentinel_ids
    if not (sentinels := tuple(whole("each of sentinel_ids", each, 0) for each in listed)):
        raise ValueError(
            "corrupt_spans needs sentinels such as <extra_id_0>. Use SentencePieceTokenizer(path,"
            " extra_ids=100), or list their ids in sentinel_ids="
        )
    rates = float(noise_density), float(mean_noise_span_length)
    seed = whole("seed", seed, None)
    return CorruptSpans(upstream, column, seed, *rates, sentinels, wrapped.eos_id)


def mask_tokens(
    upstream: Stage,
    tokenizer: Any,
    column: str | None,
    seed: int,
    mlm_probability: float,
    mask_replace_prob: float,
    random_replace_prob: float,
    mask_id: int | None,
    special_ids: Iterable[int],
) -> Stage:
    wrapped = as_tokenizer(tokenizer)
    if wrapped.vocab_size is None:
        raise ValueError("mask_tokens needs a tokenizer that knows its vocab_size, not a function")
    mask_id = _find_mask(wrapped, tokenizer) if mask_id is None else whole("mask_id", mask_id, 0)
    own = mask_id, wrapped.pad_id, wrapped.bos_id, wrapped.eos_id, wrapped.unk_id
    specials = {*own, *wrapped.special_ids, *special_ids} - {None}
    return MaskTokens(
        upstream,
        column,
        whole("seed", seed, None),
        chance("mlm_probability", mlm_probability),
        chance("mask_replace_prob", mask_replace_prob),
        chance("random_replace_prob", random_replace_prob),
        mask_id,
        wrapped.vocab_size,
        tuple(sorted(whole("each of special_ids", each, 0) for each in specials)),
    )


def _find_sentinels(tokenizer: Tokenizer) -> list[int]:
    """The ids of `<extra_id_0>`, `<extra_id_1>` and so on."""
    found: list[int] = []
    while (each := _id_of(tokenizer, f"<extra_id_{len(found)}>")) is not None and each not in found:
        found.append(each)
    return found


def _find_mask(tokenizer: Tokenizer, original: Any) -> int:
    """The id that a `transformers` tokenizer names, or else that of one of the usual names."""
    usual = (_id_of(tokenizer, name) for name in ("[MASK]", "<mask>"))
    for each in (getattr(original, "mask_token_id", None), *usual):
        if each is not None:
            return int(each)
    raise ValueError("mask_tokens: the vocabulary has neither [MASK] nor <mask>; pass mask_id=")


def _id_of(tokenizer: Tokenizer, name: str) -> int | None:
    """The id of a token, or None if the vocabulary lacks it or cuts it into pieces."""
    ids = tokenizer.encode(name).tolist()
    # SentencePiece puts a space in front of a user-defined symbol.
    if len(ids) == 2 and not tokenizer.function and not tokenizer.decode(ids[:1]).strip():
        del ids[0]
    return ids[0] if len(ids) == 1 and ids[0] != tokenizer.unk_id else None
