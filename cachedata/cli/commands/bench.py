"""`cachedata bench`: PyTorch's DataLoader against ours, on the same work."""

import argparse
import tempfile
from pathlib import Path

from ...storage.backends import BACKENDS
from .. import source
from ..shared import Commands, add_command, add_limits, at_least, show, users_code

_OWN_IMAGES = 1000


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "bench",
        run,
        "compare with PyTorch's DataLoader",
        "Times PyTorch's DataLoader, at its best worker count, and cachedata on one dataset. "
        "An image folder is given RandomResizedCrop(224), a flip, ToTensor and Normalize.",
    )
    help = f"{source.HELP}; left out, JPEGs made for the purpose"
    parser.add_argument("source", metavar="SOURCE", nargs="?", help=help)
    parser.add_argument("--device", default="auto", help="where batches go (default: a GPU if there is one)")
    help = "where the cache lives (default: memory)"
    parser.add_argument("--backend", default="memory", choices=["memory", *BACKENDS], help=help)
    parser.add_argument("--batch-size", type=at_least(1), default=64, metavar="N", help="default: 64")
    add_limits(parser)


def run(arguments: argparse.Namespace) -> int:
    from ...loader.device import check_device
    from ..bench.compare import compare
    from ..bench.report import as_lines
    from ..bench.workloads import train_transform, write_jpegs

    check_device(arguments.device)
    with users_code(), tempfile.TemporaryDirectory(prefix="cachedata-bench-") as scratch:
        location = name = arguments.source
        if location is None:
            name = f"{_OWN_IMAGES:,} synthetic JPEGs of about 500x375"
            print(f"No SOURCE given: making {name} in a temporary folder.")
            location = f"{scratch}/images"
            write_jpegs(Path(location), _OWN_IMAGES)
        dataset, _ = source.load_source(location, train_transform())
        path = None if arguments.backend == "memory" else f"{scratch}/cache"
        options = {key: getattr(arguments, key) for key in ("device", "backend", "max_bytes", "short_side")}
        result = compare(dataset, name, arguments.batch_size, path=path, **options)
    show(arguments, result, *as_lines(result))
    return 0
