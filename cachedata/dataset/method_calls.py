"""CachedDataset's `only=`: caches the calls of one method, and runs the rest of `__getitem__` as written."""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import PurePath
from types import FunctionType
from typing import Any

import numpy as np
from torch.utils.data import Dataset, Subset

from ..batching.pipeline import Pipeline
from ..builder.probing import spread
from ..errors import CacheError, CacheWarning, Damaged
from ..introspect.code_checks import edited, loaded, run_on, running, stored
from ..introspect.naming import sample_error
from ..introspect.objects import attributes
from ..introspect.randomness import RNGMonitor, forgetting_new_generators
from ..introspect.values import digest
from ..records.encode import ChangedSince, Encoder, Unstorable
from ..runtime.log import ignoring_errors, log_ignored
from ..tracing.batches import reads_batches
from ..tracing.copies import Copy
from ..tracing.plan import Unsplittable
from ..transforms.steps import Arguments

_PROBES = 4


class MethodCalls(Dataset[Any]):
    """A dataset with a sample for each distinct call of the method."""

    def __init__(self, dataset: Any, name: str, calls: list[Arguments] | None) -> None:
        """Without `calls`, the method takes the sample's index."""
        self.dataset, self.name, self.calls = dataset, name, calls

    def __len__(self) -> int:
        return len(self.dataset if self.calls is None else self.calls)

    def __getitem__(self, index: int) -> Any:
        args, kwargs = ((index,), {}) if self.calls is None else self.calls[index]
        return getattr(self.dataset, self.name)(*args, **kwargs)

    def reach(self) -> tuple[list[str], list[tuple[Any, str]]]:
        """Return the name that this reads by, and the methods of the dataset that it does not run."""
        classes = type(self.dataset).__mro__
        others = (method for cls in classes for name, method in vars(cls).items() if name != "__getitem__")
        # As in `super().__getitem__(index)`.
        if any(type(m) is FunctionType and "__getitem__" in m.__code__.co_names for m in others):
            return [self.name], []
        return [self.name], [(cls, "__getitem__") for cls in classes]


class MethodCachedDataset(Dataset[Any]):
    """The dataset, with the method answered from `results`. A call that is not among them runs."""

    def __init__(self, dataset: Any, method: MethodCalls, results: Pipeline) -> None:
        self.dataset, self.method, self.results = dataset, method, results
        self._positions: dict[Any, int] | None = None
        # A Subset leaves out the calls that failed in the build.
        kept = results.source.indices if type(results.source) is Subset else range(results.length)
        if method.calls is not None:
            self._positions = {_key(method.calls[n]): position for position, n in enumerate(kept)}
        elif type(kept) is not range:
            self._positions = {int(n): position for position, n in enumerate(kept)}

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._twin[index]

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        if reads_batches(self.dataset):
            return self._twin.__getitems__(indices)
        return [self[index] for index in indices]

    @cached_property
    def _twin(self) -> Any:
        return _intercepted(self.dataset, self.method.name, self._answer)

    def _answer(self, method: Callable[..., Any], call: Arguments) -> Any:
        key = _key(call)
        if self._positions is not None:
            position = self._positions.get(key)
        else:
            position = key if type(key) is int and 0 <= key < self.results.length else None
        if position is not None:
            try:
                return self.results.sample(position)
            except Damaged as error:  # The dataset might catch it, and answer with another sample.
                lines = *str(error).splitlines(), "Until then, the method runs instead."
                warnings.warn(CacheWarning(*lines), stacklevel=2)
        return method(*call.args, **call.kwargs)

    def drift(self, reads: Callable[[str], bool]) -> str | None:
        """Name an attribute that the method reads and that differs in the copy that was cached, if any."""
        then, now = attributes(self.method.dataset), attributes(self.dataset)
        return next((f"dataset.{k}" for k, v in now.items() if v is not then.get(k) and reads(k)), None)

    def prove(self) -> None:
        """Raise Unsplittable if the dataset needs more of the method than its result."""
        monitor = RNGMonitor([self.dataset])

        def outcome(index: int, answer: Callable[..., Any]) -> Any:
            forgetting = forgetting_new_generators([self.dataset])
            with ignoring_errors("checking only= on a sample"), monitor.fork_rng(index), forgetting:
                return digest(_intercepted(Copy(self.dataset, set()).root, self.method.name, answer)[index])

        for index in spread(len(self), 2):
            ours, truth = outcome(index, self._answer), outcome(index, _run)
            if ours != truth and (ours is None or truth == outcome(index, _run)):
                raise Unsplittable(
                    f"sample {index} differs when `{self.method.name}` is not run",
                    "Make that method return all that it finds, and set no attributes.",
                )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_twin"}


