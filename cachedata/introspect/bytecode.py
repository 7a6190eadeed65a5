"""The one bytecode reader, for Python 3.11 to 3.14. It needs nothing but the standard library."""

import dis
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import dropwhile, islice, pairwise, takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple

#: Among the results of `readable_names`, this stands for every attribute.
ANY_NAME = "*"
# Python compiles `module.function()` in one way if it saw the import, as in a script, and in another if it
# did not, as in a notebook. With these left out and LOAD_METHOD renamed, the two are the same.
_IDLE = frozenset({"NOP", "EXTENDED_ARG", "RESUME", "PRECALL", "PUSH_NULL", "NOT_TAKEN"})
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
_SIGNATURE_FLAGS = 0x04 | 0x08 | 0x20  # *args, **kwargs, generator
#: Instructions that only some versions have, under the names that all have. 3.11 may call in PRECALL.
_ALIASES = {
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SUPER_ATTR": "LOAD_ATTR",
    "LOAD_NAME": "LOAD_GLOBAL",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "PRECALL": "CALL",
    "CALL_KW": "CALL",
}
_SKIPPED = {"KW_NAMES", *_IDLE, *(["CALL"] if "PRECALL" in dis.opmap else [])} - {"PRECALL"}
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
_LOADS = (*_VARIABLES, "LOAD_ATTR", "IMPORT_FROM", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_NONE = "LOAD_CONST", None
#: `self.seen[index]`, less its first word.
_TARGET_OPS = 2

#: For each name, what is done with its value: ".name" takes an attribute, "[name" takes a key, "=name"
#: assigns it to a variable, INDEXED takes its length or any item, and ANY_NAME is anything else.
Uses = dict[str, set[str]]
INDEXED = "#"


class Code(NamedTuple):
    """What a function does, wherever it was written, and which names it takes from outside."""

    #: Nested lists of plain values.
    outline: list[Any]
    #: Each global that it loads, with the attributes that it then takes from that.
    chains: frozenset[tuple[str, ...]]
    #: The modules that it imports, with leading dots if relative, and the names that it takes from them.
    imports: frozenset[tuple[str, tuple[str, ...]]]


@lru_cache(maxsize=4096)
def read_code(code: CodeType) -> Code:
    """Summarize code for a fingerprint. A change to the outline rebuilds users' caches."""
    ops = [part for op in dis.get_instructions(code) if op.opname not in _IDLE for part in _unfused(op)]
    offsets = [op.offset for op in ops]
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    outline: list[Any] = [
        arguments,
        code.co_flags & _SIGNATURE_FLAGS,
        code.co_varnames[: sum(arguments[::2])],
    ]
    chains: list[list[str]] = []
    imports: set[tuple[str, tuple[str, ...]]] = set()
    chain = None
    for index, op in enumerate(ops):
        name = "LOAD_ATTR" if op.opname == "LOAD_METHOD" else op.opname
        value = code.co_consts[op.arg or 0] if op.opcode in dis.hasconst else op.argval
        if isinstance(value, CodeType):
            inner = read_code(value)
            value = inner.outline
            chains += map(list, inner.chains)
            imports |= inner.imports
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
            imports.add(("." * ops[index - 2].argval + op.argval, ops[index - 1].argval or ()))
    for entry in getattr(dis.Bytecode(code), "exception_entries", ()):
        outline.append([bisect_left(offsets, offset) for offset in (entry.start, entry.end, entry.target)])
    return Code(outline, frozenset(map(tuple, chains)), frozenset(imports))


def _unfused(op: dis.Instruction) -> list[dis.Instruction]:
    """Take apart what handles two variables. Since 3.13 it depends on the line breaks whether one does."""
    parts = re.findall("(?:LOAD|STORE)_FAST", op.opname)
    if len(parts) > 1:
        return [op._replace(opname=name, argval=value) for name, value in zip(parts, op.argval, strict=True)]
    return [op._replace(opname="LOAD_FAST") if op.opname == "LOAD_FAST_BORROW" else op]


@lru_cache(maxsize=4096)
def code_names(code: CodeType) -> frozenset[str]:
    """Return the globals and attributes that the code names. Like all below, this includes nested code."""
    return frozenset(name for part in nested_code(code) for name in part.co_names)


@lru_cache(maxsize=4096)
def operands(code: CodeType, opname: str) -> frozenset[str]:
    """Return the names that the code gives to LOAD_ATTR, STORE_ATTR, LOAD_GLOBAL or STORE_GLOBAL."""
    return frozenset(
        op.value for part in nested_code(code) for op in read_operations(part) if op.name == opname
    )


def sets_globals(code: CodeType) -> bool:
    return bool(operands(code, "STORE_GLOBAL"))


@lru_cache(maxsize=4096)
def without_first_use(code: CodeType) -> tuple[CodeType, frozenset[str]]:
    """Blank the blocks of the form `if a.b is None: ...; a.b = ...`. Return that code, and each such `b`."""
    ops, blanked, names = read_operations(code), bytearray(code.co_code), set()
    jumps = [op for op in ops if re.search("JUMP|FOR_ITER", op.name)]
    for test, jump in pairwise(ops):
        if test.name == "LOAD_ATTR" and jump.name.endswith("IF_NOT_NONE"):
            block = [op for op in ops if jump.offset < op.offset < jump.value]
            is_entered = any(op not in block and jump.offset < op.value < jump.value for op in jumps)
            if not is_entered and any(op[:2] == ("STORE_ATTR", test.value) for op in block):
                first, end = block[0].offset, jump.value
                blanked[first:end] = bytes((dis.opmap["NOP"], 0)) * ((end - first) // 2)
                names.add(test.value)
    return code.replace(co_code=bytes(blanked)) if names else code, frozenset(names)


def asks_for_class(code: CodeType) -> bool:
    """Return whether it takes the exact class of something, other than to word an error."""
    for ops in map(read_operations, nested_code(code)):
        for index, op in enumerate(ops):
            if (
                op[:2] in (("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__"))
                and ops[index - 1].value != "self"
            ):
                ends = (o.name for o in ops[index:] if re.search("JUMP|RETURN|RAISE|STORE|POP_TOP", o.name))
                if next(ends, None) != "RAISE_VARARGS":
                    return True
    return False


def items_set_in(code: CodeType) -> set[str]:
    """Return the attributes and outer variables of which the code may set an item."""
    found = set()
    for ops in map(read_operations, nested_code(code)):
        for index in (index for index, op in enumerate(ops) if op.name in ("STORE_SUBSCR", "STORE_SLICE")):
            before = takewhile(lambda op: not re.search("STORE|JUMP|POP_TOP", op.name), reversed(ops[:index]))
            statement = list(before)
            # The container is loaded after the value, unless the statement reads the item too, as `+=` does.
            if not any(op.name == "SWAP" for op in statement):
                statement = statement[:_TARGET_OPS]
            elif statement[-1].name == "LOAD_FAST" and statement[-2].name != "LOAD_ATTR":
                continue  # The container is a local variable.
            found |= {op.value for op in statement if op.name in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF")}
    return found


def is_inside_try(frame: FrameType) -> bool:
    """Return whether an exception from the frame's present instruction would come to an `except`."""
    if not frame.f_code.co_exceptiontable:
        return False
    entries = getattr(dis.Bytecode(frame.f_code), "exception_entries", ())
    ops, offset = read_operations(frame.f_code), frame.f_lasti
    for _ in entries:  # The handler of a `with` hands it on to that of the block around it.
        if (offset := next((e.target for e in entries if e.start <= offset < e.end), -1)) < 0:
            break
        first, second = ops[bisect_left(ops, offset, key=lambda op: op.offset) :][:2]
        if first.name == "PUSH_EXC_INFO" and second.name != "WITH_EXCEPT_START":
            return True
    return False


def has_try(code: CodeType) -> bool:
    return any(op.name == "PUSH_EXC_INFO" and after.name != "WITH_EXCEPT_START" for op, after in _pairs(code))


def tests_for_none(code: CodeType, after: int | None = None) -> bool:
    """Return whether it tests for None anything but an attribute, as in `self.transform is not None`.

    With `after`, only its own instructions beyond that offset count.
    """
    pairs = _pairs(code) if after is None else pairwise(o for o in read_operations(code) if o.offset >= after)
    return any(
        (op.name.endswith("_NONE") and before.name != "LOAD_ATTR")
        or (op.name == "IS_OP" and before.value is None)
        for before, op in pairs
    )


@lru_cache(maxsize=4096)
def readable_names(code: CodeType) -> frozenset[str]:
    """Return the attributes that the code may read, with ANY_NAME among them if it computes a name."""
    strings = {constant for part in nested_code(code) for constant in part.co_consts if type(constant) is str}
    names = code_names(code) | (strings - {ANY_NAME})
    return names | {ANY_NAME} if any(map(_computes_name, nested_code(code))) else names


def strings_in(code: CodeType) -> Iterator[str]:
    """Yield the strings that the code loads, alone or in a tuple or a set."""
    for op in (op for part in nested_code(code) for op in read_operations(part) if op.name == "LOAD_CONST"):
        items = op.value if type(op.value) in (tuple, frozenset) else [op.value]
        yield from (item for item in items if type(item) is str)


@lru_cache(maxsize=4096)
def uses_in(code: CodeType) -> Uses:
    """Return what the code does with each variable, attribute and constant key that it loads."""
    uses: Uses = {}
    for part in nested_code(code):
        ops = read_operations(part)
        for index, op in enumerate(ops):
            if op.name in _LOADS and op.value == "getenv":
                is_constant = _end_of_lookup(ops, index + 1)
                uses.setdefault("environ", set()).add(f"[{ops[index + 1].value}" if is_constant else ANY_NAME)
            elif op.name in _LOADS:
                uses.setdefault(op.value, set()).update(_use(ops, index))
            elif ops[index - 1][:2] == ("LOAD_ATTR", "get") and (end := _end_of_lookup(ops, index)):
                uses.setdefault(op.value, set()).update(_use(ops, end))
            elif op.name == "LOAD_CONST" and type(op.value) is str and _is_subscript(ops[index + 1]):
                uses.setdefault(op.value, set()).update(_use(ops, index + 1))
            elif op.name == "LOAD_CONST":  # A string may name something, as in `getattr(self, "args")`.
                for item in op.value if type(op.value) in (tuple, frozenset) else [op.value]:
                    if type(item) is str:
                        uses.setdefault(item, set()).add(ANY_NAME)
    return uses


def taken_from(uses: Uses, name: str) -> set[str]:
    """Return what is taken from `name`, and from the variables that it is assigned to."""
    names, taken = [name], set()
    for each in names:
        for use in uses.get(each, ()):
            if use[0] != "=":
                taken.add(use)
            elif use[1:] not in names:
                names.append(use[1:])
    return taken


@lru_cache(maxsize=4096)
def outer_uses(code: CodeType) -> Uses:
    """Return `uses_in` without the local variables. What is taken from one counts for what it was set to."""
    uses = uses_in(code)
    local = {name for part in nested_code(code) for name in (*part.co_varnames, *part.co_cellvars)}
    local -= {*code_names(code), *code.co_freevars, *strings_in(code)}
    return {name: taken_from(uses, name) for name in uses.keys() - local}


def _end_of_lookup(ops: list["Operation"], index: int) -> int | None:
    """Return the place of the call, if its arguments start here and are a string and perhaps a constant."""
    shape = [op.value if op.name == "CALL" else op.name for op in ops[index : index + 3]]
    count = 1 if shape[1:2] == [1] else 2 if shape[1:] == ["LOAD_CONST", 2] else 0
    return index + count if count and _is_string(ops[index]) else None


def _use(ops: list["Operation"], index: int) -> list[str]:
    """Return what is done with the value that `ops[index]` leaves, as `Uses` spells it."""
    first, second, third = (*ops[index + 1 : index + 4], ops[-1], ops[-1], ops[-1])[:3]
    if first.name == "LOAD_ATTR" and first.value == "get":
        return [".get", f"[{second.value}"] if _end_of_lookup(ops, index + 2) else [ANY_NAME]
    if first.name == "LOAD_ATTR":
        return [f".{first.value}"]
    if _is_string(first) and _is_subscript(second):
        return [f"[{first.value}"]
    if first.name in ("STORE_FAST", "STORE_DEREF"):
        return [f"={first.value}"]
    if (
        first.name == "STORE_ATTR"
        or first.name.endswith("_NONE")
        or (second.name == "IS_OP" and first[:2] == _NONE)
    ):
        return []
    if _is_indexed(ops, index):
        return [INDEXED]
    start = index
    while start and ops[start].name == "LOAD_ATTR":
        start -= 1
    # Is it the first argument of a builtin that is known to look no further?
    if start and ops[start].name in _VARIABLES and ops[start - 1].name == "LOAD_GLOBAL":
        function = ops[start - 1].value
        if function == "len" and first[:2] == ("CALL", 1):
            return [INDEXED]
        if function == "isinstance" and first.name in _VARIABLES and second[:2] == ("CALL", 2):
            return []
        is_whole = second[:2] == ("CALL", 2) or (second.name == "LOAD_CONST" and third[:2] == ("CALL", 3))
        if function in ("getattr", "hasattr") and _is_string(first) and is_whole:
            return [f".{first.value}"]
    return [ANY_NAME]


def _is_indexed(ops: list["Operation"], index: int) -> bool:
    """Return whether the value that `ops[index]` leaves is subscripted with a simple expression."""
    above = 0
    for op in islice(ops, index + 1, None):
        if op.name in (*_VARIABLES, "LOAD_CONST"):
            above += 1
        elif op.name in ("BINARY_OP", "BINARY_SUBSCR") and above > 1:
            above -= 1
        elif op.name != "LOAD_ATTR" or not above:
            return above == 1 and _is_subscript(op)
    return False


def _is_string(op: "Operation") -> bool:
    return op.name == "LOAD_CONST" and type(op.value) is str


def _is_subscript(op: "Operation") -> bool:
    return op.name == "BINARY_SUBSCR"


def _computes_name(code: CodeType) -> bool:
    if not {"vars", "__dict__", "asdict"}.isdisjoint(code.co_names):
        return True
    if "getattr" not in code.co_names or code.co_name == "__getattr__":
        return False
    ops = read_operations(code)
    for index in (index for index, op in enumerate(ops) if op.value == "getattr"):
        # Only `getattr(a.b, "name")` and `getattr(a.b, "name", constant)` are known not to.
        rest = dropwhile(lambda op: op.name == "LOAD_ATTR", ops[index + 2 :])
        shape = [op.value if op.name == "CALL" else op.name for op in rest]
        if shape[:2] != ["LOAD_CONST", 2] and shape[:3] != ["LOAD_CONST", "LOAD_CONST", 3]:
            return True
    return False


def passes_a_value(frame: FrameType) -> bool:
    """Return whether the frame is in a call that has arguments, of which the last is not known to be None."""
    ops = read_operations(frame.f_code)
    *before, call = ops[: bisect_right(ops, frame.f_lasti, key=lambda op: op.offset)]
    if "CALL" not in call.name or not call.value:
        return False
    names = []
    while (load := before.pop()).name == "LOAD_ATTR":
        names.append(load.value)
    if load.name not in _VARIABLES:
        return load.name != "LOAD_CONST" or load.value is not None
    value = frame.f_locals.get(load.value, frame.f_globals.get(load.value))
    for name in reversed(names):
        value = getattr(value, name, None)
    return value is not None


class Operation(NamedTuple):
    name: str
    value: Any
    offset: int


@lru_cache(maxsize=4096)
def read_operations(code: CodeType) -> list[Operation]:
    """Return the code's own instructions, spelled alike in every version of Python."""
    found: list[Operation] = []
    for op in dis.get_instructions(code):
        if op.opname == "CALL_KW":
            found.pop()  # The keywords' names.
        if parts := re.findall("(?:LOAD|STORE)_FAST", op.opname):  # Since 3.13, it may handle two variables.
            values = op.argval if len(parts) > 1 else [op.argval]
            found += [Operation(name, value, op.offset) for name, value in zip(parts, values, strict=True)]
        elif op.opname == "BINARY_OP" and op.argrepr == "[]":  # Since 3.14.
            found.append(Operation("BINARY_SUBSCR", None, op.offset))
        elif op.opname not in _SKIPPED:
            found.append(Operation(_ALIASES.get(op.opname, op.opname), op.argval, op.offset))
    return found


def _pairs(code: CodeType) -> Iterator[tuple[Operation, Operation]]:
    return (pair for part in nested_code(code) for pair in pairwise(read_operations(part)))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)
