"""The manual's examples run, its command lines parse, and its links lead somewhere.

A page's Python blocks run in order, in one namespace and an empty folder. What a new one needs goes in
manual.py: a name in `Assumed`, a place or an address in `STAND_INS`, or a reason not to run in `LEFT_OUT`.
"""

import argparse
import ast
import functools
import inspect
import re
import shlex
import textwrap

import pytest
from mkdocs.commands.build import build
from mkdocs.config import load_config
from torch.utils import data

import cachedata
from cachedata import cli
from tests.support.manual import LEFT_OUT, PAGES, ROOT, STAND_INS, Assumed, anchors, blocks, links, prose

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_examples_run(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CACHEDATA_DIR", str(tmp_path / "default"))
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    for library in ("albumentations", "monai", "datasets") if page.name == "libraries.md" else ():
        pytest.importorskip(library)
    assumed, namespace = Assumed(request.getfixturevalue), {"__name__": "__main__"}
    for line, text in blocks(page, "python"):
        if re.search(r"^[\w.]+\([^)]*, \*,", text):
            check_signatures(text)
            continue
        tree = ast.increment_lineno(ast.parse(textwrap.dedent(text)), line - 1)
        if not any(piece in text for piece in LEFT_OUT):
            supply(tree, assumed, namespace)
            exec(compile(tree, page, "exec"), namespace)
            if "loader" in namespace:
                assert next(iter(namespace["loader"]))


def supply(tree, assumed, namespace):
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            if node.id not in namespace and node.id in dir(assumed):
                namespace[node.id] = getattr(assumed, node.id)
        elif isinstance(node, ast.Constant) and isinstance(text := node.value, str):
            if start := max(filter(text.startswith, STAND_INS), key=len, default=None):
                node.value = getattr(assumed, STAND_INS[start]) + text.removeprefix(start)
            else:
                assert not re.match(r"/|~|\w+://|[\w.-]+:\d+$", text), f"{text} needs an entry in STAND_INS"


def check_signatures(text):
    """Names, order, kinds and defaults are the code's."""
    torchs = list(inspect.signature(data.DataLoader).parameters)[1:]
    for name, written in re.findall(r"^([\w.]+)\(([^)]*)\)", text, re.MULTILINE):
        real = inspect.signature(functools.reduce(getattr, name.split("."), cachedata)).parameters
        brief = written.replace("<every argument of torch's>,", "")
        shown = inspect.signature(eval(f"lambda {' '.join(brief.split())}: None")).parameters.values()
        kept = [each for key, each in real.items() if brief == written or key not in torchs]
        assert list(shown) == [each.replace(annotation=each.empty) for each in kept]


def test_nothing_is_supplied_or_left_out_in_vain():
    examples = "".join(text for page in PAGES for _, text in blocks(page, "python"))
    assert [piece for piece in (*LEFT_OUT, *STAND_INS) if piece not in examples] == []


@pytest.fixture(scope="module")
def parser():
    """The one that `main` makes."""

    def hand_over(self, _):
        raise LookupError(self)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(LookupError) as caught:
        patch.setattr(argparse.ArgumentParser, "parse_args", hand_over)
        cli.main([])
    return caught.value.args[0]


def shell_lines(page):
    for _, text in blocks(page, "sh", "bash", "console"):
        yield from text.splitlines()
    yield from re.findall(r"`([^`]+)`", prose(page))


@each_page
def test_command_lines_parse(page, parser):
    commands = parser._subparsers._group_actions[0].choices
    for line in shell_lines(page):
        for command, rest in re.findall(r"(?:^ *|\$ |&& |bin/|-m )cachedata (\w+)([^&|#>]*)", line):
            assert command in commands, line
            if rest.strip():
                parser.parse_args([command, *shlex.split(rest)])


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name
)
def test_links_and_files_exist(page):
    broken = []
    for link in links(page):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    named = re.findall(r"\b(?:benchmarks|examples|tests)/\w+\.py\b", page.read_text("utf-8"))
    assert broken + [file for file in named if not (ROOT / file).exists()] == []


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(links(PAGES[0]))


def test_the_site_builds(tmp_path):
    """It is strict: a broken link or anchor, or a page that the menu lacks, is an error."""
    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(tmp_path)))
    assert "First use" in (tmp_path / "index.html").read_text("utf-8")
