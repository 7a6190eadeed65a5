"""Hooks on PyTorch's DataLoader. The script keeps its own loaders and datasets, and only iteration changes.

This is imported in the middle of an `import torch`, which may be ours. So the rest waits for a loader.
"""

import argparse
import atexit
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.utils import data

if TYPE_CHECKING:
    from .loaders import ScriptLoaders

#: Its position among the loader's arguments.
_NUM_WORKERS = 5


def install(options: dict[str, Any]) -> Callable[[], None]:
    """Hook every loader from now on. Return what reports on them, which is called at exit."""
    arguments, pid = argparse.Namespace(**options), os.getpid()
    initialize, iterate = data.DataLoader.__init__, data.DataLoader.__iter__

    @functools.cache
    def loaders() -> "ScriptLoaders":
        from .first_batch import StoppingLoaders
        from .loaders import CachingLoaders

        return (StoppingLoaders if arguments.build_only or arguments.bench else CachingLoaders)(arguments)

    @functools.wraps(initialize)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        loaders().add(self, has_num_workers="num_workers" in kwargs or len(args) > _NUM_WORKERS)

    @functools.wraps(iterate)
    def __iter__(self: Any) -> Any:
        batches = loaders().iterator(self)
        return iterate(self) if batches is None else batches

    def finish() -> None:
        if os.getpid() == pid and (pid == arguments.pid or loaders.cache_info().currsize):
            loaders().finish()

    data.DataLoader.__init__, data.DataLoader.__iter__ = __init__, __iter__  # type: ignore[method-assign]
    atexit.register(finish)
    return finish
