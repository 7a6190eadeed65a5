"""`cachedata bench`: the stock loader against ours, on the same work."""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

from ...storage.manifest import BACKENDS
from .. import source
from ..shared import Commands, add_command, add_limits, at_least, show, users_code

_OWN_IMAGES = 1000


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "bench",
        run,
        "compare with the stock DataLoader",
        "Times the stock DataLoader, at its best worker count, and cachedata on one dataset. "
        "An image folder is given RandomResizedCrop(224), a flip, ToTensor and Normalize.",
    )
    parser.add_argument(
        "source", metavar="SOURCE", nargs="?", help=f"{source.HELP}; left out, JPEGs made for the purpose"
    )
    parser.add_argument("--device", default="auto", help="where batches go (default: a GPU if there is one)")
    parser.add_argument(
        "--backend",
        default="memory",
        choices=["memory", *BACKENDS],
        help="where the cache lives (default: memory)",
    )
    parser.add_argument("--batch-size", type=at_least(1), default=64, metavar="N", help="default: 64")
    add_limits(parser)


def run(arguments: argparse.Namespace) -> int:
    from ...loader.device import check_device
    from ..bench.compare import compare
    from ..bench.report import as_text
    from ..bench.workloads import train_transform, write_jpegs

    check_device(arguments.device)
    with ExitStack() as stack:
        stack.enter_context(users_code())
        place = name = arguments.source
        if place is None:
            name = f"{_OWN_IMAGES:,} synthetic JPEGs of about 500x375"
            print(f"No SOURCE given: making {name} in a temporary folder.")
            place = stack.enter_context(tempfile.TemporaryDirectory(prefix="cachedata-bench-"))
            write_jpegs(Path(place), _OWN_IMAGES)
        dataset, _ = source.load_source(place, train_transform())
        limits = {"max_bytes": arguments.max_bytes, "short_side": arguments.short_side}
        result = compare(dataset, name, arguments.batch_size, arguments.device, arguments.backend, **limits)
    show(arguments, result, as_text(result))
    return 0
