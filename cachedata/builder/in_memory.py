"""Builds a cache in memory."""

from functools import partial

from ..runtime import machine
from ..runtime.platform import rendezvous
from ..tracing.planner import Planner
from .build import build
from .fill import fill
from .fingerprint.recipe import Fingerprint
from .options import BuildResult, Options
from .sharing import build_shared


def build_in_memory(planner: Planner, options: Options) -> BuildResult:
    """Raises CacheError if a sample fails or the cache will not fit."""
    if rendezvous.IS_AVAILABLE and machine.may_have_neighbours() and (fingerprint := _fingerprint(planner)):
        return build_shared(planner, options, fingerprint)
    return build(planner, options, partial(fill, planner, options))


def _fingerprint(planner: Planner) -> Fingerprint | None:
    try:
        return Fingerprint(planner.sites)
    except Exception:  # Then nothing shows that two ranks' datasets are the same.
        return None
