"""No broad `except` or `suppress` in the package drops an error without logging it."""

import ast
import re
from pathlib import Path

import pytest

import cachedata

ROOT = Path(cachedata.__file__).parent


def is_broad(*types):
    return any(re.search(r"\b(Base)?Exception\b", ast.unparse(node)) for node in types)


def calls(node, name):
    return isinstance(node, ast.Call) and f".{ast.unparse(node.func)}".endswith(f".{name}")


def keeps_error(handler):
    return any(
        isinstance(node, ast.Raise)
        or (isinstance(node, ast.Name) and node.id == handler.name and isinstance(node.ctx, ast.Load))
        or calls(node, "log_ignored")
        or calls(node, "Failure.of")
        for node in ast.walk(handler)
    )


def dropped_errors(source):
    """Yield the numbers of the lines that catch every exception and may drop it."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ExceptHandler):
            if (node.type is None or is_broad(node.type)) and not keeps_error(node):
                yield node.lineno
        elif calls(node, "suppress") and is_broad(*node.args):
            yield node.lineno


def test_no_error_is_dropped_silently():
    files = sorted(ROOT.rglob("*.py"))
    assert files
    found = [
        f"{file.relative_to(ROOT)}:{line}" for file in files for line in dropped_errors(file.read_text())
    ]
    assert not found, "use log_ignored or ignoring_errors of runtime/log.py at:\n" + "\n".join(found)


@pytest.mark.parametrize(
    ("code", "dropped"),
    [
        ("except: pass", True),
        ("except Exception: pass", True),
        ("except BaseException as error: error = None", True),
        ("except (OSError, builtins.Exception) as error: print(other)", True),
        ("finally: suppress(Exception)", True),
        ("finally: contextlib.suppress(OSError, BaseException)", True),
        ("except OSError: pass", False),
        ("except BaseException: raise", False),
        ("except Exception as error: errors.append(error)", False),
        ("except Exception: log_ignored('working')", False),
        ("except Exception: send(Failure.of(sys.exception()))", False),
        ("finally: suppress(OSError)", False),
    ],
)
def test_the_check_itself(code, dropped):
    assert list(dropped_errors(f"try: work()\n{code}")) == ([2] if dropped else [])
