"""Intercepts libraries' functions, under whatever name they are called, while any thread wants that.

A function written in Python gets other code, so that every reference to it leads to its hook. One written in
C is replaced where the program refers to it. Hooks pass the calls of other threads through.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ..runtime.platform import forks
from .objects import Child, children, reachable

#: It is given the library's own function, and then the call's arguments, with defaults filled in if the
#: function is written in Python.
Handler = Callable[..., Any]
_PLACEHOLDER = "the hook"

_lock = threading.RLock()


class Hook:
    """The interception of one function. `name` is "module:attribute.attribute"."""

    def __init__(self, name: str, handler: Handler) -> None:
        self.module, _, self._path = name.partition(":")
        self._handler = handler
        #: A token for each block that wants it installed. Ctrl-C would leave a count wrong for good.
        self._users: set[object] = set()
        #: The library's function, once its module is there.
        self.function: Any = None
        self._codes: tuple[CodeType, CodeType] | None = None
        self._replacement: Any = None
        self.home: Child | None = None

    def resolve(self) -> bool:
        """Return whether the program has imported the function."""
        if self.function is None and (owner := sys.modules.get(self.module)) is not None:
            *path, last = self._path.split(".")
            with suppress(AttributeError):  # This release of the library lacks it.
                for name in path:
                    owner = getattr(owner, name)
                self._prepare(getattr(owner, last), owner, last)
        return self.function is not None

    def _prepare(self, function: Any, owner: Any, name: str) -> None:
        if type(function) is FunctionType:
            # Its decorators still run. They share their code with other functions, and hide the arguments.
            function = inspect.unwrap(
                function, stop=lambda f: type(vars(f)["__wrapped__"]) is not FunctionType
            )
            code = function.__code__
            original = FunctionType(code, function.__globals__, None, None, function.__closure__)
            self._codes = code, _trampoline(code, partial(self._handler, original).__call__)
        elif isinstance(owner, ModuleType):
            handler = self._handler

            @wraps(function)
            def replacement(*args: Any, **kwargs: Any) -> Any:
                return handler(function, *args, **kwargs)

            self._replacement, self.home = replacement, Child("global", name, function, vars(owner))
        else:
            return
        self.function = function

    def _install(self, user: object, places: list[Child]) -> None:
        self._users.add(user)
        if self._codes is None:
            self._exchange(places, self.function, self._replacement)
        elif self.function.__code__ is not self._codes[1]:
            self.function.__code__ = self._codes[1]

    def _uninstall(self, user: object, places: list[Child]) -> None:
        self._users.discard(user)
        if self._codes is None:
            places = [place for place in places if place is not self.home] if self._users else places
            self._exchange(places, self._replacement, self.function)
        elif not self._users:
            self.function.__code__ = self._codes[0]

    @staticmethod
    def _exchange(places: list[Child], old: Any, new: Any) -> None:
        for place in places:
            if place.getter()() is old:
                place.put(new)


class HookSet:
    """Hooks that are installed together, with the other names under which `root` knows their C functions."""

    def __init__(self, hooks: Iterable[Hook], root: Any = None) -> None:
        self._hooks, self._root = list(hooks), root
        self._places: dict[Hook, list[Child]] = {}
        self._modules = 0

    def _look(self) -> None:
        new = {id(h.function): h for h in self._hooks if h not in self._places and h.resolve()}
        self._places.update({hook: [hook.home] if hook.home else [] for hook in new.values()})
        if self._root is not None and (in_c := {key: hook for key, hook in new.items() if hook.home}):
            for child in (child for obj in reachable(self._root, forward=False) for child in _refs(obj)):
                if id(child.value) in in_c and child.holder is not None:
                    self._places[in_c[id(child.value)]].append(child)
        self._modules = len(sys.modules)

    @contextmanager
    def installed(self) -> Iterator[None]:
        user = object()
        try:
            with _lock:
                if self._modules != len(sys.modules):
                    self._look()
                for hook, places in self._places.items():
                    hook._install(user, places)
            yield
        finally:
            try:
                self._uninstall(user)
            except KeyboardInterrupt:
                self._uninstall(user)
                raise

    def _uninstall(self, user: object) -> None:
        with _lock:
            for hook, places in self._places.items():
                hook._uninstall(user, places)


class _PartialsFunction:
    """A descriptor for the function of a `functools.partial`, which is otherwise read-only."""

    def __get__(self, bound: Any) -> Any:
        return bound.func

    def __set__(self, bound: Any, function: Any) -> None:
        bound.__setstate__((function, bound.args, bound.keywords, vars(bound)))


def _refs(obj: Any) -> list[Child]:
    if type(obj) is partial:
        return [Child("wrapped", "func", obj.func, obj, _PartialsFunction())]
    return [] if issubclass(type(obj), ModuleType) else children(obj)


def _trampoline(code: CodeType, target: Callable[..., Any]) -> CodeType:
    """Return code that can take the place of `code` in its function, and passes all arguments to `target`."""
    names = iter(code.co_varnames)
    positional = [next(names) for _ in range(code.co_argcount)]
    keywords = [next(names) for _ in range(code.co_kwonlyargcount)]
    star = [f"*{next(names)}"] if code.co_flags & inspect.CO_VARARGS else []
    stars = [f"**{next(names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    parameters = [*positional, *(star or ["*"] * bool(keywords)), *keywords, *stars]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    arguments = [*positional, *star, *(f"{name}={name}" for name in keywords), *stars]
    free = ", ".join(code.co_freevars)
    source = (
        f"def outer({free}):\n"
        f" def inner({', '.join(parameters)}):\n"
        f"  {f'nonlocal {free}' if free else 'pass'}\n"
        f"  _hook_ = {_PLACEHOLDER!r}\n"
        f"  return _hook_({', '.join(arguments)})\n"
    )
    made = compile(source, "<cachedata>", "exec")
    for _ in range(2):
        (made,) = (constant for constant in made.co_consts if isinstance(constant, CodeType))
    constants = tuple(target if constant == _PLACEHOLDER else constant for constant in made.co_consts)
    return made.replace(co_consts=constants, co_name=code.co_name, co_qualname=code.co_qualname)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


forks.register_at_fork(after_in_child=_renew_lock)
