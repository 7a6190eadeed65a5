"""The import linter: a folder of the package imports only from the layers that are listed for it."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

import cachedata

ROOT = Path(cachedata.__file__).parent
#: What each folder may import, besides `errors` and whatever those may import.
LAYERS = {
    "runtime": [],
    "introspect": ["runtime"],
    "kernels": ["runtime"],
    "jpeg": ["kernels"],
    "records": ["jpeg"],
    "transforms": ["kernels", "introspect"],
    "storage": ["records"],
    "tracing": ["transforms", "records"],
    "recording": ["transforms", "storage"],
    "batching": ["tracing", "recording"],
    "builder": ["batching"],
    "composition": ["batching"],
    "dataset": ["builder", "composition"],
    "loader": ["dataset"],
    "decorator": ["loader"],
    "cli": ["decorator"],
}


def allowed(layer):
    return {layer, "errors", "__version__"}.union(*map(allowed, LAYERS[layer]))


def imports(file):
    """The names directly under `cachedata` that a file imports, inside functions too."""
    package = ".".join(file.relative_to(ROOT.parent).parts[:-1])
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = "." * getattr(node, "level", 0) + (getattr(node, "module", None) or "")
            prefix = resolve_name(module, package) + "." if module else ""
            for top, *rest in ((prefix + alias.name).split(".") for alias in node.names):
                if top == "cachedata":
                    yield rest[0] if rest else top


def test_all_code_is_in_a_layer():
    folders = {file.relative_to(ROOT).parts[0] for file in ROOT.rglob("*.py")}
    assert folders == {*LAYERS, "__init__.py", "__main__.py", "errors.py"}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_go_one_way(layer):
    found = {
        (file.relative_to(ROOT), name) for file in (ROOT / layer).rglob("*.py") for name in imports(file)
    }
    assert layer in {name for _, name in found}
    assert [f"{file} imports {name}" for file, name in sorted(found) if name not in allowed(layer)] == []


def test_only_the_platform_folder_depends_on_the_operating_system():
    calls = r"import (fcntl|resource|signal)\b|sys\.platform|/proc/|os\.(\w*fork|memfd|pwrite|sched_)"
    files = {file.parent for file in ROOT.rglob("*.py") if re.search(calls, file.read_text("utf-8"))}
    assert files == {ROOT / "runtime" / "platform"}
