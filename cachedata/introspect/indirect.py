"""Finds the attributes and variables that code reads without naming them in the usual way."""

import re
from collections.abc import Iterable
from functools import lru_cache
from types import CodeType

from .bytecode import ANY_NAME, code_names, nested_code, read_operations, strings_in

#: A field of a template for `format` that takes an attribute, as "{0.size}" does.
_FIELD = re.compile(r"\{\w*((?:\[[^\]{}]*\])*\.[\w.\[\]]+)")
_LOADS = "LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF"
#: After `environ` or `getenv`: a key that is a constant, a global or an attribute, and perhaps a default.
_NAMED_KEY = re.compile(
    r"(LOAD_ATTR )?(LOAD_CONST |(LOAD_GLOBAL |LOAD_DEREF |LOAD_FAST LOAD_ATTR )(LOAD_ATTR )*)"
    r"(BINARY_SUBSCR |STORE_SUBSCR |CALL1 |(LOAD_\w+ )+CALL2 )"
)
_GETTERS = "attrgetter", "methodcaller", "__getattribute__", "getattr_static", "getmembers"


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
            elif op.name in _LOADS and op.value in _GETTERS and code.co_name != op.value:
                (kind, name, _), call = ops[index + 1 : index + 3]
                is_constant = kind == "LOAD_CONST" and type(name) is str and call[:2] == ("CALL", 1)
                names.update(name.split(".") if is_constant else [ANY_NAME])
    return frozenset(names)


@lru_cache(maxsize=4096)
def computes_environment_key(code: CodeType) -> bool:
    """Return whether the code may read an environment variable whose name is kept nowhere."""
    if code_names(code).isdisjoint(("environ", "getenv")):
        return False
    for ops in map(read_operations, nested_code(code)):
        words = [f"CALL{op.value} " if op.name == "CALL" else f"{op.name} " for op in ops]
        for index in (
            n for n, op in enumerate(ops) if op.name in _LOADS and op.value in ("environ", "getenv")
        ):
            is_test = words[index + 1] == "CONTAINS_OP " and "LOAD_CONST " in words[index - 2 : index]
            if not is_test and not _NAMED_KEY.match("".join(words[index + 1 :])):
                return True
    return False
