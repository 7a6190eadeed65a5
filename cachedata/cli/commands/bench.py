"""`cachedata bench`: PyTorch's DataLoader against ours, on the same work."""

import argparse
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from ...storage.backends import BACKENDS
from .. import source
from ..cache_options import add_cache_options, wrap
from ..shared import Commands, add_command, at_least, show, users_code

_OWN_IMAGES = 1000
BATCH_SIZE = 64


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "bench",
        run,
        "compare with PyTorch's DataLoader",
        "Times PyTorch's DataLoader, at its best worker count, and cachedata on one dataset, and says where "
        "the remaining time goes. Without --transform, a folder, a CSV file or shards are given "
        "RandomResizedCrop(224), a flip, ToTensor and Normalize.",
    )
    help = f"{source.HELP}; left out, JPEGs made for the purpose"
    parser.add_argument("source", metavar="SOURCE", nargs="?", help=help)
    source.add_options(parser)
    parser.add_argument("--device", default="auto", help="where batches go (default: a GPU if there is one)")
    help = f"default: {BATCH_SIZE}"
    parser.add_argument("--batch-size", type=at_least(1), default=BATCH_SIZE, metavar="N", help=help)
    add_cache_options(parser, in_memory=True)


def run(arguments: argparse.Namespace) -> int:
    from ...loader.device import check_device
    from ..bench.report import as_lines
    from ..bench.workloads import train_transform, write_jpegs

    check_device(arguments.device)
    with users_code(), ExitStack() as stack:
        transform = None if arguments.transform is None else source.load_transform(arguments.transform)
        location = name = arguments.source
        if location is None:
            name = f"{_OWN_IMAGES:,} synthetic JPEGs of about 500x375"
            print(f"No SOURCE given: making {name} in a temporary folder.")
            location = stack.enter_context(tempfile.TemporaryDirectory(prefix="cachedata-bench-"))
            write_jpegs(Path(location), _OWN_IMAGES)
        dataset, _ = source.load_source(location, dict(arguments.arg))
        if transform is None and source.names_files(location):
            transform = train_transform()
        result = measure(dataset, transform, name, arguments.batch_size, arguments)
    show(arguments, result, *as_lines(result))
    return 0


def measure(
    dataset: Any, transform: Any, name: str, batch_size: int, arguments: argparse.Namespace, **settings: Any
) -> dict[str, Any]:
    """Compare the loaders, which both get `settings`. Without --path, a cache on disk is a temporary one."""
    from ...dataset.cached_dataset import CachedDataset
    from ...kernels.cpu import background
    from ...tracing.transformed_dataset import TransformedDataset
    from ..bench.compare import compare

    background.decline()
    if isinstance(dataset, CachedDataset):
        dataset = dataset._pipeline.source
    if transform is not None:
        dataset = TransformedDataset(dataset, transform)
    with tempfile.TemporaryDirectory(prefix="cachedata-bench-", ignore_cleanup_errors=True) as scratch:
        on_disk = arguments.backend in BACKENDS or arguments.compression == "zstd"
        path = scratch if on_disk and arguments.path is None else arguments.path
        cache = partial(wrap, transform=None, arguments=arguments, path=path)
        device, skip = arguments.device or "auto", arguments.on_error == "skip"
        return compare(dataset, name, batch_size, device, cache=cache, skip=skip, **settings)
