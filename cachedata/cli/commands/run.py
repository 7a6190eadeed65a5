"""`cachedata run`: an unmodified script, with its loaders swapped and their datasets cached."""

import argparse
import json
import os
import sys
from pathlib import Path

from ...errors import CacheError
from ...runtime.platform.signals import become
from ...storage.urls import is_url
from ..cache_options import add_cache_options
from ..shared import Commands, add_command

_STARTUP = Path(__file__).parents[1] / "run" / "startup"


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "run",
        run,
        "run a script with its datasets cached",
        "Runs a script as python would, with each of PyTorch's DataLoaders reading from a cache of its "
        "dataset. It ends with each loader's route and the time spent waiting for data, and passes on the "
        "script's exit code. Options for cachedata come before the script.",
    )
    parser.allow_abbrev = False  # Or a script's own --b would be an ambiguous option of ours.
    parser.add_argument("script", metavar="SCRIPT", nargs=argparse.PARSER, help="a file, and its arguments")
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module, as for python -m")
    group = parser.add_mutually_exclusive_group()
    help = "stop at the first batch, and %s the datasets of the loaders made so far"
    group.add_argument("--build-only", action="store_true", help=help % "build caches on disk of")
    group.add_argument("--bench", action="store_true", help=help % "benchmark")
    parser.add_argument(
        "--device", help="where batches arrive (default: the CPU; with --bench, a GPU if any)"
    )
    add_cache_options(parser, in_memory=True)


def run(arguments: argparse.Namespace) -> int:
    """Become the script's interpreter. So its exit code, signals and tracebacks are as without us."""
    command = arguments.script[arguments.script[0] == "--" :]
    if not command or not (arguments.module or os.path.exists(command[0])):
        raise CacheError(
            f"There is no script {next(iter(command), '')!r}.",
            "Write `cachedata run train.py ARGUMENTS`, or `cachedata run -m package.module ARGUMENTS`.",
            "A launcher goes first, as in `torchrun --nproc-per-node 8 -m cachedata run train.py`.",
        )
    if arguments.backend == "memory" and (arguments.build_only or arguments.path):
        raise CacheError("--build-only and --path are for a cache on disk. Leave --backend memory out.")
    options = {name: value for name, value in vars(arguments).items() if name not in ("run", "script")}
    if arguments.path and not is_url(arguments.path):  # The script may change its folder.
        options["path"] = os.path.abspath(os.path.expanduser(arguments.path))
    environment = {
        **os.environ,
        "CACHEDATA_RUN": json.dumps({**options, "prefix": sys.prefix}),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])),
    }
    is_unbuffered = getattr(sys.stdout, "write_through", False)  # torchrun passes -u.
    flags = ["-u"] * is_unbuffered + ["-m"] * arguments.module
    return become([sys.executable, *flags, *command], environment)
