"""The special cases that Lightning, ignite and accelerate need. None of them is imported here."""

import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ..errors import CacheWarning


class EpochRecorder:
    """A sampler's `set_epoch` that remembers its calls, and passes them on if the sampler had its own."""

    def __init__(self, own: Callable[[int], None] | None = None) -> None:
        self._own = own
        self.epoch, self.called = 0, False

    def __call__(self, epoch: int) -> None:
        self.epoch, self.called = int(epoch), True
        if self._own is not None:
            self._own(epoch)

    def call_unnoticed(self, set_epoch: Callable[[int], None], epoch: int) -> None:
        """Make the loader's own call, which must not pass for Lightning's."""
        called = self.called
        set_epoch(epoch)
        self.called = called

    def rewind(self, epoch: int) -> None:
        self.epoch = epoch


def record_epochs(sampler: Any) -> None:
    """Give the sampler an `EpochRecorder`, if Lightning is in use.

    Lightning tells the epoch to samplers only, and torch's plain ones have no `set_epoch`. Where there is
    one, its `epoch` does not show whether it was told 0 or nothing. Nobody else gets a recorder, since
    accelerate would then call it instead of the dataset's `set_epoch`.
    """
    own = getattr(sampler, "set_epoch", None)
    if ("lightning" in sys.modules or "pytorch_lightning" in sys.modules) and type(own) is not EpochRecorder:
        with suppress(AttributeError):  # A list.
            sampler.set_epoch = EpochRecorder(own)


def recorder_of(sampler: Any) -> EpochRecorder:
    """Return the sampler's recorder, or else a blank one."""
    recorder = getattr(sampler, "set_epoch", None)
    return recorder if type(recorder) is EpochRecorder else EpochRecorder()


@dataclass
class LightningStart:
    """The epoch at which Lightning began. A resumed run makes its iterator, and only then tells the epoch."""

    #: Whether the loader's count has met Lightning's, or has been set.
    aligned: bool = False
    #: If Lightning began at a later epoch and loaded no state: that epoch, and the passes made before it.
    late: list[int] | None = None

    def align(self, told: int, told_at_iter: int, passes: int) -> bool:
        """Note the first epoch that Lightning tells, and return whether the loader has to jump to it."""
        jumps, self.aligned = not self.aligned and told > told_at_iter, True
        if jumps:
            self.late = [told, passes]
        return jumps

    def branch(self, epoch: int, told: int) -> int:
        """Return 0 unless the first run has used this number, as it has with several passes in an epoch."""
        return self.late[0] if self.late and epoch > told + self.late[1] else 0


def carry_through_rebuilds(loader: Any, *names: str) -> None:
    """Have Lightning copy these attributes. It passes no `stats` to a subclass, or a loader from a hook."""
    carried = [((name, getattr(loader, name)), setattr) for name in names]
    vars(loader)["__pl_attrs_record"] = carried + vars(loader).get("__pl_attrs_record", [])


def warn_of_reading_ahead() -> None:
    message = (
        "Lightning's Trainer reads ahead in a loader that has no length, so a run resumed from this "
        "checkpoint may miss a batch or repeat epoch 0. Give the sampler or dataset a __len__."
    )
    warnings.warn(message, CacheWarning, stacklevel=3)


def wrapped_sampler(sampler: Any) -> Any:
    """Return the sampler that this one takes its indices from, or None."""
    if hasattr(sampler, "batch_sampler"):  # Ignite's and accelerate's.
        return sampler.batch_sampler
    if type(sampler).__name__ == "DistributedSamplerWrapper":  # Lightning's.
        return getattr(sampler.dataset, "_sampler", None)
    return getattr(sampler, "sampler", None)


def is_ignite_sampler(sampler: Any) -> bool:
    return type(sampler).__name__ == "ReproducibleBatchSampler"


def take_ignite_skip(sampler: Any) -> int:
    """Take over the batches that a resuming ignite would drop, so that the rest keep their positions."""
    if not is_ignite_sampler(sampler):
        return 0
    skip, sampler.start_iteration = sampler.start_iteration, None
    return skip or 0


def ignite_passes(sampler: Any) -> int:
    """Return how many passes lie behind the engine that is asking for an iterator. It tells nobody."""
    frame: FrameType | None = sys._getframe() if is_ignite_sampler(sampler) else None
    while frame is not None:
        if frame.f_code.co_name == "_setup_engine" and frame.f_globals["__name__"].startswith("ignite."):
            return frame.f_locals["self"].state.iteration // max(1, len(sampler))
        frame = frame.f_back
    return 0
