"""`cachedata build`: makes a cache on disk ahead of training."""

import argparse
import time
import warnings
from dataclasses import replace
from typing import Any

from ...errors import CacheError, CacheWarning
from ...storage.backends import BACKENDS
from ...storage.locations import resolve_location
from ...storage.manifest import COMPRESSIONS
from ...storage.urls import Url
from .. import source
from ..cluster import executor_at
from ..shared import DEFAULT_ROOT, Commands, add_command, add_limits, at_least, show, users_code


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
    parser.add_argument("--transform", metavar="module:name", help=source.TRANSFORM_HELP)
    parser.add_argument("--backend", choices=BACKENDS, help="default: lmdb, unless there is a zarr cache")
    parser.add_argument(
        "--path", metavar="P", help=f"the root for the cache's folder, or a URL ({DEFAULT_ROOT})"
    )
    parser.add_argument("--scheduler", metavar="ADDRESS", help="build a zarr cache on this Dask cluster")
    parser.add_argument(
        "--num-workers", type=at_least(0), metavar="N", help="processes (default: all cores; 0: this one)"
    )
    parser.add_argument("--compression", choices=COMPRESSIONS, help="lossless, smaller and slower; zarr only")
    add_limits(parser)
    parser.add_argument(
        "--on-error",
        choices=["raise", "skip"],
        default="raise",
        help="whether an unreadable sample stops the build (the default), or is left out and listed",
    )


def run(arguments: argparse.Namespace) -> int:
    from ...dataset.cached_dataset import CachedDataset

    root: Any = resolve_location(arguments.path)
    if isinstance(root, Url):
        root = replace(root, fetching=False)
    with users_code(), warnings.catch_warnings(), executor_at(arguments.scheduler) as executor:
        dataset, transform, hidden = source.load_with_transform(arguments.source, arguments.transform)
        warnings.filterwarnings("error", ".* runs uncached", CacheWarning)
        start = time.perf_counter()
        try:
            cached = CachedDataset(
                dataset,
                transform,
                backend=arguments.backend,
                path=root,
                compression=arguments.compression,
                max_bytes=arguments.max_bytes,
                short_side=arguments.short_side,
                on_error=arguments.on_error,
                num_workers=arguments.num_workers,
                executor=executor,
            )
        except CacheWarning as warning:
            raise CacheError(f"Nothing was built. {warning}") from None
        except CacheError as error:
            raise CacheError(*str(error).replace('on_error="skip"', "--on-error skip").splitlines()) from None
    seconds, explanation = time.perf_counter() - start, cached.explain()
    if explanation.path is None:
        raise CacheError("Nothing was built: not even one sample fits in --max-bytes.")
    if isinstance(root, Url):
        explanation = replace(explanation, path=root / explanation.path.name)  # type: ignore[arg-type]
    result = {**explanation.as_dict(), "built": not cached._found, "seconds": seconds, "hidden": hidden}
    verdict = "Up to date: nothing was built." if cached._found else f"Built in {seconds:.1f} s."
    show(arguments, result, *str(explanation).splitlines(), verdict)
    return 0
