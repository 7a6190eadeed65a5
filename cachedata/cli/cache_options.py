"""The options of CachedDataset, as `build`, `bench` and `run` take them."""

import argparse
import inspect
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..errors import CacheError, CacheWarning
from ..storage.backends import BACKENDS
from ..storage.locations import resolve_location
from ..storage.urls import Url
from .cluster import executor_at
from .shared import DEFAULT_ROOT, add_compression, add_limits, at_least

if TYPE_CHECKING:
    from ..dataset.cached_dataset import CachedDataset


def add_cache_options(parser: argparse.ArgumentParser, in_memory: bool) -> None:
    """Add them. `wrap` passes on each one that is named as a keyword of CachedDataset."""
    help = "default: memory, unless there is a --path" if in_memory else "default: lmdb, or a zarr cache's"
    parser.add_argument("--backend", choices=["memory", *BACKENDS] if in_memory else BACKENDS, help=help)
    help = "the root for the cache's folder, or a URL" + ("" if in_memory else f" ({DEFAULT_ROOT})")
    parser.add_argument("--path", metavar="P", help=help)
    parser.add_argument("--scheduler", metavar="ADDRESS", help="build a zarr cache on this Dask cluster")
    help = "processes for the build (default: all cores; 0: this one)"
    parser.add_argument("--num-workers", type=at_least(0), metavar="N", help=help)
    add_compression(parser)
    add_limits(parser)
    parser.add_argument(
        "--on-error",
        choices=["raise", "skip"],
        default="raise",
        help="whether an unreadable sample stops the build (the default), or is left out and listed",
    )


def wrap(dataset: Any, transform: Any, arguments: argparse.Namespace, **overrides: Any) -> "CachedDataset":
    from ..dataset.cached_dataset import CachedDataset

    parameters = inspect.signature(CachedDataset).parameters
    keywords = [name for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY]
    options = {name: getattr(arguments, name) for name in keywords if name in arguments} | overrides
    with executor_at(arguments.scheduler) as executor:
        try:
            return CachedDataset(dataset, transform, **options, executor=executor)
        except CacheError as error:
            raise CacheError(*str(error).replace('on_error="skip"', "--on-error skip").splitlines()) from None


def build_on_disk(
    dataset: Any, transform: Any, arguments: argparse.Namespace
) -> tuple[dict[str, Any], list[str]]:
    """Build or find a cache, and return the result for JSON and as lines. To run uncached is an error."""
    root: Any = resolve_location(arguments.path)
    if isinstance(root, Url):
        root = replace(root, fetching=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* (runs uncached|is cached in memory instead)", CacheWarning)
        try:
            cached = wrap(dataset, transform, arguments, path=root)
        except CacheWarning as warning:
            first, *rest = str(warning).splitlines()
            raise CacheError("Nothing was built." + ("" if rest else f" {first}"), *rest) from None
    seconds, explanation = cached._build_seconds, cached.explain()
    if explanation.path is None:
        raise CacheError("Nothing was built: not even one sample fits in --max-bytes, or on the disk.")
    if isinstance(root, Url):
        explanation = replace(explanation, path=root / explanation.path.name)  # type: ignore[arg-type]
    verdict = "Up to date: nothing was built." if cached._found else f"Built in {seconds:.1f} s."
    result = {**explanation.as_dict(), "built": not cached._found, "seconds": seconds}
    return result, [*str(explanation).splitlines(), verdict]
