"""What several commands take and print."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TypeAlias

from ..errors import CacheError, printable
from ..runtime.sizes import parse_bytes
from ..storage.manifest import COMPRESSIONS

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

DEFAULT_ROOT = "default: $CACHEDATA_DIR, or else your cache folder"
_SHOWN = 5


def add_command(
    commands: Commands, name: str, run: Callable[[argparse.Namespace], int], summary: str, description: str
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=description)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(run=run)
    return parser


def add_path(parser: argparse.ArgumentParser) -> None:
    """Take a path as an argument or as `--path`, since `build` needs the flag."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument("location", metavar="PATH", nargs="?", help=f"a root, or one cache ({DEFAULT_ROOT})")
    group.add_argument("--path", metavar="P", help="the same as PATH")


def path_of(arguments: argparse.Namespace) -> str | None:
    return arguments.path if arguments.location is None else arguments.location


def add_compression(parser: argparse.ArgumentParser) -> None:
    help = "lossless, smaller and slower: jpeg keeps JPEG files encoded, and zstd is for zarr only"
    parser.add_argument("--compression", choices=COMPRESSIONS, help=help)
    help = "re-encode the stored photographs as JPEG, at this quality; it is lossy"
    parser.add_argument("--quality", type=at_least(1), metavar="1..100", help=help)


def add_limits(parser: argparse.ArgumentParser) -> None:
    def size(text: str) -> int | None:
        try:
            return parse_bytes(text, "the size")
        except CacheError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    help = (
        "the most to store, such as 20GB; JPEGs are then kept encoded, and the rest is computed in each epoch"
    )
    parser.add_argument("--max-bytes", type=size, metavar="SIZE", help=help)
    help = "store larger images downscaled to this; it changes what a crop sees"
    parser.add_argument("--short-side", type=at_least(1), metavar="PIXELS", help=help)


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return whole_number


@contextmanager
def users_code() -> Iterator[None]:
    """Send what a dataset prints to stderr, so that it does not spoil the JSON."""
    with redirect_stdout(sys.stderr):
        yield


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more


def show(arguments: argparse.Namespace, result: Any, *lines: str) -> None:
    print(json.dumps(result, indent=2) if arguments.json else printable(*lines))
