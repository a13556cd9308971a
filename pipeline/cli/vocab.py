"""`pipeline vocab`: trains a SentencePiece model."""

import argparse
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.cli.files import add_file_arguments, comma_separated, positive
from pipeline.cli.reading.choosing import Chosen, chosen_examples
from pipeline.cli.terminal import Progress, listed, note, print_fields
from pipeline.engine.pool import default_threads
from pipeline.errors import DataError
from pipeline.stages.chat.messages import ConversationError
from pipeline.stages.chat.records import messages_of

_PIECE_CHARACTERS = 1000  # The trainer skips a sentence of more than 4,192 bytes.


def add_commands(commands: Any) -> None:
    summary = "train a SentencePiece model on files"
    parser = commands.add_parser("vocab", help=summary, description=summary)
    add_file_arguments(parser)
    add = parser.add_argument
    add("--output", type=Path, default=Path("spm.model"), metavar="FILE", help="default: spm.model")
    add("--size", type=positive, default=8000, metavar="N", help="pieces (default: 8000)")
    add("--type", choices=("unigram", "bpe"), default="unigram", help="default: unigram")
    add(
        "--user-defined-symbols",
        "--symbols",
        dest="symbols",
        type=comma_separated,
        action="extend",
        default=[],
        metavar="A,B",
        help="strings that are always one piece, such as '<2de>,<2fr>'",
    )
    add(
        "--character-coverage",
        type=_coverage,
        default=0.9995,
        metavar="SHARE",
        help="the share of the text whose characters get pieces of their own; the rest is spelled"
        " as bytes (default: 0.9995)",
    )
    add(
        "--max-megabytes",
        type=positive,
        default=100,
        metavar="N",
        help="the size of the random sample of text to train on (default: 100)",
    )
    parser.set_defaults(run=_run)


def _coverage(text: str) -> float:
    with suppress(ValueError):
        if 0.98 <= (share := float(text)) <= 1:  # SentencePiece takes no other.
            return share
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0.98 to 1")


def _run(args: argparse.Namespace) -> None:
    import sentencepiece

    if args.output.exists():
        raise FileExistsError(f"{args.output} exists; remove it, or choose another --output")
    if odd := [symbol for symbol in args.symbols if len(symbol.split()) != 1]:
        raise ValueError(f"a user-defined symbol cannot have a space, as {odd[0]!r} does")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    sentences = list(_sample(args))
    if not sentences:
        raise DataError(f"{', '.join(args.files)}: there is no text to train on")
    note(f"Training on {len(sentences):,} lines.")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type=args.type,
            vocab_size=args.size,
            user_defined_symbols=list(dict.fromkeys(args.symbols)),
            character_coverage=args.character_coverage,
            hard_vocab_limit=False,
            byte_fallback=True,  # No text is ever unknown.
            pad_id=0,  # Batches are padded with 0.
            bos_id=1,
            eos_id=2,
            unk_id=3,
            num_threads=max(default_threads(), 1),
            minloglevel=2,
        )
    except RuntimeError as error:
        least = re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error))
        cause = f"its characters and the bytes need --size {least[1]} or more" if least else error
        raise DataError(
            f"SentencePiece cannot train {args.size} pieces on this text: {cause}"
        ) from None
    with args.output.open("xb") as file:
        file.write(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    size = processor.get_piece_size()
    short = f" (the text is too small for {args.size:,})" if size < args.size else ""
    fields = {
        "pieces": f"{size:,}{short}",
        "symbols": listed({symbol: processor.piece_to_id(symbol) for symbol in args.symbols}, ""),
        "saved": args.output,
    }
    print_fields({name: value for name, value in fields.items() if value})


def _sample(args: argparse.Namespace) -> Iterator[str]:
    room = args.max_megabytes * 1_000_000
    chosen = chosen_examples(args)
    for example in Progress(chosen.examples.shuffle(), "reading"):
        for text in _texts(example, chosen, args):
            for line in filter(str.strip, text.split("\n")):
                yield from (
                    line[at : at + _PIECE_CHARACTERS]
                    for at in range(0, len(line), _PIECE_CHARACTERS)
                )
            room -= len(text.encode())
        if room <= 0:
            return


def _texts(example: dict[str, Any], chosen: Chosen, args: argparse.Namespace) -> list[str]:
    values = list(example.values())
    if chosen.is_chat:
        try:
            messages = messages_of(example, tuple(chosen.columns), from_arrow=True)
        except ConversationError as error:
            if args.bad_records == "skip":
                return []
            raise DataError(
                f"{args.files[0]}: {error}. Pass bad_records='skip' to leave out such conversations"
            ) from None
        values = [message.get("content") for message in messages]
    return [value for value in values if isinstance(value, str)]
