import gc
import os

# Before torch loads. Its idle threads otherwise spin, which starves a test that runs beside this one.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import write_image_folder

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU, and is skipped without one")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Frameworks and numba leave millions of objects behind, which every full collection would visit."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["numba", "torch"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("CACHEDATA_KERNELS", request.param)
    return request.param


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_image_folder(tmp_path_factory.mktemp("images"))
