"""`cachedata build`: makes a cache on disk ahead of training."""

import argparse

from .. import source
from ..cache_options import add_cache_options, build_on_disk
from ..shared import Commands, add_command, show, users_code


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "build",
        run,
        "build a cache on disk",
        "Builds a cache, resumes an interrupted build, or finds that the cache is up to date. A script that "
        "wraps the same dataset with the same path then uses it. An image folder without --transform is "
        "stored decoded, which suits any pipeline that starts with a random step.",
    )
    parser.add_argument("source", metavar="SOURCE", help=source.HELP)
    source.add_options(parser)
    add_cache_options(parser, in_memory=False)


def run(arguments: argparse.Namespace) -> int:
    with users_code():
        dataset, transform, hidden = source.load_with_transform(arguments)
        result, lines = build_on_disk(dataset, transform, arguments)
    show(arguments, {**result, "hidden": hidden}, *lines)
    return 0
