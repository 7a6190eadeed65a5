"""Shows that code only joins and opens a folder's path, so that the folder's name does not matter."""

import builtins
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch.utils.data import Dataset
from torchvision.datasets import DatasetFolder

from ...introspect.bytecode import nested_code, read_operations
from ...introspect.libraries import is_library
from ...storage.sources import Move, is_within
from .hasher import ObjectHasher
from .reads import Reads

#: Where a value has the path. None: nowhere. FOLDER: it may be the folder's. INSIDE: it is one below that.
#: A tuple has a shape for each item, and a list has one for all.
Shape = Any
FOLDER, INSIDE = "folder", "inside"
#: Functions by their library and name. These return a path, and those what is in the file.
#: OpenCV's name no library.
_JOINING = {"posixpath.join", "ntpath.join", "posix.fspath", "nt.fspath", "builtins.str", "pathlib.Path"}
_OPENING = {
    *("io.open", "_io.open", "gzip.open", "genericpath.exists", "genericpath.isfile", "PIL.open"),
    *("numpy.load", "numpy.loadtxt", "numpy.fromfile", "torch.load", "pandas.read_csv", "None.imread"),
    *("torchvision.default_loader", "torchvision.pil_loader", "torchvision.read_image"),
    *("torchvision.read_file", "torchvision.decode_image"),
}
_OPENING_METHODS = {"open", "read_text", "read_bytes", "exists", "is_file"}
#: By BINARY_OP's argument, which is the same in every version.
_OPERATORS = {0: "+", 11: "/"}
#: An open file tells its path by these.
_TELLING = {"name", "filename"}
_OTHER_LOADS = {"IMPORT_FROM", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF", "LOAD_FROM_DICT_OR_GLOBALS"}
_LONGEST_ROW = 8


class _Doubt(Exception):
    """The path may be used in another way."""


class _Value(NamedTuple):
    """What is known of a value on the stack. `name` is that of the attribute or variable that it is from."""

    shape: Shape = None
    known: Any = None
    name: str = ""


def only_opens(loader: Any) -> bool:
    """Return whether a function does nothing with its first argument but open it."""
    flow = _Flow([], {})
    try:
        flow.call(loader, [_Value(INSIDE)])
        flow.follow()
    except _Doubt:
        return False
    return True


def only_joins_and_opens(hasher: ObjectHasher, reads: Reads, labels: set[str], move: Move) -> bool:
    """Return whether that is all that the code does with the paths in the parts that have these labels."""
    labels = labels | {alias for alias, first in hasher.aliases.items() if first in labels}
    if not labels:
        return True
    if reads.is_reflective:
        return False
    called: dict[str, list[Any]] = defaultdict(list)
    for node in hasher.nodes.values():
        for name, label in node.children:
            called[name.rpartition(".")[2].removeprefix(" > ")].append(hasher.values[label])
    flow = _Flow(reads.functions, called)
    holders = {label: (node.value, name) for node in hasher.nodes.values() for name, label in node.children}
    try:
        for label in labels & reads.labels:
            for name in _names(*holders.get(label, (None, "")), reads.names_of(label)):
                flow.hold(name, _shape(hasher.values[label], move.new) or _doubt())
        flow.follow()
    except _Doubt:
        return False
    return True


def _doubt() -> Any:
    raise _Doubt


def _names(holder: Any, child: str, names: set[str]) -> set[str]:
    """Return the names by which all code that gets a part must take it from its holder."""
    cls = type(holder)
    if issubclass(cls, DatasetFolder) and cls.__getitem__ is DatasetFolder.__getitem__:
        is_plain = child in (".root", ".samples", ".imgs") and only_opens(holder.loader)
        return {child[1:]} if is_plain else _doubt()
    if issubclass(cls, Dataset) and not is_library(cls.__module__) and child not in (".classes", ".targets"):
        return {child[1:].rstrip("'")}
    return _doubt() if "" in names else names


def _shape(value: Any, folder: str) -> Shape:
    if isinstance(value, str | PurePath):
        return FOLDER if str(value) == folder else INSIDE if is_within(str(value), folder) else None
    if type(value) not in (list, tuple):
        return None if type(value) in (int, float, bool, type(None)) else _doubt()
    shapes = [_shape(item, folder) for item in value]
    if not any(shapes):
        return None
    if all(shape == shapes[0] for shape in shapes):
        return shapes[:1]
    return tuple(shapes) if len(shapes) <= _LONGEST_ROW else _doubt()


class _Flow:
    """Follows paths through functions. Any instruction that it does not know must find none on the stack."""

    def __init__(self, functions: Iterable[FunctionType], called: dict[str, list[Any]]) -> None:
        self._functions, self._called = set(functions), called
        #: By name, or for a local variable by its code and name.
        self._shapes: dict[Any, Shape] = {}

    def hold(self, key: Any, shape: Shape) -> None:
        if shape and (held := self._shapes.setdefault(key, shape)) != shape:
            self._shapes[key] = FOLDER if (held, shape) in ((FOLDER, INSIDE), (INSIDE, FOLDER)) else _doubt()

    def follow(self) -> None:
        known = None
        while self._shapes and known != (known := (dict(self._shapes), len(self._functions))):
            for function in list(self._functions):
                for code in nested_code(function.__code__):
                    self._run(code, vars(builtins) | function.__globals__)

    def call(self, function: Any, arguments: list[_Value], is_method: bool = False) -> Shape:
        """Return the shape of the result of a call that is given a path."""
        library = str(getattr(function, "__module__", None)).partition(".")[0]
        name = f"{library}.{getattr(function, '__name__', '')}"
        if type(function) is FunctionType and not is_library(function.__globals__.get("__name__")):
            code = function.__code__
            if len(arguments) + is_method > code.co_argcount:
                raise _Doubt
            self._functions.add(function)
            for variable, argument in zip(code.co_varnames[is_method:], arguments, strict=False):
                self.hold(variable if variable in code.co_cellvars else (code, variable), argument.shape)
            return None
        first, *rest = (argument.shape for argument in arguments)
        if name == "builtins.len" and type(first) in (list, tuple):
            return None
        if first not in (FOLDER, INSIDE) or any(rest):
            raise _Doubt
        if name in _JOINING:
            return INSIDE if rest else first
        return None if name in _OPENING else _doubt()

    def _call(self, callee: _Value, arguments: list[_Value], has_keywords: bool) -> Shape:
        if callee.shape:  # A method of the path.
            is_opening = callee.name in _OPENING_METHODS and not any(each.shape for each in arguments)
            return None if is_opening else _doubt()
        if not any(argument.shape for argument in arguments):
            return None
        functions = [callee.known] if callee.known is not None else self._called.get(callee.name, [])
        if len(set(map(id, functions))) != 1:
            raise _Doubt
        function = functions[0]
        is_own = type(function) is FunctionType and not is_library(function.__globals__.get("__name__"))
        if is_own and (has_keywords or (callee.known is None and _may_be_method(function) is None)):
            raise _Doubt
        return self.call(
            function, arguments, is_own and callee.known is None and bool(_may_be_method(function))
        )

    def _run(self, code: CodeType, namespace: dict[str, Any]) -> None:
        stack: list[_Value] = []
        if "locals" in code.co_names or not _TELLING.isdisjoint(code.co_names):
            raise _Doubt
        # A call's keywords are a tuple of strings among the constants.
        tuples = [each for each in code.co_consts if type(each) is tuple and each and type(each[0]) is str]
        if any(type(text) is str and text in self._shapes for each in tuples for text in each):
            raise _Doubt

        def pop(count: int) -> list[_Value]:
            return [stack.pop() if stack else _Value() for _ in range(count)][::-1]

        operations = read_operations(code)
        offsets = [operation.offset for operation in operations]
        targets = {bisect_left(offsets, target) for name, target, _ in operations if "JUMP" in name}
        for position, (name, value, _) in enumerate(operations):
            if position in targets:  # Another branch may have left other values.
                stack[:] = [_Value(each.shape) for each in stack]
            is_shared = not name.endswith("_FAST") or value in (*code.co_cellvars, *code.co_freevars)
            key = value if is_shared else (code, value)
            if name in ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL"):
                known = namespace.get(value) if name == "LOAD_GLOBAL" else None
                stack.append(_Value(self._shapes.get(key), known, "" if name == "LOAD_FAST" else value))
            elif name == "LOAD_CONST":  # A string that names a path may be a key, and nothing else.
                stack.append(_Value("key" if type(value) is str and value in self._shapes else None, value))
            elif name == "LOAD_ATTR":
                stack.append(self._attribute(pop(1)[0], value))
            elif name in ("STORE_FAST", "STORE_DEREF"):
                self.hold(key, pop(1)[0].shape)
            elif name == "BINARY_SUBSCR":
                stack.append(_Value(self._item(*pop(2))))
            elif name == "UNPACK_SEQUENCE":
                (row,) = pop(1)
                stack += [_Value(self._item(row, _Value(None, n))) for n in reversed(range(value))]
            elif name == "CALL":
                callee, *arguments = pop(value + 1)
                stack.append(_Value(self._call(callee, arguments, bool(tuples))))
            elif name == "FORMAT_SIMPLE" or (name == "FORMAT_VALUE" and value == (None, False)):
                stack.append(_Value(pop(1)[0].shape))
            elif name in ("FORMAT_VALUE", "FORMAT_WITH_SPEC"):
                parts = pop(2 if name == "FORMAT_WITH_SPEC" or value[1] else 1)
                stack.append(_doubt() if any(part.shape for part in parts) else _Value())
            elif name in ("BUILD_STRING", "BINARY_OP"):
                operator = _OPERATORS.get(value, "") if name == "BINARY_OP" else "+"
                stack.append(_Value(_joined(pop(2 if name == "BINARY_OP" else value), operator)))
            elif name == "POP_TOP":
                pop(1)
            elif any(each.shape for each in stack) or (name in _OTHER_LOADS and value in self._shapes):
                raise _Doubt
            else:
                stack.clear()

    def _attribute(self, holder: _Value, name: str) -> _Value:
        if holder.shape:
            is_opening = holder.shape in (FOLDER, INSIDE) and name in _OPENING_METHODS
            return _Value("method", None, name) if is_opening else _doubt()
        known = vars(holder.known).get(name) if isinstance(holder.known, ModuleType) else None
        return _Value(self._shapes.get(name), known, name)

    def _item(self, holder: _Value, key: _Value) -> Shape:
        if key.shape == "key" and type(key.known) is str and not holder.shape:
            return self._shapes[key.known]
        if key.shape or (holder.shape and type(key.known) is slice):
            raise _Doubt
        if type(holder.shape) is list:
            return holder.shape[0]
        if type(holder.shape) is tuple and type(key.known) is int and key.known < len(holder.shape):
            return holder.shape[key.known]
        return _doubt() if holder.shape else None


def _joined(parts: list[_Value], operator: str) -> Shape:
    """Return the shape of a path with something after it, unless that may make it another folder's."""
    if not any(part.shape for part in parts):
        return None
    first, *rest = parts
    if not operator or first.shape not in (FOLDER, INSIDE) or any(part.shape for part in rest):
        raise _Doubt
    has_slash = bool(rest) and type(rest[0].known) is str and rest[0].known.startswith("/")
    return INSIDE if operator == "/" or first.shape == INSIDE or has_slash else _doubt()


def _may_be_method(function: FunctionType) -> bool | None:
    """Return whether a function takes its object first, or None if that is not clear."""
    *outer, _ = function.__code__.co_qualname.split(".")
    takes_self = function.__code__.co_varnames[:1] == ("self",)
    return takes_self if takes_self == (bool(outer) and outer[-1] != "<locals>") else None
