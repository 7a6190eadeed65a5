import pytest
from PIL import Image

from cachedata.recording import context
from tests.support.recorded import write_photos


@pytest.fixture
def decodes(monkeypatch):
    """A list that gets an item for each JPEG that PIL decodes in this process."""
    calls, decoder = [], Image.core.jpeg_decoder
    monkeypatch.setattr(Image.core, "jpeg_decoder", lambda *args: calls.append(args) or decoder(*args))
    return calls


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
