"""`pipeline vocab`: trains a SentencePiece model."""

import argparse
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pipeline
from pipeline.cli.files import add_file_arguments, chosen_examples, positive
from pipeline.cli.terminal import Progress, note, print_fields
from pipeline.errors import DataError
from pipeline.tokenizers.threads import default_threads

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
        "--max-megabytes",
        type=positive,
        default=100,
        metavar="N",
        help="the size of the random sample of text to train on (default: 100)",
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    import sentencepiece

    if args.output.exists():
        raise FileExistsError(f"{args.output} exists; remove it, or choose another --output")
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
        raise DataError(
            f"SentencePiece cannot train {args.size} pieces on this text: {error}"
        ) from None
    with args.output.open("xb") as file:
        file.write(model.getvalue())
    size = pipeline.SentencePieceTokenizer(args.output).vocab_size
    short = f" (the text is too small for {args.size:,})" if size < args.size else ""
    print_fields({"pieces": f"{size:,}{short}", "saved": args.output})


def _sample(args: argparse.Namespace) -> Iterator[str]:
    room = args.max_megabytes * 1_000_000
    for example in Progress(chosen_examples(args).shuffle(), "reading"):
        for text in (value for value in example.values() if isinstance(value, str)):
            for line in filter(str.strip, text.split("\n")):
                yield from (
                    line[at : at + _PIECE_CHARACTERS]
                    for at in range(0, len(line), _PIECE_CHARACTERS)
                )
            room -= len(text.encode())
        if room <= 0:
            return
