"""What a SentencePiece model file says about its pieces and its handling of whitespace."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeline.columns import Bytes
from pipeline.columns.varint import read_varint
from pipeline.tokenizers.rows import rows_ended_by, spaced
from pipeline.tokenizers.search.trie import is_continuation, one_id_a_character

MARK = "▁".encode()
WHITESPACE = b" \t\n\f\r"
UNIGRAM, BPE = 1, 2
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
# The numbers of the fields in sentencepiece_model.proto: of the model, its trainer, its normaliser.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_MODEL_TYPE, _SPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_RULES_NAME, _RULES, _DUMMY_PREFIX, _REMOVES_SPACES, _ESCAPES_SPACES = range(1, 6)
# No rule of these normalisers reads across whitespace or NUL.
_STANDARD_RULES = (b"nmt_nfkc", b"nfkc", b"nmt_nfkc_cf", b"nfkc_cf", b"identity")
UNKNOWN_PENALTY = np.float32(10)
# Trained scores lie within about 30. Beside far larger ones, every word would count as a near-tie.
HUGE_SCORE = 300
_FIXED_SIZES = {1: 8, 5: 4}  # The sizes of fixed protobuf fields, by wire type.
_PIECE = np.dtype([("start", "i8"), ("length", "i8"), ("score", "f4"), ("type", "i4")])


class SpmModel:
    """The parts of a `ModelProto` that decide the ids. Only the library checks the file.

    `pieces`, `ids`, `scores` and `is_symbol` describe the pieces that text can match. In them, and
    in text that went through `shorten`, a plain space stands for the three bytes of the mark.
    """

    def __init__(self, content: bytes) -> None:
        texts, pieces, specs = _read_pieces(content)
        scores, types = pieces["score"], pieces["type"]
        # Some converted models have NUL as a piece. The library never matches it.
        types[texts.buffer.take(texts.starts) == 0] = _CONTROL
        trainer, normalizer = dict(_fields(specs[_TRAINER])), dict(_fields(specs[_NORMALIZER]))
        self.kind = trainer.get(_MODEL_TYPE, UNIGRAM)
        self.keeps_whitespace = not normalizer.get(_REMOVES_SPACES, True)
        self.has_unused = bool((types == _UNUSED).any())
        self.ids = np.flatnonzero((types == _NORMAL) | (types == _USER_DEFINED))
        self.is_symbol = types[self.ids] == _USER_DEFINED

        lines = spaced(texts[self.ids], filler=0).buffer.tobytes()
        self._shortens = (
            b"\0%s\0" % MARK in lines
            and b" " not in lines
            and normalizer.get(_ESCAPES_SPACES, True)
        )
        self.pieces = rows_ended_by(self.shorten(lines[1:]), 0)
        data = self.pieces.buffer
        before_spaces = data[:-1][data[1:] == ord(" ")]
        #: Whether every path through a text breaks before each run of spaces.
        self.breaks_at_spaces = self._shortens and np.isin(before_spaces, [0, ord(" ")]).all()
        symbols = self.pieces[self.is_symbol].values
        suits_unigram = self.kind == UNIGRAM and np.abs(scores).max() < HUGE_SCORE
        #: Whether the text between spaces can be normalised and encoded on its own.
        self.is_separable = bool(
            self.breaks_at_spaces
            and (suits_unigram or (self.kind == BPE and not self.has_unused))
            and (normalizer.get(_RULES_NAME) in _STANDARD_RULES or not normalizer.get(_RULES))
            and normalizer.get(_DUMMY_PREFIX, True)
            and not trainer.get(_SPACE_AS_SUFFIX)
            # User-defined symbols are not normalised, so a tab in one does not end a word.
            and not (normalizer.get(_RULES) and np.isin(symbols, list(WHITESPACE[1:])).any())
        )

        # The library scores unknown characters below every piece.
        unknown = scores[types == _NORMAL].min(initial=np.finfo(np.float32).max) - UNKNOWN_PENALTY
        self.byte_scores = np.where(is_continuation(np.arange(256)), 0, unknown).astype(np.float32)
        if self.kind == UNIGRAM:  # The library scores symbols by their length.
            scores = np.where(types == _USER_DEFINED, 0.1 * (texts.lengths - 1), scores)
        self.score_of_id = scores.astype(np.float32)
        self.scores = self.score_of_id[self.ids]
        #: The id for a run of unknown characters, or None if they are spelled in bytes.
        self.unknown_id: int | None = None
        if trainer.get(_BYTE_FALLBACK):
            byte_pieces = np.flatnonzero(types == _BYTE)
            self.byte_ids = byte_pieces[np.argsort(texts[byte_pieces].tolist())]
            self.score_of_id[self.byte_ids] = self.byte_scores
        else:
            self.unknown_id = int(np.flatnonzero(types == _UNKNOWN)[0])
            self.byte_ids = one_id_a_character(self.unknown_id)
            self.score_of_id[self.unknown_id] = unknown

    def shorten(self, normalized: bytes) -> bytes:
        """Normalised text as the pieces spell it, with a plain space for each mark."""
        return normalized.replace(MARK, b" ") if self._shortens else normalized


def with_extra_ids(content: bytes, count: int) -> bytes:
    """The model with T5's sentinels as its last pieces. `<extra_id_0>` is the very last."""
    # Protobuf appends to a list when its field comes again. The names are short enough that each
    # size takes one byte, and 0x18 is the tag of a piece's type.
    names = (b"%s<extra_id_%d>" % (MARK, number) for number in reversed(range(count)))
    pieces = (b"\x0a%c%s\x15\0\0\0\0\x18%c" % (len(name), name, _USER_DEFINED) for name in names)
    return content + b"".join(b"\x0a%c%s" % (len(piece), piece) for piece in pieces)


