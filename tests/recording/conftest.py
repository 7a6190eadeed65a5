import pytest

from cachedata.loader import default_workers
from cachedata.recording import context
from tests.support.recorded import write_photos


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "data").mkdir()
    return write_photos(tmp_path / "data", 12)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture(autouse=True)
def small_images_are_recorded(monkeypatch):
    monkeypatch.setattr(context, "FEWEST_PIXELS", 1)


@pytest.fixture
def eager_workers(monkeypatch):
    if not default_workers.can_fork():
        pytest.skip("only forked workers start unasked")
    monkeypatch.setattr(default_workers, "_WORTH_WORKERS", 1e-9)
    monkeypatch.setattr(default_workers.machine, "cores", lambda: 2)
