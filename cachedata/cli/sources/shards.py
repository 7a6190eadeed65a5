"""WebDataset tar shards as a map-style dataset. Members are read where they lie, and never extracted."""

import glob
import io
import json
import os
import re
import tarfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch.utils.data import Dataset
from torchvision.datasets.folder import is_image_file

from ...errors import CacheError
from ...runtime.progress import say
from ..shared import listed

_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
#: By a member's last extension. None of them runs code.
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "cls": int,
    "txt": bytes.decode,
    "json": json.loads,
    "npy": lambda data: np.load(io.BytesIO(data), allow_pickle=False),
}


class _Sample(NamedTuple):
    shard: str
    key: str
    #: The offset and size of each member, by all that follows the first dot in its name.
    members: dict[str, tuple[int, int]]


class TarShards(Dataset[Any]):
    """Yields each image as ImageFolder would, with the member whose extension is `label` if there is one."""

    def __init__(self, samples: list[_Sample], images: list[str], label: str | None) -> None:
        self.shards, self.label = [sample.shard for sample in samples], label
        self.images = np.array([sample.members[name] for sample, name in zip(samples, images, strict=True)])
        self.labels = np.array([sample.members[label] for sample in samples] if label else [])
        if label and label.rpartition(".")[2] == "cls":
            self.targets = [self._class_of(index, sample) for index, sample in enumerate(samples)]

    def __len__(self) -> int:
        return len(self.shards)

    def __getitem__(self, index: int) -> Any:
        image = Image.open(io.BytesIO(self._read(index, self.images))).convert("RGB")
        if self.label is None:
            return image
        return image, _DECODERS[self.label.rpartition(".")[2]](self._read(index, self.labels))

    def _read(self, index: int, places: np.ndarray) -> bytes:
        offset, size = places[index].tolist()
        with open(self.shards[index], "rb") as file:
            file.seek(offset)
            return file.read(size)

    def _class_of(self, index: int, sample: _Sample) -> int:
        try:
            return int(text := self._read(index, self.labels))
        except ValueError:
            problem = f"{sample.key}.{self.label} in {sample.shard} holds {text[:40]!r}"
            raise CacheError(f"{problem}. Write a class as a whole number.") from None


def shards_named(pattern: str) -> list[str]:
    """Return the files of a name, a glob or a range such as `train-{000..146}.tar`."""
    if os.path.isfile(pattern):
        return [pattern]
    if found := _RANGE.search(pattern):
        numbers = (str(number).zfill(len(found[1])) for number in range(int(found[1]), int(found[2]) + 1))
        before, after = pattern[: found.start()], pattern[found.end() :]
        return [shard for number in numbers for shard in shards_named(before + number + after)]
    if not (shards := sorted(glob.glob(pattern))):
        raise CacheError(f"There is no file {pattern}. Give the path of shards on this machine.")
    return shards


def tar_shards(shards: list[str], /, image: str | None = None, label: str | None = None) -> TarShards:
    """Return the dataset. `image` and `label` are extensions, for samples that have several."""
    samples = [sample for shard in shards for sample in _samples_in(os.path.abspath(shard))]
    if not samples:
        raise CacheError("The shards hold no samples. A sample is a few members such as 1.jpg and 1.cls.")
    image, label = (name and name.lower().lstrip(".") for name in (image, label))
    images = [_image_of(sample, image) for sample in samples]
    others = sorted({name for sample in samples for name in sample.members} - set(images))
    label = label or next((name for name in _DECODERS if name in others), None)
    if label is None:
        say("the shards have no labels, such as 1.cls beside 1.jpg, so a sample is the image alone")
    elif label.rpartition(".")[2] not in _DECODERS:
        raise CacheError(f"A label cannot be read from .{label}. It takes {', '.join(_DECODERS)}.")
    elif lacking := next((sample for sample in samples if label not in sample.members), None):
        raise CacheError(f"{lacking.shard} has no {lacking.key}.{label}. Give every sample its label.")
    if unused := [name for name in others if name != label]:
        say(f"members with these extensions are left out, unless --arg label= names one: {listed(unused)}")
    return TarShards(samples, images, label)


def _image_of(sample: _Sample, wanted: str | None) -> str:
    names = [name for name in sample.members if (name == wanted if wanted else is_image_file(f".{name}"))]
    if len(names) != 1:
        raise CacheError(
            f"The sample {sample.key} in {sample.shard} has {len(names)} images among its members: "
            f"{listed(list(sample.members))}.",
            "Each sample needs one. Choose among several with --arg image=EXTENSION.",
        )
    return names[0]


def _samples_in(shard: str) -> list[_Sample]:
    samples: dict[str, _Sample] = {}
    for member in _members(shard):
        folder, slash, name = member.name.rpartition("/")
        stem, _, extension = name.lower().partition(".")
        if member.isdir() or not stem or not extension:  # Hidden files, and those such as LICENSE.
            continue
        key = folder + slash + name.partition(".")[0]
        members = samples.setdefault(key, _Sample(shard, key, {})).members
        if not member.isfile() or member.issparse() or extension in members:
            raise CacheError(
                f"{member.name} in {shard} is a link, a special file or a repeat.",
                "Write the shard with plain files, as `tar --dereference --hard-dereference` does.",
            )
        members[extension] = member.offset_data, member.size
    return list(samples.values())


def _members(shard: str) -> list[tarfile.TarInfo]:
    with open(shard, "rb") as file:
        try:
            with tarfile.open(fileobj=file, mode="r:") as archive:
                members, end = archive.getmembers(), archive.offset
            # To tarfile, a header that is cut off or damaged is the archive's end.
            file.seek(end)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it breaks off before its end")
        except tarfile.TarError as error:
            raise CacheError(
                f"{shard} cannot be read as an uncompressed tar file: {error}.",
                "If it is compressed, decompress it, as with gunzip. Otherwise copy it again.",
            ) from None
    return members
