import gc
import os
from pathlib import Path

# Before torch loads. Its idle threads otherwise spin, which starves a test that runs beside this one.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# The loops themselves, and nothing that stands in for them while they compile.
os.environ.setdefault("CACHEDATA_KERNELS", "numba")
# Interpreters that the tests start import this tree, whichever one is installed.
os.environ["PYTHONPATH"] = os.pathsep.join(
    [str((Path(__file__).parent / folder).resolve()) for folder in ("..", "support/startup")]
    + [os.path.abspath(folder) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
)

import tests.support.startup.sitecustomize  # noqa: F401

# isort: split
import pytest
import torch
from hypothesis import HealthCheck, settings
from PIL import Image

from cachedata.builder import probing
from tests.support.common import write_image_folder

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

pytest_plugins = ["tests.support.systems"]


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU, and is skipped without one")
    config.addinivalue_line("markers", "slow: slow by nature, and left out unless `-m` asks for it")
    config.addinivalue_line("markers", "durable: waits for the disk where the package asks to")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Frameworks and numba leave millions of objects behind, which every full collection would visit."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(request, monkeypatch):
    """Only a power cut would show the difference. Tests marked `durable` make the real call."""
    if not request.node.get_closest_marker("durable"):
        monkeypatch.setattr(os, "fsync", lambda fd: None)


@pytest.fixture
def one_probe(monkeypatch):
    """For tests of what comes after the split: probing is most of the time that a tiny build takes."""
    monkeypatch.setattr(probing, "spread", lambda count, wanted: [0][:count])


@pytest.fixture
def one_thread():
    """Torch wakes its other threads even for a tiny warp, which takes longer than the work."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=["numba", "torch"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("CACHEDATA_KERNELS", request.param)
    return request.param


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_image_folder(tmp_path_factory.mktemp("images"))


@pytest.fixture
def decodes(monkeypatch):
    """A list that gets an item for each JPEG that PIL decodes in this process."""
    calls, decoder = [], Image.core.jpeg_decoder
    monkeypatch.setattr(Image.core, "jpeg_decoder", lambda *args: calls.append(args) or decoder(*args))
    return calls
