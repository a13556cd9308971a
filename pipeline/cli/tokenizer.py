"""What `--tokenizer` names, loaded as a Python program would load it."""

import os
import re
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

import pipeline
from pipeline.cli.terminal import note
from pipeline.errors import DataError
from pipeline.tokenizers.base import Tokenizer

_TIKTOKEN_NAME = re.compile(r"[a-z]+\d+k_[a-z]+")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_SUFFIXES = (".model", ".spm", ".json", ".txt", ".voc", ".vocab")


@dataclass(frozen=True)
class NamedTokenizer:
    name: str
    tokenizer: Tokenizer
    #: The `transformers` object, if there is one. Only that can apply a chat template.
    pretrained: Any = None

    @property
    def unknown_id(self) -> int | None:
        """GPT-2 calls its EOS the unknown token, although it can spell any text."""
        own = self.tokenizer
        return None if own.unk_id in (own.bos_id, own.eos_id) else own.unk_id

    def _special_ids(self) -> dict[str, int | None]:
        return {
            role: getattr(self.tokenizer, f"{role}_id") for role in ("bos", "eos", "pad", "unk")
        }

    def summary(self, adds_specials: bool) -> str:
        """`adds_specials` says that BOS and EOS are added by `tokenize`, not by a template."""
        added = {"eos", *["bos"] * getattr(self.tokenizer, "adds_bos", False)}
        parts = [f"{self.tokenizer.vocab_size:,} ids"]
        for role, id in self._special_ids().items():
            if id is not None:
                parts.append(f"{role} {id}" + " (added)" * (adds_specials and role in added))
            elif role in ("bos", "eos"):
                parts.append(f"{role} none")
        return f"{self.name}: {', '.join(parts)}"

    def decode(self, ids: list[int]) -> str:
        """The text with its special tokens, which `Tokenizer.decode` leaves out."""
        if library := getattr(self.tokenizer, "backend", None) or self.pretrained:
            return library.decode(ids, skip_special_tokens=False)
        roles = {id: role for role, id in self._special_ids().items()}
        roles[self.tokenizer.eos_id] = "eos"  # One id may have several roles.
        return "".join(
            f"<{role}>" * len(list(run)) if role else self.tokenizer.decode(list(run))
            for role, run in groupby(ids, roles.get)
        )


def load_tokenizer(name: str) -> NamedTokenizer:
    path = Path(os.path.expanduser(name))
    if name in ("bytes", "ascii"):
        built_in = pipeline.ByteTokenizer() if name == "bytes" else pipeline.AsciiTokenizer()
        return NamedTokenizer(name, built_in)
    if path.is_dir():
        if _has_settings(path) or not (path / "tokenizer.json").is_file():
            return _from_transformers(name, str(path))
        path /= "tokenizer.json"
    if path.name == "tokenizer.json" and path.is_file() and _has_settings(path.parent):
        # The file itself does not say which token is EOS. The settings beside it do.
        if find_spec("transformers"):
            return _from_transformers(name, str(path.parent))
        note(f"warning: the settings beside {name} need `transformers`; check the special ids.")
    if path.is_file():
        return NamedTokenizer(name, _from_file(path))
    if _TIKTOKEN_NAME.fullmatch(name):
        encoding = _library("tiktoken", name).get_encoding(name)
        return NamedTokenizer(name, pipeline.as_tokenizer(encoding))
    if _HUB_NAME.fullmatch(name) and not name.lower().endswith(_FILE_SUFFIXES):
        return _from_transformers(name, name)
    raise FileNotFoundError(f"--tokenizer: there is no file or folder {name}")


def _has_settings(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer_config.json", "config.json"))


def _library(module: str, name: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise ImportError(
            f"--tokenizer {name} is read by the package `{module}`; install it"
        ) from None


def _from_transformers(name: str, place: str) -> NamedTokenizer:
    # Otherwise it advises installing PyTorch, which no tokenizer needs.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    auto = _library("transformers", name).AutoTokenizer
    try:
        pretrained = auto.from_pretrained(place, trust_remote_code=False)
    except Exception as error:  # Each tokenizer class and the hub's client has errors of its own.
        where = ":" if os.path.isdir(place) else " is no file or folder, and from the hub"
        cause = " ".join(str(error).split())
        raise DataError(f"--tokenizer {name}{where} it cannot be loaded: {cause}") from None
    # Given a model's settings alone, the library makes a tokenizer without a vocabulary.
    if len(pretrained) <= len(pretrained.added_tokens_decoder) + 1:
        raise DataError(f"--tokenizer {name} has a model's settings, but no vocabulary")
    return NamedTokenizer(name, pipeline.as_tokenizer(pretrained), pretrained)


def _from_file(path: Path) -> Tokenizer:
    suffix = path.suffix.lower()
    if suffix == ".voc":
        return pipeline.WpmTokenizer(path)
    if suffix == ".txt":
        return pipeline.WordPieceTokenizer(path)
    if suffix != ".json":
        return pipeline.SentencePieceTokenizer(path)
    library = _library("tokenizers", str(path))
    try:
        return pipeline.as_tokenizer(library.Tokenizer.from_file(str(path)))
    except Exception as error:  # The library raises nothing narrower.
        raise DataError(f"{path}: not a Hugging Face tokenizer.json: {error}") from None
