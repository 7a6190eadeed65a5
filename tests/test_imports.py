"""The package's folders and files import each other in one direction."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import cachedata


def test_no_imports_run_in_a_circle():
    root, needs = Path(cachedata.__file__).parent, defaultdict(set)
    for file in root.rglob("*.py"):
        parts = file.relative_to(root.parent).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                for name in [node.module] if node.module else [alias.name for alias in node.names]:
                    other = resolve_name("." * node.level + name, ".".join(parts[:-1])).split(".")
                    if other[1] != parts[1]:
                        needs[parts[1]].add(other[1])
    assert "store" in needs["build"]
    TopologicalSorter(needs).prepare()
