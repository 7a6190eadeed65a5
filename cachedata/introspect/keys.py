"""Finds the constant keys by which code looks into a variable or an attribute, as in `config["size"]`.

It also finds the attributes that code reads without naming them in the usual way.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

from .bytecode import ANY_NAME, Operation, nested_code, read_operations, strings_in, uses_in

_NAMED = ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF")
#: Since Python 3.14, a subscript is this BINARY_OP.
_SUBSCRIPT = ("BINARY_OP", 26)
#: A field of a template for `format` that takes an attribute, as "{0.size}" does.
_FIELD = re.compile(r"\{\w*((?:\[[^\]{}]*\])*\.[\w.\[\]]+)")
_GETTERS = {"attrgetter", "methodcaller", "__getattribute__", "getattr_static", "getmembers"}
_READING_WHOLE = {"str", "repr", "ascii", "format", "hash", "astuple"}


class Key(NamedTuple):
    value: Any
    is_attribute: bool = False


#: Keys, one after the other. What the last one gives may be used in any way, so `()` is any use at all.
KeyPath = tuple[Key, ...]


@lru_cache(maxsize=4096)
def key_paths(code: CodeType) -> dict[str, set[KeyPath]]:
    """Return, for each attribute, global and enclosing variable, the paths that the code takes from it."""
    found: dict[str, set[KeyPath]] = defaultdict(set)
    for ops in map(read_operations, nested_code(code)):
        for index, op in enumerate(ops):
            if op.name in _NAMED and op.value == "getenv":
                keys = _lookup(ops, index + 1)
                found["environ"].add(() if keys is None else (keys[0],))
            elif op.name in _NAMED:
                found[op.value].update(_with_aliases(ops, index + 1))
            elif type(op.value) is str and op.name not in ("LOAD_FAST", "STORE_FAST", "COPY_FREE_VARS"):
                found[op.value].update([] if op.name in ("LOAD_CLOSURE", "MAKE_CELL") else [()])
    return dict(found)


def overwritten_fields(code: CodeType) -> set[tuple[str, Any]]:
    """Return the attribute and the key of each assignment such as `self.rows[index]["image"] = image`."""
    shape = ["LOAD_ATTR", "LOAD_FAST", "BINARY_SUBSCR", "LOAD_CONST", "STORE_SUBSCR"]
    ops = read_operations(code)
    runs = (ops[max(end - 4, 0) : end + 1] for end, op in enumerate(ops) if op.name == "STORE_SUBSCR")
    return {(run[0].value, run[3].value) for run in runs if [op.name for op in run] == shape}


def fields_in(texts: Iterable[str]) -> set[str]:
    """Return the attributes that these strings read if they are templates for `format`."""
    fields = (field for text in texts if "{" in text for field in _FIELD.findall(text))
    return {name for field in fields for name in re.findall(r"\.(\w+)", field)}


@lru_cache(maxsize=4096)
def indirect_names(code: CodeType) -> frozenset[str]:
    """Return the attributes that the code reads through templates, class patterns and `attrgetter`."""
    names = fields_in(strings_in(code))
    for ops in map(read_operations, nested_code(code)):
        for index, op in enumerate(ops):
            if op.name == "MATCH_CLASS":
                names.update(ops[index - 1].value, ["__match_args__"] if op.value else [])
            elif op.name in _NAMED and op.value in _GETTERS and code.co_name != op.value:
                constant = _lookup(ops, index + 1) if ops[index + 2].name == "CALL" else None
                names.update(constant[0].value.split(".") if constant else [ANY_NAME])
    return frozenset(names)


@lru_cache(maxsize=4096)
def used_whole(code: CodeType) -> frozenset[str]:
    """Return the variables and attributes that the code turns into text, hashes or compares."""
    names = set()
    for ops in map(read_operations, nested_code(code)):
        for index, op in enumerate(ops[:-1]):
            if op.name in (*_NAMED, "LOAD_FAST") and _is_used_whole(ops, index):
                names.add(op.value)
    aliases = {f"={name}" for name in names}
    return frozenset(names | {name for name, uses in uses_in(code).items() if uses & aliases})


def _is_used_whole(ops: list[Operation], index: int) -> bool:
    after = ops[index + 1]
    if after.name.startswith(("FORMAT_", "CONVERT_VALUE", "COMPARE_OP")):
        return True
    if after.name == "CALL":  # It is the last argument.
        start = index
        while ops[start].name == "LOAD_ATTR":
            start -= 1
        return ops[start - 1].name in _NAMED and ops[start - 1].value in _READING_WHOLE
    if after.name not in ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF"):
        return False
    return next(op for op in ops[index + 2 :] if op.name != "LOAD_ATTR").name == "COMPARE_OP"


def _with_aliases(ops: list[Operation], index: int) -> list[KeyPath]:
    """Return the path from here or, if its end is put in a local variable, that with each of those paths."""
    path, index = _path(ops, index)
    if ops[index].name != "STORE_FAST":
        return [path]
    uses = (n for n, op in enumerate(ops) if (op.name, op.value) == ("LOAD_FAST", ops[index].value))
    return [path + _path(ops, use + 1)[0] for use in uses] or [path]


def _path(ops: list[Operation], index: int) -> tuple[KeyPath, int]:
    """Return the keys that the instructions from `index` take, and the index after them."""
    keys: list[Key] = []
    while index + 1 < len(ops):
        op, after = ops[index : index + 2]
        if op.name == "LOAD_CONST" and (after.name == "BINARY_SUBSCR" or after[:2] == _SUBSCRIPT):
            key, index = Key(op.value), index + 2
        elif op[:2] == ("LOAD_ATTR", "get") and (lookup := _lookup(ops, index + 1)):
            key, index = lookup
        elif op.name == "LOAD_ATTR":
            key, index = Key(op.value, is_attribute=True), index + 1
        else:
            break
        if type(key.value) not in (str, int):
            return tuple(keys), index - 1
        keys.append(key)
    return tuple(keys), index


def _lookup(ops: list[Operation], index: int) -> tuple[Key, int] | None:
    """Return the key of a call with a constant and perhaps a constant default, and the index after it."""
    shape = [op.value if op.name == "CALL" else op.name for op in ops[index : index + 3]]
    for count in (1, 2):
        if shape[: count + 1] == [*["LOAD_CONST"] * count, count] and type(ops[index].value) is str:
            return Key(ops[index].value), index + count + 1
    return None
