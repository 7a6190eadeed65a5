"""Takes an albumentations `Compose` apart, binds its steps to their rules, and seeds the others.

The package gives every transform generators of its own, which repeat themselves in each worker and epoch.
"""

import copy
import random
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ...introspect.objects import attributes
from ...runtime import rng
from ..arrays import Note, blank
from ..rule import Action, NoRule
from ..rules.albumentations import binding
from ..specs import KeywordSpec
from . import Adapter, WrappedStep

#: Between two steps, boxes and keypoints are in an inner format. This key keeps them from being taken for
#: the user's. It has them as they were given, the images' shapes then, them as they are now, and all keys.
_ANNOTATIONS = "albumentations' inner annotations"
_IMAGES = ("image", "images", "volume", "volumes")
_LISTS = ("images", "masks")
#: OpenCV takes more in another way.
_MOST_CHANNELS = 4
#: Generators, what a call leaves behind, and what leads to other steps.
_NOT_SETTINGS = frozenset(
    "random_generator py_random seed params processors transforms check_each_transform _key2func".split()  # noqa: SIM905
)


def _steps(transform: Any) -> list["Reseeded"] | None:
    package: Any = sys.modules["albumentations"]
    if not hasattr(type(transform), "set_random_state"):
        return None
    if not isinstance(transform, package.BasicTransform | package.BaseCompose):
        return None
    if not _can_be_cut(transform, package):
        return [Reseeded(transform)]
    last = len(transform.transforms) - 1
    return [_Part(step, transform, n == 0, n == last) for n, step in enumerate(transform.transforms)]


def _can_be_cut(compose: Any, package: Any) -> bool:
    return (
        type(compose).__call__ is package.Compose.__call__
        and compose.p >= 1
        and compose.main_compose
        and not compose.save_applied_params
        and len(compose.transforms) > 0
        # Those that mix samples add boxes, with labels that only the Compose's own state explains.
        and not any(".mixing" in type(node).__module__ for node in _nodes(compose) if compose.processors)
    )


class Reseeded(WrappedStep):
    """A step that takes a seed from torch only if it draws at all, so a constant one looks constant."""

    def __call__(self, *args: Any, **data: Any) -> Any:
        transform = self.transform
        # With p=1 it would draw, to no effect.
        if not hasattr(transform, "transforms") and transform.p >= 1:
            data = {**data, "force_apply": True}
        with _seeded_on_demand(transform):
            return transform(*args, **data)

    def bind(self, spec: KeywordSpec) -> dict[str, Action]:
        transform = self.transform
        binding.tested_name(transform)
        if getattr(transform, "strict", False) and hasattr(transform, "main_compose"):
            raise NoRule("it is strict, and not cut")
        return self._bound(spec, transform._additional_targets, annotated=())

    def _bound(
        self, spec: KeywordSpec, roles: dict[str, str], annotated: Collection[str]
    ) -> dict[str, Action]:
        """`roles` has the additional targets, and `annotated` the kinds of annotation that it may move."""
        hidden = spec.others[_ANNOTATIONS][0] if _ANNOTATIONS in spec.others else ()
        nodes = [*_nodes(self.transform)]
        taken = {key for node in nodes for key in getattr(node, "_key2func", ())}
        if not annotated and any(node.processors for node in nodes):
            raise NoRule("it has boxes or key points, and is not cut")
        actions = {}
        for key in dict.fromkeys(("image", *spec.arrays, *spec.others, *hidden)):
            role, array = roles.get(key, key), spec.arrays.get(key)
            if (
                role in (*binding.OTHER_TARGETS, *binding.ANNOTATIONS, "force_apply")
                and role not in annotated
            ):
                raise NoRule(f"`{key}` has no batched rule")
            if role not in ("image", "mask", *annotated) and key in taken:
                raise NoRule(f"it takes `{key}`, which its Compose does not know")
            if role not in ("image", "mask") or (key != "image" and spec.others.get(key, ()) is None):
                continue
            dtypes = (torch.uint8, torch.float32, *((torch.int16, torch.int32) if role == "mask" else ()))
            if array is None or array.channels > _MOST_CHANNELS or array.dtype not in dtypes:
                raise NoRule(f"the kernels do not take its `{key}`")
            target = binding.Target(role == "mask", array.dtype, array.channels)
            actions[key] = binding.bind(self.transform, key, role, target)
        return actions

    def _cachedata_identity(self) -> Any:
        return [(type(node), _settings(node)) for node in _nodes(self.transform)]


