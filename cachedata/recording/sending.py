"""Sends a batch from a worker with a few numbers for each recorded image, in place of its pixels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..kernels.primitives import PendingImages
from ..kernels.runner import Runner
from ..runtime.processes import Pickled
from .context import Recording
from .lower import LoweredPlanes, Work
from .results import Pixels
from .tensors import DeferredTensor, State, state_of


class PendingPlanes(PendingImages):
    """Pending images in a tensor of any shape. Having `leading` dimensions does not make them masks."""


class _Places(NamedTuple):
    """For each image: the number of its buffer in the cache or else -1, its offset and its size."""

    numbers: list[tuple[int, int, int]]
    #: The pixels that are not in the cache.
    others: torch.Tensor | None


def send(recording: Recording, batch: Any) -> Pickled:
    """Return what is unpickled as the batch, and a list of the stand-ins in it for `receive`."""
    assert recording.results is not None
    buffers, sent = {id(buffer): n for n, buffer in enumerate(recording.results.buffers)}, list[Any]()

    def reduce(tensor: Any) -> Any:
        if (value := state_of(tensor).independent()) is None:
            return None
        sent.append(tensor)
        lowered = value.lowered()
        parts = [(_located(part, buffers), planes) for part, planes in lowered.parts]
        return _arrive, (lowered._replace(parts=parts),)

    recording.send = reduce
    try:
        return Pickled((batch, sent))  # The list is filled before pickle comes to it.
    finally:
        recording.send = None
        sent.clear()


def _located(part: Any, buffers: dict[int, int]) -> Any:
    if not isinstance(part, Work):
        return part
    numbers, others, end = [], [], 0
    for pixels in part.pixels:
        number = buffers.get(id(pixels.buffer), -1)
        numbers.append((number, end if number < 0 else pixels.offset, pixels.nbytes))
        if number < 0:
            others.append(pixels.data)
            end += pixels.nbytes
    places: Any = _Places(numbers, torch.from_numpy(np.concatenate(others)) if others else None)
    return part._replace(pixels=places)


def _arrive(lowered: LoweredPlanes) -> Any:
    state = State(Recording(None), None)
    state.lowered = lowered
    tensor = DeferredTensor.of(state, lowered.shape, lowered.dtype)
    state.recording.tensors.clear()
    return tensor


def receive(tensors: Sequence[Any], buffers: list[np.ndarray], runner: Runner) -> list[State]:
    """Tell the stand-ins that have arrived where the cache is in this process."""
    states = list(map(state_of, tensors))
    for state in states:
        assert state.lowered is not None
        parts = [(_found(part, buffers), planes) for part, planes in state.lowered.parts]
        state.lowered, state.recording.runner = state.lowered._replace(parts=parts), runner
    return states


def _found(part: Any, buffers: list[np.ndarray]) -> Any:
    if not isinstance(part, Work):
        return part
    places: Any = part.pixels
    buffers = [*buffers, None if places.others is None else places.others.numpy()]  # type: ignore[list-item]
    return part._replace(pixels=[Pixels(buffers[number], *span) for number, *span in places.numbers])


def pending(tensor: Any, runner: Runner) -> Any:
    """Return a stand-in as kernels that may run on any device, or as it is if it takes several launches."""
    state = state_of(tensor)
    value = state.independent()
    lowered = state.lowered or (value and value.lowered())
    if not lowered or (work := lowered.single) is None or len(lowered.shape) < 3:
        return tensor
    state.is_pending, leading = True, lowered.shape[:-2]
    is_batch = len(leading) == 2 and leading[0] == len(work.pixels)
    return PendingPlanes(work.source(runner), work.passes, None if is_batch else leading)