def _read_pieces(content: bytes) -> tuple[Bytes, np.ndarray, dict[int, bytes]]:
    """The text of each piece, its score and type, and the trainer's and normaliser's fields."""
    data = np.frombuffer(content + bytes(512), np.uint8)
    heads, plain = _plain_pieces(data)
    ends = heads + data[heads + 1] + 2
    run_ends = np.flatnonzero(np.append(heads[1:], -1) != ends) + 1
    runs, specs, position = [], {_TRAINER: b"", _NORMALIZER: b""}, 0
    while position < len(content):
        first = np.searchsorted(heads, position)
        if first < len(heads) and heads[first] == position:
            last = run_ends[np.searchsorted(run_ends, first, "right")]
            runs.append(plain[first:last])
            position = int(ends[last - 1])
            continue
        number, value, end = _field(content, position)
        if number == _PIECES:
            piece = dict(_fields(value))
            (score,) = np.frombuffer(piece.get(2, bytes(4)), "<f4")
            span = content.index(piece[1], position), len(piece[1])
            runs.append(np.array([(*span, score, piece.get(3, _NORMAL))], _PIECE))
        elif number in specs:
            specs[number] += value  # Protobuf merges a message that comes twice.
        position = end
    pieces = np.concatenate(runs)
    return Bytes.from_spans(data, pieces["start"], pieces["length"]), pieces, specs


def _plain_pieces(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each place that reads `0A size 0A length text 15 score [18 type]`, and the piece there.

    A quarter of a million pieces are too many to parse one by one. Some places are not pieces
    but only look so; following the fields from the start never arrives at those.
    """
    heads = np.flatnonzero((data[:-2] == 0x0A) & (data[2:] == 0x0A))
    sizes, lengths = (data[heads + skip].astype(np.int64) for skip in (1, 3))
    ends = heads + 4 + lengths
    has_type = (sizes == lengths + 9) & (data[ends + 5] == 0x18)
    is_plain = (sizes < 0x80) & (data[ends] == 0x15) & (has_type | (sizes == lengths + 7))
    pieces = np.empty(len(heads), _PIECE)
    pieces["start"], pieces["length"] = heads + 4, lengths
    pieces["score"] = np.ndarray(len(data) - 3, "<f4", data, strides=(1,))[ends + 1]
    pieces["type"] = np.where(has_type, data[ends + 6], _NORMAL)
    return heads[is_plain], pieces.compress(is_plain)


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    position = 0
    while position < len(message):
        number, value, position = _field(message, position)
        yield number, value


def _field(message: bytes, position: int) -> tuple[int, Any, int]:
    """The number and value of the protobuf field at `position`, and where it ends."""
    tag, position = read_varint(message, position, len(message))
    if tag & 7 == 0:
        return tag >> 3, *read_varint(message, position, len(message))
    if tag & 7 == 2:
        size, position = read_varint(message, position, len(message))
    else:
        size = _FIXED_SIZES[tag & 7]
    return tag >> 3, message[position : position + size], position + size
