"""Writes the files of the handwritten datasets, from photographs."""

import shutil

import numpy as np
from PIL import Image


def write(root, folder, photos):
    """Write `folder` under the root, and those that go with it, unless it is there."""
    if not (root / folder).exists():
        writer, count = _WRITERS[folder]
        for number, photo in enumerate(photos[:count]):
            writer(_Paths(root, number), photo, np.random.default_rng(number))


class _Paths:
    def __init__(self, root, number):
        self._root, self._number = root, number

    def __call__(self, folder, suffix=".png"):
        (self._root / folder).mkdir(exist_ok=True)
        return self._root / folder / f"{self._number:04}{suffix}"


def _regions(random, size, classes):
    return Image.fromarray(random.integers(0, classes, (6, 8), np.uint8)).resize(size, Image.NEAREST)


def _photo(path, photo, random):
    shutil.copy(photo, path("photos", ".jpg"))
    mask = _regions(random, Image.open(photo).size, 21)
    mask.putpalette(range(63))
    mask.save(path("masks"))


def _scene(path, photo, random):
    Image.open(photo).convert("RGB").resize((2048, 1024)).save(path("scenes"), compress_level=1)
    _regions(random, (2048, 1024), 34).save(path("scene_labels"))


def _pair(path, photo, random):
    sharp = Image.open(photo).convert("RGB").resize((480, 480))
    sharp.info.clear()  # OpenCV warns about some colour profiles.
    sharp.save(path("sharp"), compress_level=3)
    sharp.resize((120, 120)).save(path("small"))


def _sound(path, photo, random):
    import soundfile

    tone = np.sin(np.arange(5 * 44_100) * random.uniform(0.02, 0.2))
    soundfile.write(path("sounds", ".flac"), 0.3 * tone + random.normal(0, 0.02, len(tone)), 44_100)


def _cloud(path, photo, random):
    np.savetxt(path("clouds", ".txt"), random.normal(size=(10_000, 6)), "%.6f", ",")


_WRITERS = {
    "photos": (_photo, 500),
    "scenes": (_scene, 32),
    "sharp": (_pair, 128),
    "sounds": (_sound, 128),
    "clouds": (_cloud, 128),
}
