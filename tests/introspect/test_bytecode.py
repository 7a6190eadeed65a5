"""The bytecode reader. This file needs only the standard library, so any Python can run it as a script."""

import ast
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parents[2] / "cachedata"
# By path, since importing the package takes torch.
bytecode = SimpleNamespace(**runpy.run_path(str(ROOT / "introspect" / "bytecode.py")))


def code(body):
    space = {}
    exec(f"def function(self, name, other=None):\n    {body}", space)
    return space["function"].__code__


def test_only_the_reader_imports_dis():
    def imports_dis(node):
        if isinstance(node, ast.Import):
            return any(alias.name in ("dis", "opcode") for alias in node.names)
        return isinstance(node, ast.ImportFrom) and node.module in ("dis", "opcode")

    files = [f for f in ROOT.rglob("*.py") if any(map(imports_dis, ast.walk(ast.parse(f.read_text()))))]
    assert files == [ROOT / "introspect" / "bytecode.py"]


def test_a_computed_name_may_be_any_attribute():
    for expression in (
        "getattr(self, name)",
        "getattr(self, name, None)",
        "getattr(self, name, 0)",
        "getattr(self.config, name, 'a')",
        "getattr(self, 'a' + name)",
        "getattr(self, 'a'.upper())",
        "getattr(other('a'), name)",
        "getattr(other('a', 'b'), name)",
        "[getattr(self, each) for each in name]",
        "lambda: getattr(self, name)",
        "map(getattr, self, name)",
        "getattr",
        "vars(self)[name]",
    ):
        assert bytecode.ANY_NAME in bytecode.readable_names(code(f"return {expression}")), expression


def test_a_constant_name_is_one_attribute():
    for expression in ("getattr(self, 'a')", "getattr(self.b.c, 'a', None)", "getattr(self, 'a', 0), '*'"):
        names = bytecode.readable_names(code(f"return {expression}"))
        assert "a" in names and bytecode.ANY_NAME not in names, expression


def test_what_is_taken_from_settings():
    body = code("part = self.config.get('data'); return part['size'], os.getenv('A'), name.other")
    uses = bytecode.outer_uses(body)
    assert (uses["config"], uses["data"], uses["environ"]) == ({".get", "[data"}, {"[size"}, {"[A"})
    assert "name" not in uses and "part" not in uses
    assert bytecode.outer_uses(code("return os.getenv(name)"))["environ"] == {bytecode.ANY_NAME}


def test_whether_a_call_is_inside_a_try():
    def ask():
        return bytecode.is_inside_try(sys._getframe(1))

    with open(__file__):
        found = [ask()]
    try:
        found.append(ask())
        with open(__file__):
            found.append(ask())
    except OSError:
        pass
    assert [*found, ask()] == [False, True, True, False]


def test_attributes_and_globals():
    body = code("global G; G = self.a = self.b(H); return [x.c for x in name], lambda: super().d")
    assert bytecode.operands(body, "STORE_ATTR") == {"a"}
    assert bytecode.operands(body, "LOAD_ATTR") == {"b", "c", "d"}
    assert bytecode.operands(body, "LOAD_GLOBAL") == {"H", "super"}
    assert bytecode.sets_globals(body) and not bytecode.sets_globals(code("return G"))


def test_a_with_is_no_try():
    assert bytecode.has_try(code("try: name()\n    except OSError: pass"))
    assert not bytecode.has_try(code("with self: return [x for x in name]"))


def test_tests_for_none():
    for body in ("if name is None: self()", "if self() is not None: name()", "return name is None"):
        assert bytecode.tests_for_none(code(body)), body
    assert not bytecode.tests_for_none(code("if self.transform is not None: name()"))


def test_whether_a_call_passes_a_value():
    def ask(*args, seed=None):
        return bytecode.passes_a_value(sys._getframe(1))

    def calls(value, holder):
        return [ask(value), ask(seed=value), ask(holder, value), ask(holder.seed), ask(seed=holder.seed)]

    for _ in range(100):  # Until the interpreter has specialized the calls.
        assert calls(3, SimpleNamespace(seed=3)) == [True] * 5
        assert calls(None, SimpleNamespace(seed=None)) == [False] * 5
    answers = [ask(), ask(None), ask(seed=None), ask(0), ask(seed=1000), ask(len("a"))]
    assert answers == [False, False, False, True, True, True]


def test_chains_and_imports():
    summary = bytecode.read_code(
        code("from ..a import b; import c.d; return config.size.real, lambda: e.f()")
    )
    assert summary.imports == {("..a", ("b",)), ("c.d", ())}
    assert summary.chains == {("config", "size", "real"), ("e", "f")}


def test_an_outline_depends_on_what_the_code_does_and_not_on_its_lines():
    one, moved, other = (
        bytecode.read_code(code(b)).outline for b in ("return 1", "\n    return 1", "return 2")
    )
    assert one == moved != other


def test_an_outline_does_not_depend_on_line_breaks():
    assert bytecode.read_code(code("other(self, name)")) == bytecode.read_code(code("other(self,\n name)"))


def test_what_is_done_with_a_value():
    for body, uses in {
        "return self.a.b": {".b"},
        "return self.a['b']": {"[b"},
        "return self.a.get('b', 0)": {".get", "[b"},
        "return getattr(self.a, 'b', None)": {".b"},
        "return isinstance(self.a, dict), self.a is None": set(),
        "b = self.a; return b": {"=b"},
        "return self.a[name + 1], len(self.a)": {"#"},
        "return self.a.get('b' + name)": {"*"},
        "return self.a['b' if name else 'c']": {"*"},
        "return other(self.a, 'b')": {"*"},
        "return other[self.a]": {"*"},
        "return other(**self.a)": {"*"},
        "other.b = self.a": {"*"},
        "return getattr(self, 'a')": {"*"},
    }.items():
        assert bytecode.uses_in(code(body))["a"] == uses, body


if __name__ == "__main__":
    for test in [value for name, value in globals().items() if name.startswith("test_")]:
        test()
