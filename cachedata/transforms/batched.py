"""`batched`, for steps that take and return a whole batch, and how such a step is run on a device."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from types import MethodType
from typing import Any, cast

import torch
from torch import nn

from ..errors import CacheError
from ..introspect.marks import AnyStep, Marked, mark_of
from ..introspect.objects import reachable
from .stacking import WrongLength, stack, stackable_rows, unstack

CPU = torch.device("cpu")
_DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
#: A call's positional and keyword arguments.
Call = tuple[tuple[Any, ...], dict[str, Any]]


class BadBatchedStep(CacheError):
    """The step itself is at fault, whichever sample it is given."""


def batched(step: AnyStep) -> AnyStep:
    """Declare that `step` takes and returns a whole batch. The result takes one sample, as other steps do.

    Wraps a function or a module, or decorates a function, a method or a class. It runs without gradients.
    Before the cut, the build calls it on batches, on the GPU if there is one, and stores each sample's part.
    After the cut, it runs on each batch on the loader's device.
    """
    if isinstance(step, type):
        name = "forward" if issubclass(step, nn.Module) else "__call__"
        if any(name in vars(base) for base in step.__mro__):
            setattr(step, name, batched(getattr(step, name)))
            return cast(AnyStep, step)
    if not callable(step) or isinstance(step, type):
        raise TypeError(f"batched() takes one step (a function, a callable object or a class), not {step!r}.")
    return step if as_batched(step) else cast(AnyStep, Batched(step))


class Batched(Marked):
    """A step that takes whole batches. Called with one sample, it makes a batch of that."""

    def __init__(self, step: Callable[..., Any]) -> None:
        super().__init__(step, mark_of(step))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.each([(args, kwargs)], CPU)[0]

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else Batched(MethodType(self.__wrapped__, instance))

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> Any:
        name = super().__reduce__()
        return name if isinstance(name, str) else (batched, (self.__wrapped__,))

    def __repr__(self) -> str:
        return f"batched({self.__wrapped__!r})"

    def _cachedata_identity(self) -> Any:
        return (self.__wrapped__,)

    def each(self, calls: Sequence[Call], device: torch.device) -> list[Any]:
        """Return each call's result, on the CPU. Samples that cannot be stacked go in separate batches."""
        results, device = dict[int, Any](), self.device_for(device)
        for rows in stackable_rows(calls):
            result = self.whole(stack([calls[row] for row in rows], device), device)
            with self.checking_length(len(rows)):
                results.update(zip(rows, unstack(result, len(rows)), strict=True))
        return [results[row] for row in range(len(calls))]

    def whole(self, call: Call, device: torch.device) -> Any:
        """Call the step on a batch that is on `device`. Weights on the CPU are copied for the call."""
        with torch.no_grad():
            if device == CPU or not (weights := self._weights()) or not all(w.is_cpu for w in weights):
                return self.__wrapped__(*call[0], **call[1])
            holder = _Holder(self.__wrapped__, self._modules())
            named = chain(holder.named_parameters(), holder.named_buffers())
            moved = {name: weight.to(device) for name, weight in named}
            result = torch.func.functional_call(holder, moved, (call,))
            for name, buffer in holder.named_buffers():
                if holder.get_submodule(name.rpartition(".")[0]).training:  # It may keep running figures.
                    buffer.copy_(moved[name])
            return result

    def device_for(self, wanted: torch.device) -> torch.device:
        """Return `wanted`, unless the user has put the step's weights on a device."""
        return next((weight.device for weight in self._weights() if not weight.is_cpu), wanted)

    @contextmanager
    def checking_length(self, count: int) -> Iterator[None]:
        try:
            yield
        except WrongLength as error:
            raise BadBatchedStep(
                f"The batched step `{name_of(self)}` was given a batch of {count}, and returned {error}.",
                "Return a tensor or a list with an item for each sample, or a tuple or a dict of those.",
            ) from None

    def _modules(self) -> list[nn.Module]:
        found = reachable(self.__wrapped__, forward=False, stop_at=(nn.Module, torch.utils.data.Dataset))
        return [each for each in found if issubclass(type(each), nn.Module)]

    def _weights(self) -> list[torch.Tensor]:
        return [weight for each in self._modules() for weight in chain(each.parameters(), each.buffers())]


class _Holder(nn.Module):
    def __init__(self, step: Callable[..., Any], modules: list[nn.Module]) -> None:
        super().__init__()
        self.held, self.steps = nn.ModuleList(modules), [step]

    def forward(self, call: Call) -> Any:
        return self.steps[0](*call[0], **call[1])


def as_batched(step: Any) -> Batched | None:
    """Return what takes whole batches for a step: itself, or its method. Hooks expect single samples."""
    cls = type(step)
    if cls is Batched:
        return step
    if cls.__call__ is nn.Module.__call__:
        method = None if step._forward_hooks or step._forward_pre_hooks else step.forward
    else:
        method = cls.__call__.__get__(step) if type(cls.__call__) is Batched else None
    return method if type(method) is Batched else None


def name_of(step: Batched) -> str:
    function: Any = step.__wrapped__
    name = getattr(function, "__name__", type(function).__name__)
    return type(function.__self__).__name__ if name in ("__call__", "forward") else name


@contextmanager
def refusing_training_mode(step: Batched) -> Iterator[None]:
    """Raise before this thread runs a dropout or a batch norm in training mode, however it gets to one."""
    thread = threading.get_ident()

    def check(module: Any, _: Any) -> None:
        drops = isinstance(module, _DROPOUTS) and module.p > 0
        if (
            module.training
            and (drops or isinstance(module, _BATCH_NORMS))
            and threading.get_ident() == thread
        ):
            effect = "is random" if drops else "depends on the other samples of a batch"
            raise BadBatchedStep(
                f"The batched step `{name_of(step)}` cannot be cached: it runs a {type(module).__name__} "
                f"in training mode, which {effect}.",
                "Call .eval() on the model. Or mark the step stochastic(), to run it in each epoch.",
            )

    with nn.modules.module.register_module_forward_pre_hook(check):
        yield
