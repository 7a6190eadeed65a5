"""Sends a batch from a worker with a few numbers for each recorded image, in place of its pixels."""

from typing import Any, NamedTuple

import numpy as np
import torch

from ..introspect.tree import Tree
from ..kernels.primitives import PendingImages
from ..kernels.runner import Runner
from ..runtime.processes import Pickled
from .context import Recording, this_thread
from .lower import LoweredPlanes, Work
from .results import Pixels
from .tensors import DeferredTensor, State, settle, state_of


class PendingPlanes(PendingImages):
    """Pending images in a tensor of any shape. Having `leading` dimensions does not make them masks."""


class _Places(NamedTuple):
    """For each image: the number of its buffer in the cache or else -1, its offset, size and encoding."""

    numbers: list[tuple[int, int, int, bool]]
    #: The pixels that are not in the cache.
    others: torch.Tensor | None


class Sent(NamedTuple):
    batch: Any
    #: Those in the batch.
    stand_ins: list[Any]


def send(batch: Any, shared: list[np.ndarray]) -> Pickled:
    """Return what is unpickled as `Sent`. Pixels that lie in the `shared` buffers stay there."""
    buffers, sent = {id(buffer): n for n, buffer in enumerate(shared)}, list[Any]()

    def reduce(tensor: Any) -> Any:
        if (value := state_of(tensor).independent()) is None:
            return None
        sent.append(tensor)
        lowered = value.lowered()
        parts = [(_located(part, buffers), planes) for part, planes in lowered.parts]
        return _arrive, (lowered._replace(parts=parts),)

    this_thread.send = reduce
    try:
        return Pickled(Sent(batch, sent))  # The list is filled before pickle comes to it.
    finally:
        this_thread.send = None
        sent.clear()


def _located(part: Any, buffers: dict[int, int]) -> Any:
    if not isinstance(part, Work):
        return part
    numbers, others, end = [], [], 0
    for pixels in part.pixels:
        number = buffers.get(id(pixels.buffer), -1)
        numbers.append((number, end if number < 0 else pixels.offset, pixels.nbytes, pixels.is_encoded))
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


def receive(sent: Sent, shared: list[np.ndarray], runner: Runner) -> Any:
    """Return the batch. `shared` is where the sender's buffers are in this process."""
    batch, states = sent.batch, list(map(state_of, sent.stand_ins))
    sent.stand_ins.clear()
    for state in states:
        assert state.lowered is not None
        parts = [(_found(part, shared), planes) for part, planes in state.lowered.parts]
        state.lowered, state.recording.runner = state.lowered._replace(parts=parts), runner
    if runner.defers_recorded:
        batch = with_pending(batch, runner)
        left = {id(leaf) for leaf in Tree(batch, _is_leaf).leaves}
        states = [state for state in states if not state.is_pending or id(state.ref()) in left]
    settle(states, runner)
    return batch


def _found(part: Any, buffers: list[np.ndarray]) -> Any:
    if not isinstance(part, Work):
        return part
    places: Any = part.pixels
    buffers = [*buffers, None if places.others is None else places.others.numpy()]  # type: ignore[list-item]
    return part._replace(pixels=[Pixels(buffers[number], *span) for number, *span in places.numbers])


def _is_leaf(value: Any) -> bool:
    """An object that moves itself to a device must have real tensors for that."""
    return type(value) not in (list, tuple, dict) and hasattr(type(value), "to")


def with_pending(batch: Any, runner: Runner) -> Any:
    """Leave the kernels of a batch's tensors to whoever decides on their device and their format."""
    if not runner.defers_recorded:
        return batch
    tree = Tree(batch, _is_leaf)
    if DeferredTensor not in map(type, tree.leaves):
        return batch
    return tree.unflatten(_pending(x, runner) if type(x) is DeferredTensor else x for x in tree.leaves)


def _pending(tensor: Any, runner: Runner) -> Any:
    """Return a stand-in as kernels that may run on any device, or as it is if it takes several launches."""
    state = state_of(tensor)
    value = state.independent()
    lowered = state.lowered or (value and value.lowered())
    if not lowered or (work := lowered.single) is None or len(lowered.shape) < 3:
        return tensor
    state.is_pending, leading = True, lowered.shape[:-2]
    is_batch = len(leading) == 2 and leading[0] == len(work.pixels)
    return PendingPlanes(work.source(runner), work.passes, None if is_batch else leading)
