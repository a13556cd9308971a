"""gigatoken's and tokie's tokenizers, which are quick by themselves and return flat arrays."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.columns import Bytes, Ragged, Text
from pipeline.columns.spans import offsets_of
from pipeline.tokenizers.base import Tokenizer
from pipeline.tokenizers.files import digest
from pipeline.tokenizers.foreign.names import USUAL_NAMES
from pipeline.tokenizers.lazy import lazy
from pipeline.tokenizers.rows import Room

# The splitting patterns that gigatoken knows differ over contractions, case, digits, combining
# marks, Chinese, slashes and line breaks. So the ids of this text tell them apart.
_TELLING_TEXT = (
    "It'S don't camelCase JavaScript 2024 1234567 (the .get _id e\u0301a \u0915\u093f\u0924\u093e "
    "中文の本a中\n/.\n//x;\n\n  z\tthe\n  "
)


class _FastTokenizer(Tokenizer):
    method = "library"
    _library: Any

    def _find_special_ids(self, named: dict[str, Any]) -> None:
        """A name such as `</s>` is a special token if it gives one id. `named` overrides them."""
        for role, usual in USUAL_NAMES.items():
            given = named.get(role.replace("_id", "_token"))
            for name in [given] if given else usual:
                ids = self.encode(name).tolist()
                if len(ids) == 1 and self._spelling(ids[0]) == name:
                    setattr(self, role, ids[0])
                    break

    def _spelling(self, id: int) -> str | None:
        return self._decode([id])


class GigatokenTokenizer(_FastTokenizer):
    def __init__(self, original: Any) -> None:
        # What `as_hf()` and `as_tiktoken()` return holds the real tokenizer.
        self._library = library = getattr(original, "tokenizer", original)
        self._kind, self._json = type(library), library._hf_json
        self.vocab_size = library.vocab_size
        self._find_special_ids(library._named_specials)

    @lazy
    def _library(self) -> Any:
        return self._kind.from_json(self._json)

    def __getstate__(self) -> dict[str, Any]:
        if self._json is None:
            raise TypeError(
                "gigatoken cannot pickle a tokenizer, so one that is sent to another process must "
                "have been loaded from a tokenizer.json"
            )
        return super().__getstate__()

    def _encode(self, texts: Text, room: Room) -> Ragged:
        # The caller's threads share the blocks out, so the library needs none of its own.
        rows = self._library.encode_batch(Bytes.tolist(texts), parallel=False).layout
        return room.around(Ragged(rows.content.data.view(np.int32), rows.offsets.data))

    def _decode(self, ids: list[int]) -> str:
        self._check_ids(ids)
        return self._library.decode(ids).decode(errors="replace")

    @lazy
    def _digest(self) -> str:
        if self._json is not None:
            return digest(self._json if isinstance(self._json, bytes) else self._json.encode())
        # The library does not say which pattern it was given.
        facts = self._library.vocab, self._library.merges, self.encode(_TELLING_TEXT).tolist()
        return digest(map(repr, facts))

    def _identity(self) -> dict[str, Any]:
        return {"vocabulary": self._digest}


class TokieTokenizer(_FastTokenizer):
    """A copy of the tokenizer that neither pads nor truncates. tokie copies by way of a file."""

    def __init__(self, original: Any) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "tokenizer.tkz")
            original.save(str(path))
            self._content = path.read_bytes()
        self.vocab_size = original.vocab_size
        self._find_special_ids({})

    @lazy
    def _library(self) -> Any:
        import tokie

        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "tokenizer.tkz")
            path.write_bytes(self._content)
            library = tokie.Tokenizer.from_file(str(path))
        library.no_padding()
        library.no_truncation()
        return library

    def ids_before_text(self) -> list[int]:
        """The special ids that the library would put before each text."""
        framed, plain = (self._library.encode("a", adds).ids for adds in (True, False))
        return framed[: framed.index(plain[0])] if plain else []

    def _encode(self, texts: Text, room: Room) -> Ragged:
        ids, lengths = self._library.encode_batch_flat(texts.tolist(), add_special_tokens=False)
        return room.around(Ragged(ids.view(np.int32), offsets_of(lengths.astype(np.int64))))

    def _decode(self, ids: list[int]) -> str:
        self._check_ids(ids)
        return self._library.decode_bytes(ids).decode(errors="replace")

    def _spelling(self, id: int) -> str | None:
        return self._library.id_to_token(id)

    def _identity(self) -> dict[str, Any]:
        return {"vocabulary": digest(self._content)}
