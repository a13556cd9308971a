"""The options that every command shares: which files, which columns, which tokenizer."""

import argparse
from importlib import import_module
from pathlib import Path

import pipeline
from pipeline.cli.terminal import note
from pipeline.dataset import Dataset
from pipeline.errors import DataError
from pipeline.tokenizers.base import Tokenizer


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_file_arguments(parser: argparse.ArgumentParser, nargs: str = "+") -> None:
    add = parser.add_argument
    add("files", nargs=nargs, metavar="FILES", help="paths, globs, name@N, or a snapshot's folder")
    add("--format", choices=FORMATS, help="by default, what the files' names say")
    add(
        "--columns",
        type=lambda text: text.split(","),
        metavar="A,B",
        help="the columns to use; for a table without a header, its columns' names",
    )
    add("--encoding", default="utf-8", help="of text files (default: utf-8)")
    add("--skip-bad-records", action="store_true", help="count malformed records and go on")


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


def chosen_examples(args: argparse.Namespace) -> Dataset:
    """The files' columns of text and of ids."""
    examples = _read(args)
    if next(iter(examples.take(1).prefetch(threads=0)), None) is None:
        raise DataError(f"{', '.join(args.files)}: there are no examples")
    spec = examples.spec
    usable = [name for name, (dtype, shape) in spec.items() if dtype is str or shape[:1] == (None,)]
    names = args.columns or (["text"] if "text" in usable else usable)
    if not names or set(names) - set(usable):
        raise DataError(f"{args.files[0]}: the columns that hold text or ids are {usable}")
    if not args.columns and len(names) < len(spec):
        note(f"Using {', '.join(names)} of the columns {', '.join(spec)}; choose with --columns.")
    return examples.select(names)


def tokenized(examples: Dataset, tokenizer: Tokenizer) -> Dataset:
    if all(dtype is not str for dtype, _ in examples.spec.values()):
        return examples
    return examples.tokenize(tokenizer, eos=tokenizer.eos_id is not None)


def tokenized_dataset(args: argparse.Namespace) -> Dataset:
    return tokenized(chosen_examples(args), chosen_tokenizer(args))


FORMATS = ("text", "tsv")


def _read(args: argparse.Namespace) -> Dataset:
    if args.files[0].endswith("tsv"):
        return pipeline.read_tsv(args.files, args.columns or ["src", "tgt"], encoding=args.encoding)
    return pipeline.read_text(args.files, encoding=args.encoding)
