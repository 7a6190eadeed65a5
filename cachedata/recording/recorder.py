"""Reads samples, and collates them, with the libraries' calls recorded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar

from ..introspect.bytecode import asks_for_class
from ..introspect.code_checks import running
from ..kernels.runner import Runner
from . import loads, pil_calls, pil_core, pil_files, pure_calls, tensor_calls
from .context import Recording
from .hooks import HookSet
from .pil_core import settle_images
from .results import Results
from .survey import CallSite, Survey
from .tensors import settle

T = TypeVar("T")
#: What is put off: nothing but for loads, PIL's images too, or also tensors.
Level = Literal["loads", "images", "tensors"]

IMAGE_HOOKS = [*pil_core.HOOKS, *pil_calls.HOOKS]
_HOOKS = [*IMAGE_HOOKS, *pil_files.HOOKS, *loads.HOOKS, *pure_calls.HOOKS, *tensor_calls.HOOKS]
_COLLATING = HookSet(tensor_calls.COLLATING_HOOKS)


@dataclass
class Recorder:
    """What a dataset on the recorded route is read with. `recurring` is None during a survey."""

    source: Any
    results: Results
    recurring: frozenset[CallSite] | None
    level: Level
    #: Whether the dataset is known to give the same in workers that the user did not ask for.
    may_use_workers: bool = False
    #: How long the user's code takes for a sample whose loads are cached.
    seconds: float = 0.0

    @cached_property
    def _hooks(self) -> HookSet:
        return HookSet(_HOOKS, self.source)

    @contextmanager
    def recording(self, runner: Runner | None, survey: Survey | None = None) -> Iterator[Recording]:
        """Yield a recording, and afterwards compute the stand-ins that are still in use.

        Without a `runner`, the libraries compute everything, so that samples are the dataset's bit for bit.
        """
        tensors = runner is not None and self.level == "tensors"
        recording = Recording(self.results, self.recurring, runner, self.level != "loads", tensors, survey)
        with self._hooks.installed():
            try:
                yield recording
            finally:
                settle_images(recording)
        states, recording.tensors = recording.tensors, []
        settle(states, runner)

    def exactly(self, read: Callable[[Any], T], index: Any) -> T:
        with self.recording(None) as recording:
            return recording.run(read, index)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_hooks"}


def read(recording: Recording, function: Callable[[Any], T], index: Any) -> T:
    """Read a sample. Its tensors may be stand-ins until the recording ends, and its images are real."""
    sample = recording.run(function, index)
    settle_images(recording)
    return sample


def collate(recording: Recording, function: Callable[[Any], T], samples: Any, takes_stand_ins: bool) -> T:
    if not takes_stand_ins:
        settle(recording.tensors, recording.runner)
        return function(samples)
    with _COLLATING.installed():
        return read(recording, function, samples)


def tells_classes_apart(root: Any, entries: tuple[str, ...]) -> bool:
    """Return whether the user's code asks for an exact class, and so could tell a stand-in from a tensor."""
    return any(map(asks_for_class, running([root], entries)))
