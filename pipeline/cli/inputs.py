"""The `--tokenizer` option, and the tokenized dataset that a command starts from."""

import argparse
from importlib import import_module
from pathlib import Path

import pipeline
from pipeline.cli.files import add_file_arguments, chosen_examples
from pipeline.dataset import Dataset
from pipeline.errors import DataError
from pipeline.tokenizers.base import Tokenizer


def add_input_arguments(parser: argparse.ArgumentParser, nargs: str = "+") -> None:
    add_file_arguments(parser, nargs)
    parser.add_argument(
        "--tokenizer",
        default="bytes",
        metavar="NAME_OR_FILE",
        help="bytes (the default), ascii, a SentencePiece .model, a Lingvo .voc, BERT's vocab.txt,"
        " or Hugging Face's tokenizer.json",
    )


def chosen_tokenizer(args: argparse.Namespace) -> Tokenizer:
    name = args.tokenizer
    if name in ("bytes", "ascii"):
        return pipeline.ByteTokenizer() if name == "bytes" else pipeline.AsciiTokenizer()
    path = Path(name)
    if not path.is_file():
        raise FileNotFoundError(
            f"--tokenizer is bytes, ascii or a file, and {name} is none of them"
        )
    suffix = path.suffix.lower()
    if suffix == ".json":
        return _from_hugging_face(path)
    if suffix == ".voc":
        return pipeline.WpmTokenizer(path)
    return (
        pipeline.WordPieceTokenizer(path)
        if suffix == ".txt"
        else pipeline.SentencePieceTokenizer(path)
    )


def _from_hugging_face(path: Path) -> Tokenizer:
    try:
        library = import_module("tokenizers")
    except ImportError:
        raise ImportError(f"{path} needs Hugging Face's `tokenizers`; install it") from None
    try:
        return pipeline.as_tokenizer(library.Tokenizer.from_file(str(path)))
    except Exception as error:  # The library raises nothing narrower.
        raise DataError(f"{path}: not a Hugging Face tokenizer: {error}") from None


def tokenized(examples: Dataset, tokenizer: Tokenizer) -> Dataset:
    if all(dtype is not str for dtype, _ in examples.spec.values()):
        return examples
    return examples.tokenize(tokenizer, eos=tokenizer.eos_id is not None)


def tokenized_dataset(args: argparse.Namespace) -> Dataset:
    return tokenized(chosen_examples(args), chosen_tokenizer(args))
