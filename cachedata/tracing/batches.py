"""Checks a dataset's `__getitems__`: PyTorch's DataLoader reads through that, and a cache does not."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import StackDataset, Subset

from ..introspect.randomness import RNGMonitor
from ..introspect.values import Undo, digest
from ..runtime.log import ignoring_errors
from ..transforms.steps import Arguments
from .plan import Unsplittable
from .sites import Sites


class _Outcome(NamedTuple):
    digest: Any
    generators: bytes


def reads_batches(dataset: Any) -> bool:
    """Return whether it has a `__getitems__` that does more than pass the indices on."""
    # Of the class, since one that a wrapper forwards would bypass the wrapper.
    method = getattr(type(dataset), "__getitems__", None)
    if method is StackDataset.__getitems__:
        parts = dataset.datasets
        return any(map(reads_batches, parts.values() if isinstance(parts, dict) else parts))
    if method is Subset.__getitems__ or getattr(method, "__module__", "").startswith("cachedata."):
        return reads_batches(dataset.dataset)
    return callable(method)


def check_batches(sites: Sites, monitor: RNGMonitor, indices: list[int]) -> None:
    """Raise Unsplittable if a batch differs from its samples, read one by one."""
    try:
        if _differs(_Reader(sites, monitor), indices):
            raise Unsplittable(
                "its `__getitems__` gives other samples than its `__getitem__`",
                "Move what works on a whole batch, such as padding to the longest, into a `collate_fn`.",
            )
    finally:
        sites.release()


def _differs(reader: "_Reader", indices: list[int]) -> bool:
    singles, batch = reader.singles(indices, 0), reader.batch(indices, 0)
    # Draws in another order would be harmless, but they cannot be told from samples that are mixed.
    return singles is not None and batch is not None and singles != batch


class _Reader:
    """A handler that runs the real steps. Its reads return None if they fail."""

    def __init__(self, sites: Sites, monitor: RNGMonitor) -> None:
        self._sites, self._monitor, self._undo = sites, monitor, Undo()

    def singles(self, indices: list[int], seed: int) -> _Outcome | None:
        return self._outcome(lambda dataset: [dataset[index] for index in indices], seed)

    def batch(self, indices: list[int], seed: int) -> _Outcome | None:
        return self._outcome(lambda dataset: dataset.__getitems__(list(indices)), seed)

    def _outcome(self, read: Callable[[Any], Any], seed: int) -> _Outcome | None:
        with ignoring_errors("comparing a batch with its samples"), self._monitor.fork_rng(seed):
            try:
                samples = read(self._sites.answering_to(self))
                samples = list(samples) if type(samples) is tuple else samples
                return _Outcome(digest(samples), self._monitor.snapshot())
            finally:
                self._undo.restore()
        return None

    def called(self, site: int, arguments: Arguments) -> Any:
        self._undo.keep(arguments)
        return self._sites.transforms[site](*arguments.args, **arguments.kwargs)

    def trace_into(self, site: int, inside: Any, arguments: Arguments) -> Any:
        return self.called(site, arguments)

    def touched(self, site: int, harmless: bool) -> None:
        """Allow it, since the real steps are running."""
