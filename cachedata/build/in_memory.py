"""Builds a cache in memory."""

from functools import partial

from ..split.planner import Planner
from .builder import build
from .fill import fill
from .options import Built, Options


def build_in_memory(planner: Planner, options: Options) -> Built:
    """Raises CacheError if a sample fails or the cache will not fit."""
    return build(planner, options, partial(fill, planner, options))
