"""What to try next when a choice of sites gives no safe cut."""

from ..runtime.log import logger
from .plan import Unsplittable
from .sites import Sites


class Fallbacks:
    """The order in which choices of sites are tried.

    First a callable that was traced into becomes one step, then all do. Then the same is tried with every
    callable of the dataset as a transform, whatever its name.
    """

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._closed: set[int] = set()
        self._plainest: Unsplittable | None = None

    def after(self, reason: Unsplittable) -> None:
        """Make the next choice. With none left, raise the reason that is nearest to the code as written."""
        sites = self._sites
        names = [sites.names[s] + (" (traced into)" if s in sites.traced_into else "") for s in sites.in_use]
        logger.debug("Gave up cutting at %s: %s", ", ".join(names) or "no transform", str(reason))
        if reason.inside in sites.traced_into:
            self._closed.add(reason.inside)
            sites.choose(self._closed, sites.wide)
        elif sites.traced_into:
            sites.choose(sites.insides, sites.wide)
        elif sites.doubtful and not sites.wide:
            self._plainest = reason
            sites.choose(self._closed, wide=True)
        else:
            raise self._plainest or reason from None
