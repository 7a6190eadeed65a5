"""Builds a cache in memory."""

from functools import partial

from ..runtime import machine
from ..runtime.log import ignoring_errors
from ..runtime.platform import rendezvous
from ..tracing.planner import Planner
from .build import build
from .fingerprint.recipe import Fingerprint
from .memory_build import fill_memory
from .options import BuildResult, Options
from .sharing import build_shared


def build_in_memory(planner: Planner, options: Options) -> BuildResult:
    """Raises CacheError if a sample fails or the cache will not fit."""
    if rendezvous.IS_AVAILABLE and machine.may_have_neighbours():
        fingerprint = None
        with ignoring_errors("fingerprinting the dataset"):  # Then nothing shows that ranks have the same.
            fingerprint = Fingerprint(planner.sites)
        if fingerprint:
            return build_shared(planner, options, fingerprint)
    return build(planner, options, partial(fill_memory, planner, options, None))
