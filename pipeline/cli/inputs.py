"""The options for tokenizing, and the tokenized examples that a command starts from."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.cli.files import add_file_arguments, comma_separated
from pipeline.cli.reading.choosing import Chosen, chosen_examples
from pipeline.cli.terminal import note
from pipeline.cli.tokenizer import NamedTokenizer, load_tokenizer
from pipeline.columns.layout.losses import IDS, IGNORED, LABELS, LOSS_MASKS, LOSS_WEIGHTS
from pipeline.dataset import Dataset
from pipeline.stages.chat.records import columns_read


def add_input_arguments(parser: argparse.ArgumentParser, nargs: str = "+") -> None:
    add_file_arguments(parser, nargs)
    add = parser.add_argument_group("tokenizing").add_argument
    add(
        "--tokenizer",
        metavar="NAME_OR_PATH",
        help="bytes (the default), ascii, a Hugging Face name, folder or tokenizer.json, a tiktoken"
        " name, a SentencePiece .model, a Lingvo .voc, or BERT's vocab.txt",
    )
    add("--chat-template", metavar="FILE", help="a Jinja template to use in place of its own")
    add(
        "--may-omit",
        type=comma_separated,
        metavar="reasoning,tools",
        help="the parts of a conversation that the template may leave out",
    )


def tokenizer_arguments(args: argparse.Namespace) -> list[str]:
    """The words of a command line that tokenizes as `args` do."""
    given = {
        "--tokenizer": args.tokenizer,
        "--chat-template": args.chat_template,
        "--may-omit": ",".join(args.may_omit or ()),
    }
    return [word for option in given.items() if option[1] for word in option]


@dataclass(frozen=True)
class Tokenized:
    examples: Dataset
    tokenizer: NamedTokenizer
    #: The columns of tokens, each of which is packed into rows of its own.
    columns: list[str]
    #: Those of them whose ids are known to be this tokenizer's.
    decoded: list[str]
    #: The columns with a value for each token, such as loss weights, and whose tokens those are.
    aligned: dict[str, str]
    #: Whether BOS and EOS were added to plain text. Templates and stored ids bring their own.
    adds_specials: bool

    @property
    def tokenizer_summary(self) -> str:
        return self.tokenizer.summary(self.adds_specials) if self.decoded else ""

    def unknown_id(self, column: str) -> int | None:
        return self.tokenizer.unknown_id if column in self.decoded else None

    def learned(self, arrays: Mapping[str, np.ndarray], column: str) -> np.ndarray | None:
        """Which of the column's tokens have a loss, or None if the data does not say."""
        masks = [
            arrays[name] != (IGNORED if name == LABELS else 0)
            for name in (*LOSS_MASKS, LABELS)
            if self.aligned.get(name) == column
        ]
        return np.logical_and.reduce(masks) if masks else None


def tokenized_input(
    args: argparse.Namespace, cut: Callable[[Dataset], Dataset] = lambda examples: examples
) -> Tokenized:
    """The files' examples as ids. `cut` picks the examples to tokenize."""
    named = load_tokenizer(args.tokenizer or "bytes")
    has_template = bool(args.chat_template or getattr(named.pretrained, "chat_template", None))
    chosen = chosen_examples(args, has_template)
    chosen = chosen._replace(examples=cut(chosen.examples))
    if (args.chat_template or args.may_omit) and not (chosen.is_chat and has_template):
        raise ValueError(
            "--chat-template and --may-omit need conversations and a template; name the"
            " conversation's columns with --chat"
        )
    if chosen.is_chat:
        chats = _rendered(chosen, named, args) if has_template else _completed(chosen, named, args)
        chats = chats.select(IDS, LOSS_WEIGHTS)
        return Tokenized(chats, named, [IDS], [IDS], {LOSS_WEIGHTS: IDS}, not has_template)

    examples, tokenizer = chosen.examples, named.tokenizer
    kinds, aligned = examples._stage.facts.kinds or {}, chosen.sample.aligned(chosen.columns)
    texts = [n for n in chosen.columns if n in chosen.sample.texts or kinds.get(n) == "text"]
    if texts:
        # A column whose values have several types is tokenized only if it is named.
        is_plain = all(kinds.get(name) == "text" for name in texts)
        by_column = tokenizer if is_plain else dict.fromkeys(texts, tokenizer)
        examples = examples.tokenize(by_column, eos=tokenizer.eos_id is not None)
    columns = [name for name in chosen.columns if name not in aligned]
    ids = [name for name in chosen.sample.ids if name in columns] if args.tokenizer else []
    return Tokenized(examples, named, columns, [*texts, *ids], aligned, bool(texts))


def tokenized_dataset(args: argparse.Namespace) -> Dataset:
    """For a command that has no summary of its own to name the tokenizer in."""
    data = tokenized_input(args)
    if data.decoded:
        note(f"Tokenizing with {data.tokenizer_summary}.")
    return data.examples


def _rendered(chosen: Chosen, named: NamedTokenizer, args: argparse.Namespace) -> Dataset:
    if named.pretrained is None:
        raise ValueError(
            "--chat-template needs a --tokenizer that is a Hugging Face name or folder"
        )
    template = Path(args.chat_template).read_text("utf-8-sig") if args.chat_template else None
    # A file may mix the usual layouts, so columns are passed on only if the user named them.
    columns = chosen.columns if args.chat or args.columns else "messages"
    return chosen.examples.tokenize_chat(
        named.pretrained, columns, chat_template=template, may_omit=args.may_omit or ()
    )


def _completed(chosen: Chosen, named: NamedTokenizer, args: argparse.Namespace) -> Dataset:
    """A prompt and an answer that are plain text need no template."""
    columns, tokenizer = chosen.columns, named.tokenizer
    read = columns_read(tuple(columns), ())
    loses_parts = any(name in chosen.sample.values for name in read[len(columns) :])
    if len(columns) != 2 or loses_parts or set(columns) & set(chosen.sample.chats):
        raise ValueError(
            f"{args.files[0]} holds conversations, but the tokenizer {named.name} has no chat"
            " template. Pass a chat model's --tokenizer or a --chat-template, or choose columns"
            " of plain text with --columns"
        )
    note(f"{named.name} has no chat template, so {columns[1]} directly follows {columns[0]}.")
    return chosen.examples.tokenize_completion(
        tokenizer, *columns, eos=tokenizer.eos_id is not None
    )
