"""The stand-in for a tensor. It becomes an ordinary tensor, in place, when its values are needed."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, SupportsIndex

import torch
from torch._C import DisableTorchFunctionSubclass
from torch.utils._pytree import tree_leaves, tree_map_only

from ..kernels.runner import Runner
from .context import Recording, this_thread, unrecorded
from .lower import LoweredPlanes, Piece, Planes

#: Torch's functions that can be put off. Each is given the function and its arguments, and may raise Unfit.
RECORDED: dict[Any, Callable[..., Any]] = {}
_PROPERTIES = "shape dtype device ndim layout is_cpu is_cuda is_meta is_nested is_sparse requires_grad"
_METHODS = "size dim ndimension numel nelement is_floating_point is_complex element_size __len__"
_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    *(torch.is_floating_point, torch.is_complex, torch.numel),
}
_STATE = "_cachedata_state"
_CPU = torch.device("cpu")


class State:
    """What a stand-in stands for: a `value` of its own, a view of its `base`, or a `real` tensor."""

    def __init__(self, recording: Recording, value: Planes | None) -> None:
        self.recording, self.value = recording, value
        self.base: State | None = None
        #: How a view is taken of its base's value, and of the real tensor.
        self.select: Callable[[Planes], Planes | None]
        self.view: Callable[[torch.Tensor], torch.Tensor]
        #: For a view: the base's value that its own was taken of.
        self.selected_from: Planes | None = None
        self.views = 0
        self.real: torch.Tensor | None = None
        #: In the loader's process, what a worker has made of the value.
        self.lowered: LoweredPlanes | None = None
        #: Whether its kernels have been left to the loader, in place of this tensor.
        self.is_pending = False
        self.ref: Callable[[], Any] = lambda: None

    def current(self) -> Planes | None:
        """Return the value, unless it has been computed, and so may have been changed."""
        if self.real is not None or self.base is None:
            return self.value if self.real is None else None
        whole = self.base.current()
        if whole is not self.selected_from:
            self.selected_from, self.value = whole, whole and self.select(whole)
        return self.value

    def independent(self) -> Planes | None:
        """Return the value, if no other tensor shares its memory."""
        base = self.base
        while base is not None:
            if base.views > 1 or base.ref() is not None:
                return None
            base = base.base
        return self.current()

    def compute(self, runner: Runner) -> torch.Tensor:
        if self.real is None:
            value = self.independent()
            if lowered := self.lowered or (value and value.lowered()):
                self.real = lowered.compute(runner)
            else:
                assert self.base is not None
                self.real = self.view(self.base.compute(runner))
            self.value = self.lowered = self.selected_from = None
        return self.real


class DeferredTensor(torch.Tensor):
    @staticmethod
    def of(state: State, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        tensor = torch.Tensor._make_wrapper_subclass(DeferredTensor, shape, dtype=dtype, device=_CPU)
        vars(tensor)[_STATE], state.ref = state, weakref.ref(tensor)
        state.recording.tensors.append(state)
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _METADATA:
            with DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if (record := RECORDED.get(function)) and all(each is cls for each in types):
            with DisableTorchFunctionSubclass(), suppress(Unfit, TypeError):  # Or it has other arguments.
                return record(function, *args, **kwargs)
        held = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is cls]
        if not held:  # They are in a container of another class.
            with DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        settle_now(held)
        args, kwargs = tree_map_only(cls, _real, (args, kwargs)) if cls in map(type, held) else (args, kwargs)
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Serve the calls that bypass `__torch_function__`, such as those of another subclass."""
        args, kwargs = tree_map_only(cls, _real, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _settled(self) -> torch.Tensor:
        settle_now([self])
        return _real(self) if type(self) is DeferredTensor else self

    def as_subclass(self, cls: Any) -> Any:
        return self._settled().as_subclass(cls)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        sent = this_thread.send and this_thread.send(self)
        return sent or self._settled().__reduce_ex__(protocol)


class Unfit(Exception):
    """A call that cannot be put off."""


def require(condition: Any) -> None:
    """In a function of RECORDED: unless this holds, the call is made on real tensors."""
    if not condition:
        raise Unfit


def state_of(tensor: Any) -> State:
    return vars(tensor)[_STATE]


def value_of(tensor: Any) -> Planes | None:
    return state_of(tensor).current() if type(tensor) is DeferredTensor else None


def deferred(recording: Recording, value: Planes) -> Any:
    return DeferredTensor.of(State(recording, value), value.shape, value.dtype)


def _real(tensor: DeferredTensor) -> torch.Tensor:
    state = state_of(tensor)
    assert state.recording.runner is not None
    return (
        state.recording.forcing(state.compute, state.recording.runner) if state.real is None else state.real
    )


def settle_now(tensors: list[Any]) -> None:
    """Compute stand-ins because the user's code needs their values."""
    states = list(map(state_of, tensors))
    states[0].recording.forcing(settle, states, states[0].recording.runner)


def settle(states: Iterable[State], runner: Any) -> None:
    """Turn the stand-ins that are still in use into ordinary tensors. Like images share a launch."""
    living = {id(state): (state, tensor) for state in states if (tensor := state.ref()) is not None}
    alike: dict[Any, list[tuple[State, Planes]]] = defaultdict(list)
    for state, _ in living.values():
        value = state.independent()
        if value and not value.interleaved and len(value.pieces) == 1 and type(value.pieces[0]) is Piece:
            alike[value.shape, value.pieces[0].group].append((state, value))
    for members in (members for members in alike.values() if len(members) > 1):
        first, pieces = members[0][1], tuple(value.pieces[0] for _, value in members)
        whole = Planes(pieces, (len(members), *first.shape), first.dtype).lowered().compute(runner)
        for (state, _), real in zip(members, whole.unbind(), strict=True):
            state.real, state.value = real, None
    for state, _ in living.values():
        state.compute(runner)
    for state, tensor in living.values():
        unrecorded(_become_real, state, tensor)


def _become_real(state: State, tensor: Any) -> None:
    assert state.real is not None
    state.ref, attributes = lambda: None, dict(vars(tensor))
    del attributes[_STATE]
    # If torch refuses, since the user has a weak reference to it, it goes on forwarding.
    with DisableTorchFunctionSubclass(), suppress(RuntimeError):
        torch.utils.swap_tensors(tensor, state.real.detach())
        vars(tensor).update(attributes)
