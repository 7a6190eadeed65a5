"""What cachedata knows about other libraries: one file for each, named after its top-level package.

A file is imported when an object of its library is met, and so never before the user has imported the
library. It registers rules with `rule.register`, and defines an `Adapter` named `ADAPTER` for all else.
Its steps are never exempt from the randomness detectors.
"""

import inspect
import pkgutil
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from importlib import import_module
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from ...introspect.marks import Mark
from ..arrays import Note
from ..rule import Action, NoRule
from ..specs import KeywordSpec

_LIBRARIES = frozenset(module.name for module in pkgutil.iter_modules(__path__))
#: By the ids of some code, whose hash is too slow for each batch: its checksum, and the code, to keep those.
_checked: dict[tuple[int, ...], tuple[int | None, list[Any]]] = {}


class Adapter(NamedTuple):
    #: A callable from a module with one of these prefixes is taken for a transform, whatever it is called.
    transform_modules: tuple[str, ...] = ()
    #: Splits a transform into steps, each called with the keywords that the last returned. Or returns None.
    keyword_steps: Callable[[Any], Sequence["WrappedStep"] | None] = lambda transform: None
    #: Returns a callable made of torchvision's classes that does what a transform does, or None.
    equivalent: Callable[[Any], Any] = lambda transform: None
    #: Splits a transform that is called with one argument into steps that take one. Or returns None.
    pipeline_steps: Callable[[Any], Sequence["PipelineStep"] | None] | None = None
    #: Returns the `collate_fn` of the library's loader, for a dataset or a step whose samples need it.
    collate: Callable[[Any], Callable[[Any], Any] | None] = lambda value: None
    #: Returns the generators that an object has seeded from the system, so that no program can count on them.
    unseeded: Callable[[Any], Sequence[Any]] = lambda value: ()


class WrappedStep:
    """A library's step, called in another way than the dataset would, such as with other generators."""

    def __init__(self, transform: Any) -> None:
        self.transform = transform
        self.__name__ = type(transform).__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def bind(self, spec: KeywordSpec) -> dict[str, Action]:
        """Return what it does to a batch of each image and mask, the main image first, or raise NoRule."""
        raise NoRule("it has no batched rule")

    @property
    def runs_python(self) -> bool:
        """Whether `annotate` has to be called for each sample when it is batched."""
        return False

    def annotate(self, data: dict[str, Any], row: int, notes: list[Note], size: np.ndarray) -> dict[str, Any]:
        """Do the rest of a batched call for one sample, whose pixels are blanks. `size` is that after it."""
        raise NotImplementedError


class PipelineStep(WrappedStep):
    """One step of a library's own Compose. Its input and its result may be in a form of the adapter's."""

    #: Whether its class says that it draws. Its results may then hold more than a seed settles.
    is_random = False
    #: Whether it only reads its input, and returns views of it or copies, in dicts and lists.
    only_crops = False
    #: Whether it only turns plain values back into the library's objects.
    only_restores = False

    def __init__(self, transform: Any, mark: Mark | None = None, name: str | None = None) -> None:
        super().__init__(transform)
        self.mark, self.__name__ = mark, name or getattr(transform, "__name__", self.__name__)

    def seed(self, seed: int) -> None:
        """Seed the step's own generators, if it has any."""


def unwrapped(step: Any) -> Any:
    """Return the user's own object."""
    return step.transform if isinstance(step, WrappedStep) else step


def adapters_for(cls: type) -> list[Adapter]:
    """Import and return the adapters of the libraries that a class or its bases come from."""
    libraries = dict.fromkeys(str(base.__module__).partition(".")[0] for base in cls.__mro__)
    return [_adapter(library) for library in libraries if library in _LIBRARIES]


@cache
def _adapter(library: str) -> Adapter:
    return import_module(f".{library}", __name__).ADAPTER


def require_tested(functions: Iterable[Any], checksums: Collection[int]) -> None:
    """Raise NoRule unless the functions' source is one that the rule was tested against.

    So a release that changes them runs as written, and so does a function that the user has patched.
    """
    codes = [*map(getattr, functions, repeat("__code__"), repeat(None))]
    if (key := tuple(map(id, codes))) not in _checked:
        _checked[key] = _checksum(codes), codes
    if _checked[key][0] not in checksums:
        raise NoRule("its code is not a version that the batched rule was tested against")


def _checksum(codes: list[Any]) -> int | None:
    try:
        return zlib.crc32("".join(map(inspect.getsource, codes)).encode())
    except (OSError, TypeError):  # It has no source, or is no function.
        return None