def calls_of(dataset: Any, name: Any) -> MethodCalls:
    """Find the calls that reading each sample makes. Raises CacheError or Unsplittable."""
    owner = type(dataset).__name__
    if not isinstance(name, str) or name == "__getitem__" or not callable(getattr(dataset, name, None)):
        raise CacheError(
            f"only={name!r} does not name a loading method of {owner}. Pass the name of a method that its "
            "__getitem__ calls. For a Subset, wrap the dataset inside it and take the Subset of that."
        )
    rest = running([type(dataset)], ["__getitem__", "__getitems__"], without=name)
    written = stored(rest) | (edited(rest) & loaded(rest))
    if names := written & loaded(run_on(dataset, getattr(dataset, name))):
        raise Unsplittable(f"it sets `{min(names)}` for `{name}` to read", "Pass that as an argument.")
    working, monitor = Copy(dataset, set()).root, RNGMonitor([dataset])
    with monitor.fork_rng(0), forgetting_new_generators([dataset]):
        probes = {index: _calls(working, name, index) for index in spread(len(dataset), _PROBES)}
        keys = {index: [_key(call) for call, _ in made] for index, made in probes.items()}
        if probes and all(key is None for made in keys.values() for key in made):
            raise CacheError(
                f"{owner}.__getitem__ does not call self.{name} with an index, a path or other plain values, "
                "so there is nothing to cache. Pass the name of a method that it calls in that way."
            )
        if all(index in made and all(type(key) is int for key in made) for index, made in keys.items()):
            return MethodCalls(dataset, name, None)
        # To learn a sample's second call, its first need not load anything, unless one leads to the other.
        answers = [result for _, result in max(probes.values(), key=len)]
        faked = all(keys[i] == [_key(c) for c, _ in _calls(working, name, i, answers, True)] for i in probes)
        made = (_calls(working, name, index, answers, faked) for index in range(len(dataset)))
        found = {_key(call): call for calls in made for call, _ in calls}
    return MethodCalls(dataset, name, [call for key, call in found.items() if key is not None])


class _Enough(BaseException):
    """The sample has made as many calls as any probe did."""


def _calls(
    dataset: Any, name: str, index: int, answers: list[Any] | None = None, faked: bool = False
) -> list[tuple[Arguments, Any]]:
    made: list[tuple[Arguments, Any]] = []

    def note(method: Callable[..., Any], call: Arguments) -> Any:
        position = len(made)
        made.append((call, None))
        if answers is not None and len(made) == len(answers):
            raise _Enough
        made[position] = call, answers[position] if answers and faked else _run(method, call)
        return copy.deepcopy(made[position][1])

    try:
        _intercepted(dataset, name, note)[index]
    except _Enough:
        pass
    except Exception as error:
        if answers is None:
            raise sample_error(dataset, index, None, error) from error
        log_ignored("listing a sample's calls")
    return made


def _run(method: Callable[..., Any], call: Arguments) -> Any:
    """Call the method and copy its result, since the rest of `__getitem__` may edit the dataset's memory."""
    return copy.deepcopy(method(*call.args, **call.kwargs))


def _key(call: Arguments) -> Any:
    """Return a key that is equal for equal arguments, or None if they cannot be compared."""
    if not call.joint and isinstance(value := call.args[0], int | np.integer | str | PurePath):
        return value if isinstance(value, str | PurePath) else int(value)
    encoder = Encoder()
    try:
        return encoder.finish([encoder.add(tuple(call))])
    except (Unstorable, ChangedSince):
        return None


def _intercepted(dataset: Any, name: str, answer: Callable[[Any, Arguments], Any]) -> Any:
    """Return a twin that shares the dataset's `__dict__`, and whose method `name` calls `answer`."""
    cls: Any = type(dataset)
    twin: Any = object.__new__(_subclass(cls, name))
    object.__setattr__(twin, "__dict__", vars(dataset))
    object.__setattr__(twin, "_cachedata_method", partial(_ask, dataset, name, answer))
    return twin


def _ask(
    dataset: Any, name: str, answer: Callable[[Any, Arguments], Any], /, *args: Any, **kwargs: Any
) -> Any:
    return answer(getattr(dataset, name), Arguments(args, kwargs))


@lru_cache(maxsize=64)
def _subclass(cls: type, name: str) -> type:
    # A property comes before the instance's own attribute, as an ImageFolder's `loader` is.
    method = property(lambda self: self._cachedata_method)
    body = {name: method, "__slots__": ("_cachedata_method",), "__del__": lambda self: None}
    return type(cls.__name__, (cls,), body)
