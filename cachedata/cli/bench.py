"""`cachedata bench`: the stock loader against ours, on the same work."""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

from . import source

_OWN_IMAGES = 1000


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "bench",
        help="compare with the stock DataLoader",
        description="Times the stock DataLoader, at its best worker count, and cachedata on one dataset. "
        "An image folder is given RandomResizedCrop(224), a flip, ToTensor and Normalize.",
    )
    parser.add_argument(
        "source", metavar="SOURCE", nargs="?", help=f"{source.HELP}; left out, JPEGs made for the purpose"
    )
    parser.add_argument("--device", default="auto", help="where batches go (default: a GPU if there is one)")
    parser.add_argument("--backend", default="memory", choices=["memory"], help="where the cache lives")
    parser.add_argument("--batch-size", type=_positive, default=64, metavar="N", help="default: 64")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from ..bench.compare import compare
    from ..bench.report import as_text
    from ..bench.workloads import train_transform, write_jpegs
    from ..loader.device import check_device

    check_device(arguments.device)
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # What a dataset prints must not spoil the JSON.
        place = name = arguments.source
        if place is None:
            name = f"{_OWN_IMAGES:,} synthetic JPEGs of about 500x375"
            print(f"No SOURCE given: making {name} in a temporary folder.")
            place = stack.enter_context(tempfile.TemporaryDirectory(prefix="cachedata-bench-"))
            write_jpegs(Path(place), _OWN_IMAGES)
        dataset = source.load_source(place, train_transform())
        result = compare(dataset, name, arguments.batch_size, arguments.device, arguments.backend)
    print(json.dumps(result, indent=2) if arguments.json else as_text(result))


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
