"""Every benchmark script imports, so that a rename in the package cannot break one unseen."""

import importlib
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "benchmarks"
MODULES = [".".join(file.relative_to(FOLDER).with_suffix("").parts) for file in sorted(FOLDER.rglob("*.py"))]
#: The tests do not install these.
PEERS = {"ffcv", "kornia", "nvidia", "turboloader"}


@pytest.fixture(scope="module", autouse=True)
def on_the_path():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(FOLDER)
        yield
    for name in MODULES:  # Their names are ordinary ones, which other tests give to their scripts.
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", MODULES)
def test_it_imports(name):
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name.partition(".")[0] not in (*PEERS, "monai"):
            raise
        pytest.skip(f"needs {error.name}")
    assert Path(module.__file__).is_relative_to(FOLDER)
