"""The command line. Each command is a module that imports torch only once it runs."""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import CacheError
from . import bench


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0 on success, 1 on an error, 2 on wrong usage and 130 on Ctrl-C."""
    parser = argparse.ArgumentParser(
        prog="cachedata", description="Cached, batched data loading for PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"cachedata {__version__}")
    bench.register(parser.add_subparsers(title="commands", metavar="COMMAND", required=True))
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except CacheError as error:
        print(f"cachedata: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
