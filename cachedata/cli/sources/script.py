"""Imports a script that has no `__main__` guard, as far as its training."""

import ast
import symtable
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch.utils import data

from ...decorator.loaders import is_internal
from ...errors import CacheError
from ...runtime.progress import say

_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef, ast.Import, ast.ImportFrom)
_TRAINING_CALLS = "fit", "train"


class _Training(BaseException):
    """Raised into a script that has begun to train. It is no Exception, so that the script lets it pass."""


def import_until_training(module: ModuleType, source: bytes, name: str) -> None:
    """Run the module's source, to get `name` from it. One that never trains runs to its end."""
    script = _Script(module, ast.parse(source, str(module.__file__)), name)
    if any(map(_is_guard, script.body)):
        exec(script.compiled(range(len(script.body))), vars(module))
        return
    start = script.run(next(filter(script.trains, range(len(script.body))), len(script.body)))
    if start == len(script.body):
        return
    place = f"{module.__file__} trains from line {script.body[start].lineno}"
    exec(script.compiled(script.missing_definitions(start)), vars(module))
    if name not in vars(module):
        raise CacheError(
            f"{place}, and has no {name!r} by then.",
            "Define it above that line, or use `cachedata run --build-only`, which needs no name.",
        )
    say(f"{place} and has no __main__ guard, so it ran only that far")


class _Script:
    """A script's top-level statements, which go by their numbers."""

    def __init__(self, module: ModuleType, tree: ast.Module, name: str) -> None:
        self._module, self.body = module, tree.body
        self._functions = {each.name: each for each in self.body if isinstance(each, _FUNCTIONS)}
        makers = {n: _stores(each) for n, each in enumerate(self.body) if not self._surely_trains(each)}
        #: The names that `name` is made from, and the last statement that assigns to one of them.
        self._needed, self._last = {name}, -1
        while found := [number for number, stores in makers.items() if stores & self._needed]:
            for number in found:
                del makers[number]
                self._needed |= _loads(self.body[number])
                if not isinstance(self.body[number], _DEFINITIONS):
                    self._last = max(self._last, number)

    def trains(self, number: int) -> bool:
        """Return whether the statement's text shows training. It is best not begun at all."""
        statement = self.body[number]
        if self._surely_trains(statement):
            return True
        if number <= self._last:
            return False
        if isinstance(statement, ast.Try) and statement.finalbody:  # That may save an untrained model.
            return True
        calls = (node.func for node in self._executed(statement) if isinstance(node, ast.Call))
        # A scaler that the dataset uses is fitted too.
        return any(_called(call) in _TRAINING_CALLS and _root(call) not in self._needed for call in calls)

    def run(self, end: int) -> int:
        """Run the statements before `end`. Return that, or the number of the one that began to train."""
        code, iterate, stops = self.compiled(range(end)), data.DataLoader.__iter__, []

        def stop(*_: Any, **__: Any) -> None:
            stops.append(self._running(code))
            raise _Training

        def iterate_or_stop(loader: Any) -> Any:
            # A pass that comes earlier may compute the mean that the dataset is to subtract.
            is_training = self._running(code) > self._last and not is_internal(loader)
            return stop() if is_training else iterate(loader)

        with (
            patch.object(torch.autograd, "backward", stop),
            patch.object(data.DataLoader, "__iter__", iterate_or_stop),
        ):
            try:
                exec(code, vars(self._module))
            except _Training:
                return stops[0]
        return end

    def missing_definitions(self, start: int) -> list[int]:
        """Return the functions, classes and imports from `start` on that the name needs."""
        missing = self._needed - vars(self._module).keys()
        later = list(enumerate(self.body))[start:]
        return [n for n, each in later if isinstance(each, _DEFINITIONS) and _stores(each) & missing]

    def compiled(self, numbers: range | list[int]) -> CodeType:
        """Compile with the other statements switched off. Without them, functions get other bytecode."""
        body = [
            each if number in numbers or _is_future(each) else _switched_off(each)
            for number, each in enumerate(self.body)
        ]
        return compile(ast.Module(body, []), str(self._module.__file__), "exec", dont_inherit=True)

    def _running(self, code: CodeType) -> int:
        """Return the number of the statement that this call comes from, or -1 on another thread."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code is not code:
            frame = frame.f_back
        line = frame.f_lineno if frame else 0
        return sum(statement.lineno <= line for statement in self.body) - 1

    def _surely_trains(self, statement: ast.stmt) -> bool:
        return any(
            (isinstance(node, ast.Call) and _called(node.func) == "backward")
            or (isinstance(node, ast.For) and ast.unparse(node.target) == "epoch")
            for node in self._executed(statement)
        )

    def _executed(self, statement: ast.stmt) -> Iterator[ast.AST]:
        """Yield the nodes of a statement, and those of the script's functions that it calls."""
        pending, functions = [statement], dict(self._functions)
        while pending:
            for node in _walk(pending.pop()):
                yield node
                if isinstance(node, ast.Call) and (function := functions.pop(ast.unparse(node.func), None)):
                    pending += function.body


def _walk(node: ast.AST) -> Iterator[ast.AST]:
    """Yield a node and those below it, but not what is inside a definition."""
    yield node
    if not isinstance(node, (*_DEFINITIONS, ast.Lambda)):
        for child in ast.iter_child_nodes(node):
            yield from _walk(child)


def _stores(statement: ast.stmt) -> set[str]:
    """Return the names that a statement binds, or to whose attributes or items it assigns."""
    names = set()
    for node in _walk(statement):
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            names.add(node.name)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names |= {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            names.add(_root(node))
    return names - {""}


def _loads(statement: ast.stmt) -> set[str]:
    """Return the global names that a statement reads, now or when what it defines is called."""
    names = set()
    tables = [symtable.symtable(ast.unparse(statement), "", "exec")]
    for table in tables:
        tables += table.get_children()
        names |= {
            each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced()
        }
    return names


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _called(function: ast.expr) -> str:
    return function.attr if isinstance(function, ast.Attribute) else _root(function)


def _is_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "'__main__'" in ast.unparse(statement.test)


def _is_future(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def _switched_off(statement: ast.stmt) -> ast.stmt:
    return ast.fix_missing_locations(
        ast.copy_location(ast.If(ast.Constant(False), [statement], []), statement)
    )
