"""Reads samples, and collates them, with the libraries' calls recorded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np
from torch.utils.data import default_collate

from ..introspect.bytecode import asks_for_class
from ..introspect.code_checks import running
from ..introspect.hooks import HookSet
from ..kernels.runner import Runner
from . import array_tensors, loads, pil_calls, pil_core, pil_files, pure_calls, tensor_calls
from .context import Recording, current
from .pil_core import settle_images
from .results import Results
from .survey import CallSite, Survey
from .tensors import settle

T = TypeVar("T")
#: What is put off: nothing but for loads, PIL's images too, or also tensors.
Level = Literal["loads", "images", "tensors"]

_PIXEL_HOOKS = [*pil_core.HOOKS, *pil_calls.HOOKS, *tensor_calls.HOOKS, *array_tensors.HOOKS]
_CACHING_HOOKS = [*pil_files.HOOKS, *loads.HOOKS, *pure_calls.HOOKS, *tensor_calls.LOADING_HOOKS]
_COLLATING = HookSet(tensor_calls.COLLATING_HOOKS)


@dataclass
class BatchRecorder:
    """Records the pixel work of the user's code, and of a `collate_fn`. It caches nothing."""

    #: What leads to that code.
    source: Any

    @cached_property
    def _hooks(self) -> HookSet:
        return HookSet(_PIXEL_HOOKS, self.source)

    @property
    def buffers(self) -> list[np.ndarray]:
        """The arrays in which images' pixels may lie, and that workers have too."""
        return []

    def _start(self, runner: Runner | None, survey: Survey | None) -> Recording:
        raise NotImplementedError

    def _installed(self) -> Any:
        return self._hooks.installed()

    @contextmanager
    def recording(self, runner: Runner | None, survey: Survey | None = None) -> Iterator[Recording]:
        """Yield a recording, and afterwards compute the stand-ins that are still in use.

        Without a `runner`, the libraries compute everything, so that samples are the dataset's bit for bit.
        """
        recording = self._start(runner, survey)
        try:
            with self._installed():
                try:
                    yield recording
                finally:
                    settle_sample(recording)
        finally:  # After an error too, since the dataset may have kept some.
            states, recording.tensors[:] = recording.tensors[:], []
            settle(states, runner)

    def collate(self, recording: Recording, function: Callable[[Any], T], samples: Any) -> T:
        if vars(self).get("_collate_fn", (None,))[0] is not function:
            is_blind = function is default_collate or not tells_classes_apart(function, ("__call__",))
            self._collate_fn = function, is_blind
        if not self._collate_fn[1]:
            settle(recording.tensors, recording.runner)
            return function(samples)
        with _COLLATING.installed():
            return read(recording, function, samples)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_hooks", "_collate_fn")}


@dataclass
class Recorder(BatchRecorder):
    """What a dataset on the recorded route is read with. `recurring` is None during a survey."""

    results: Results
    recurring: frozenset[CallSite] | None
    level: Level
    #: Whether the dataset is known to give the same in workers that the user did not ask for.
    may_use_workers: bool = False
    #: How long the user's code takes for a sample whose loads are cached.
    seconds: float = 0.0

    @cached_property
    def _hooks(self) -> HookSet:
        return HookSet([*_PIXEL_HOOKS, *_CACHING_HOOKS], self.source)

    @property
    def buffers(self) -> list[np.ndarray]:
        return self.results.buffers

    def _start(self, runner: Runner | None, survey: Survey | None) -> Recording:
        tensors = runner is not None and self.level == "tensors"
        return Recording(self.results, self.recurring, runner, self.level != "loads", tensors, survey)

    def exactly(self, function: Callable[[Any], T], index: Any) -> T:
        """Read a sample as the dataset does. Within a composition's batch, it becomes a part of that."""
        if (outer := current()) and (own := outer.members.get(id(self))):
            return own.run(function, index)
        with self.recording(None) as recording:
            return recording.run(function, index)


@dataclass
class StepRecorder(BatchRecorder):
    """Records a split pipeline's steps that have no rule. `source` is their list."""

    #: The store's buffer, if it has one.
    stored: Callable[[], np.ndarray | None]

    @property
    def buffers(self) -> list[np.ndarray]:
        return [] if (buffer := self.stored()) is None else [buffer]

    @cached_property
    def _defers_tensors(self) -> bool:
        return not any(tells_classes_apart(step, ("__call__", "forward")) for step in self.source)

    def _start(self, runner: Runner | None, survey: Survey | None) -> Recording:
        return Recording(None, runner=runner, defers_tensors=self._defers_tensors)


@dataclass
class CompositionRecorder(BatchRecorder):
    """Records a dataset that holds caches of the recorded route, together with those."""

    members: Sequence[Recorder]
    #: Whether the code around them cannot tell a stand-in from a tensor.
    defers_tensors: bool

    @property
    def buffers(self) -> list[np.ndarray]:
        return [buffer for member in self.members for buffer in member.buffers]

    def _start(self, runner: Runner | None, survey: Survey | None) -> Recording:
        whole = Recording(None, runner=runner, defers_tensors=self.defers_tensors)
        for member in self.members:
            own = member._start(runner, None)
            whole.members[id(member)] = replace(
                own,
                defers_tensors=own.defers_tensors and self.defers_tensors,
                images=whole.images,
                tensors=whole.tensors,
                arrays=whole.arrays,
            )
        return whole

    def _installed(self) -> Any:
        with ExitStack() as stack:
            for member in self.members:
                stack.enter_context(member._installed())
            return stack.pop_all()


def read(recording: Recording, function: Callable[[Any], T], index: Any) -> T:
    """Read a sample. Its tensors may be stand-ins until the recording ends, and its images are real."""
    sample = recording.run(function, index)
    settle_sample(recording)
    return sample


def settle_sample(recording: Recording) -> None:
    settle_images(recording)
    array_tensors.settle_arrays(recording)


def tells_classes_apart(root: Any, entries: tuple[str, ...]) -> bool:
    """Return whether the user's code asks for an exact class, and so could tell a stand-in from a tensor."""
    return any(map(asks_for_class, running([root], entries)))
