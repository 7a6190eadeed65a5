"""Reads bytecode: what a function does, wherever it was written, and which names it takes from outside."""

import dis
from bisect import bisect_left
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

# Python compiles `module.function()` in one way if it saw the import, as in a script, and in another if it
# did not, as in a notebook. With these left out and LOAD_METHOD renamed, the two are the same.
_IDLE = frozenset({"NOP", "EXTENDED_ARG", "RESUME", "PRECALL", "PUSH_NULL", "NOT_TAKEN"})
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
_SIGNATURE_FLAGS = 0x04 | 0x08 | 0x20  # *args, **kwargs, generator


class Code(NamedTuple):
    #: Nested lists of plain values.
    outline: list[Any]
    #: Each global that it loads, with the attributes that it then takes from that.
    chains: frozenset[tuple[str, ...]]
    #: The modules that it imports, with leading dots if relative, and the names that it takes from them.
    imports: frozenset[tuple[str, tuple[str, ...]]]
    names: frozenset[str]


@lru_cache(maxsize=4096)
def read_code(code: CodeType) -> Code:
    ops = [op for op in dis.get_instructions(code) if op.opname not in _IDLE]
    offsets = [op.offset for op in ops]
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    outline: list[Any] = [
        arguments,
        code.co_flags & _SIGNATURE_FLAGS,
        code.co_varnames[: sum(arguments[::2])],
    ]
    chains: list[list[str]] = []
    imports: set[tuple[str, tuple[str, ...]]] = set()
    names, chain = set(code.co_names), None
    for place, op in enumerate(ops):
        name = "LOAD_ATTR" if op.opname == "LOAD_METHOD" else op.opname
        value = code.co_consts[op.arg or 0] if op.opcode in dis.hasconst else op.argval
        if isinstance(value, CodeType):
            inner = read_code(value)
            value = inner.outline
            chains += map(list, inner.chains)
            imports |= inner.imports
            names |= inner.names
        elif op.opcode in _JUMPS:
            value = bisect_left(offsets, value)
        else:
            value = sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)
        outline.append((name, value))
        if name == "LOAD_ATTR" and chain is not None:
            chain.append(op.argval)
        elif name in ("LOAD_GLOBAL", "LOAD_NAME"):
            chains.append(chain := [op.argval])
        else:
            chain = None
        if name == "IMPORT_NAME":
            imports.add(("." * ops[place - 2].argval + op.argval, ops[place - 1].argval or ()))
    for entry in getattr(dis.Bytecode(code), "exception_entries", ()):
        outline.append([bisect_left(offsets, offset) for offset in (entry.start, entry.end, entry.target)])
    return Code(outline, frozenset(map(tuple, chains)), frozenset(imports), frozenset(names))
