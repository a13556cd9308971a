"""Parses the command line, runs a command, and turns bad input into one line."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence

from pipeline.cli import inspect, pack, snapshots, vocab
from pipeline.cli.files import with_flags
from pipeline.cli.reading.pipes import as_files
from pipeline.cli.terminal import note
from pipeline.sources.files.paths import Url, is_url


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="pipeline", description="Files in, NumPy batches out.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (pack, inspect, vocab, snapshots):
        module.add_commands(commands)
    args = parser.parse_args(arguments)
    # A `Url` prints without its password or signature.
    args.typed_files = [Url(path) if is_url(path) else path for path in getattr(args, "files", ())]
    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal's encoding may lack a character.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), as_files(args.typed_files) as args.files:
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            status = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, LookupError, OSError, ImportError, MemoryError) as error:
        note(f"pipeline: {with_flags(str(error))}")
        return 1
    except KeyboardInterrupt:
        return 130
    return status or 0
