"""Tells what is a transform, what holds transforms, and which callables can be traced into."""

import functools
from argparse import Namespace
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.utils.data import Dataset
from torchvision import transforms as v1
from torchvision.datasets.vision import StandardTransform
from torchvision.transforms import v2

from ..introspect.bytecode import sets_globals
from ..introspect.libraries import is_users
from ..introspect.marks import Marked, mark_of
from ..introspect.objects import MOST_ITEMS, attributes, own_dict, variables
from ..transforms.adapters import PipelineStep
from ..transforms.batched import as_batched
from ..transforms.registry import equivalent, is_library_transform, pipeline_steps
from ..transforms.steps import is_container, steps_of

CONTAINERS = (list, tuple, dict, OrderedDict, defaultdict)
_DEEPEST = 3


def is_callable(value: Any) -> bool:
    return callable(value) and not isinstance(value, type | BuiltinFunctionType)


def is_transform(name: str, value: Any) -> bool:
    """Return whether it is plainly a transform. Any other callable is tried once the dataset draws."""
    if not callable(value) or isinstance(value, type):
        return False
    if "transform" in name.lower() or "augment" in name.lower() or _is_known(value):
        return True
    return is_users(type(value).__module__) and any(_is_known(held) for _, held in _held(value))


def holds_transforms(value: Any, depth: int = 0) -> bool:
    """Return whether it is a dataset, or some other object that is to be copied and searched like one."""
    cls = type(value)
    if issubclass(cls, Dataset) or cls in (StandardTransform, torch.nn.ModuleList, torch.nn.ModuleDict):
        return True
    if type(own_dict(value)) is not dict or issubclass(cls, ModuleType | torch.Tensor):
        return False
    # A dataset need not inherit from torch's.
    indexable = hasattr(cls, "__getitem__")
    if indexable and "transform" in attributes(value):
        return True
    if callable(value) or not (is_users(cls.__module__) or cls in (SimpleNamespace, Namespace)):
        return False
    return any(
        is_transform(name, held)
        or (indexable and (is_callable(held) or (depth < _DEEPEST and holds_transforms(held, depth + 1))))
        for name, held in _held(value)
    )


def leads_on(value: Any) -> bool:
    """Return whether it is, or is a small container of, something callable or a holder of transforms."""
    return any(is_callable(item) or holds_transforms(item) for _, item in _flattened("", value))


def inside_of(transform: Any) -> Any:
    """Return a callable that does what `transform` does by calling transforms that it holds, or None.

    A Compose with such a callable among its steps is regrouped, so that the callable stands alone.
    """
    if mark_of(transform) or as_batched(transform) or pipeline_steps(transform):
        return None
    if not is_container(transform):
        return equivalent(transform) or (transform if _calls_transforms(transform) else None)
    compose = v2.Compose if isinstance(transform, v2.Compose) else v1.Compose
    if any(isinstance(step.function, PipelineStep) for step in steps_of(transform)):
        return None  # Those make sense only next to each other.
    parts: list[Any] = []
    run: list[Any] = []
    is_live = False
    for step in steps_of(transform):
        is_live |= step.name.startswith("Random") or step.mark == "stochastic"
        if is_live or step.mark or inside_of(step.function) is None:
            run.append(Marked(step.function, step.mark) if step.mark else step.function)
        else:
            parts += [compose(run), step.function] if run else [step.function]
            run = []
    return compose([*parts, compose(run)] if run else parts) if parts else None


def _is_known(value: Any) -> bool:
    return is_callable(value) and bool(mark_of(value) or as_batched(value) or is_library_transform(value))


def _calls_transforms(value: Any) -> bool:
    cls = type(value)
    if cls in (v1.Lambda, v2.Lambda):
        return _calls_transforms(value.lambd)
    if cls is MethodType:
        return not isinstance(value.__self__, Dataset | type) and _calls_transforms(value.__self__)
    if cls is functools.partial:
        arguments = _flattened("", [*value.args, value.keywords])
        return _calls_transforms(value.func) or any(is_transform(*argument) for argument in arguments)
    if cls is FunctionType:
        # Its copy has a copy of the globals, where nobody would see what it sets.
        if not is_users(value.__module__) or sets_globals(value.__code__):
            return False
        named = (pair for name, child in variables(value).items() for pair in _flattened(name, child.value))
        return any(is_transform(*pair) and pair[1] is not value for pair in named)
    if not is_users(cls.__module__) or own_dict(value) is None or not attributes(value):
        return False
    if isinstance(value, torch.nn.Module) and (
        value._forward_hooks or value._forward_pre_hooks or next(value.parameters(), None) is not None
    ):
        return False
    lists = (held for held in attributes(value).values() if type(held) in (list, tuple) and len(held) > 1)
    return any(all(map(is_callable, held)) for held in lists) or any(
        is_transform(name, held) or (is_callable(held) and is_users(type(held).__module__))
        for name, held in _held(value)
    )


def _held(value: Any) -> Iterator[tuple[str, Any]]:
    for name, attribute in attributes(value).items():
        yield from _flattened(str(name), attribute)


def _flattened(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if type(value) in (torch.nn.ModuleList, torch.nn.ModuleDict):
        value = value._modules
    if type(value) not in CONTAINERS:
        yield name, value
    elif len(value) <= MOST_ITEMS and depth < _DEEPEST:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(f"{name}[{key!r}]", item, depth + 1)