class _Part(Reseeded):
    """One step of a Compose. The first and the last also do what the Compose does before and after them."""

    def __init__(self, transform: Any, compose: Any, first: bool, last: bool) -> None:
        super().__init__(transform)
        self.compose, self.first, self.last = compose, first, last

    def __call__(self, *args: Any, **data: Any) -> Any:
        if args:
            return self.compose(*args, **data)  # It says what is wrong.
        return self._around(super().__call__, data)

    def bind(self, spec: KeywordSpec) -> dict[str, Action]:
        compose = self.compose
        try:
            binding.tested_name(compose)
        except NoRule as reason:
            raise NoRule(f"in its Compose, {reason}") from None
        if (
            self.first
            and compose.strict
            and not all(map(compose._is_valid_key, (*spec.arrays, *spec.others)))
        ):
            raise NoRule("its Compose refuses one of the keywords")
        return self._bound(spec, compose.additional_targets, compose.processors)

    @property
    def runs_python(self) -> bool:
        return bool(self.compose.processors)

    def annotate(self, data: dict[str, Any], row: int, notes: list[Note], size: np.ndarray) -> dict[str, Any]:
        def run(**data: Any) -> dict[str, Any]:
            for note in notes:
                if note.chosen[row]:
                    data = note.change(row, data | {"image": blank(note.size[:, row])})
            return data | {"image": blank(size[:, row])}

        return self._around(run, data)

    def _around(self, run: Callable[..., dict[str, Any]], data: dict[str, Any]) -> dict[str, Any]:
        compose = self.compose
        if self.first:
            data.pop("force_apply", None)
            given, shapes = self._begin(data)
        else:
            given, shapes, now, keys = data.pop(_ANNOTATIONS, ({}, {}, {}, tuple(data)))
            data = {key: now[key] if key in now else data[key] for key in keys}
        data = compose.check_data_post_transform(run(**data))
        if self.last:
            return self._end(data, given, shapes)
        keys = tuple(data)
        now = {key: data.pop(key) for key in given if key in data}
        return {**data, _ANNOTATIONS: (given, shapes, now, keys)} if given else data

    def _begin(self, data: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        processors = self.compose.processors.values()
        keys = [key for p in processors for key in (*p.data_fields, *(p.params.label_fields or ()))]
        given = {key: copy.deepcopy(data[key]) for key in keys if key in data}
        # Of these, only that they were lists matters later.
        given |= {key: [] for key in _LISTS if isinstance(data.get(key), list | tuple)}
        shapes = {key: np.shape(data[key]) for key in _IMAGES if given and data.get(key) is not None}
        self.compose.preprocess(data)
        # A label's code depends on the samples that came before, so each row gets its own number instead.
        for key, count in self._labelled(data):
            data[key][:, -count:] = np.arange(len(data[key]))[:, None]
        return given, shapes

    def _end(self, data: dict[str, Any], given: dict[str, Any], shapes: dict[str, Any]) -> dict[str, Any]:
        """Postprocess. The Compose keeps the types and labels of its last input, so it sees these again."""
        compose, blanks = self.compose, {key: np.broadcast_to(np.uint8(0), s) for key, s in shapes.items()}
        again = {key: value for key, value in given.items() if key not in _LISTS} | blanks
        if given:
            compose.preprocess(again)
        compose._images_was_list, compose._masks_was_list = "images" in given, "masks" in given
        for key, count in self._labelled(data):
            data[key][:, -count:] = again[key][data[key][:, -1].astype(int), -count:]
        return compose.postprocess(data)

    def _labelled(self, data: dict[str, Any]) -> Iterator[tuple[str, int]]:
        """Yield the key of each array whose last columns are labels, and how many those are."""
        for processor in self.compose.processors.values():
            for key in processor.data_fields:
                if processor.params.label_fields and key in data and len(data[key]):
                    yield key, len(processor.params.label_fields)

    def _cachedata_identity(self) -> Any:
        formats = {name: processor.params for name, processor in self.compose.processors.items()}
        return super()._cachedata_identity(), formats, self.compose.additional_targets, self.first, self.last


def _settings(node: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(node).items() if name not in _NOT_SETTINGS}


def _nodes(transform: Any) -> Iterator[Any]:
    """Yield a transform and all those inside it, parents first."""
    if hasattr(transform, "set_random_state"):
        yield transform
        for child in vars(transform).get("transforms", ()):
            yield from _nodes(child)


@contextmanager
def _seeded_on_demand(transform: Any) -> Iterator[None]:
    own = [(node, node.random_generator, node.py_random) for node in _nodes(transform)]
    transform.set_random_state(_OnDemand(np.random.default_rng), _OnDemand(random.Random))
    try:
        yield
    finally:
        for node, *generators in own:
            node.set_random_state(*generators)


class _OnDemand:
    def __init__(self, make: Callable[[int], Any]) -> None:
        self._make, self._generator = make, None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._generator = self._generator or self._make(rng.draw_seed())
        return getattr(self._generator, name)


def _unseeded(transform: Any) -> list[Any]:
    own = attributes(transform)
    is_unseeded = "py_random" in own and own.get("seed") is None
    return [own["py_random"], own["random_generator"]] if is_unseeded else []


ADAPTER = Adapter(transform_modules=("albumentations.",), keyword_steps=_steps, unseeded=_unseeded)
