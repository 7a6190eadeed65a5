"""The command line. Each command is a module that imports torch only once it runs."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from ..errors import CacheError, printable
from .commands import COMMANDS


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments") and message.endswith(".tar"):
            message = "the shell has expanded the shards' pattern. Put it in quotes, as in 'train-*.tar'"
        super().error(printable(message))  # It quotes the arguments, which a shell may fill with file names.


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack the characters of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _Parser(
        prog="cachedata",
        description="Cached, batched data loading for PyTorch.",
        epilog="The exit code is 0 on success, 1 on an error, 2 on wrong usage and 130 on Ctrl-C.",
    )
    parser.add_argument("--version", action="version", version=f"cachedata {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.register(commands)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `cachedata ls | head -1`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (CacheError, OSError) as error:
        text = error if isinstance(error, CacheError) else printable(error)
        print(f"cachedata: error: {text}", file=sys.stderr)
        return 1
