"""Mappings, objects and images with several frames, and registered collate functions, against PyTorch."""

import collections
import datetime
import io
import pickle

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from torch.utils import data
from torch.utils.data._utils.collate import default_collate_fn_map
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from cachedata import CacheWarning
from cachedata.records.encode import Encoder, Unstorable
from tests.support.common import Custom, Listed, assert_same, assert_same_samples, cache, loader, pictures

Pair = collections.namedtuple("Pair", "image label")


class Fields(dict):
    pass


def always_flipped():
    return v1.Compose([v1.RandomHorizontalFlip(1.0), v1.ToTensor()])


@pytest.mark.parametrize("mapping", [Fields, collections.UserDict, collections.ChainMap])
@pytest.mark.parametrize("workers", [0, 2])
def test_an_image_in_any_mapping_is_batched(mapping, workers):
    def getitem(self, index):
        return mapping({"image": self.transform(self.items[index]), "label": index})

    dataset = Custom(getitem, pictures(), always_flipped())
    cached = cache(dataset, num_workers=workers)
    assert cached.explain().live[0] == "RandomHorizontalFlip"
    assert "per sample" not in str(cached.explain())
    for ours, theirs in zip(loader(cached, 5), data.DataLoader(dataset, 5), strict=True):
        assert type(ours) is mapping
        assert_same(dict(ours), dict(theirs), 1e-6)


def test_an_object_that_samples_share_keeps_its_identity():
    class Category:
        def __init__(self, name):
            self.name = name

    numbers = {Category("cat"): 0, Category("dog"): 1}
    dataset = Listed([*numbers] * 10)
    with pytest.warns(CacheWarning, match="Category that the dataset keeps"):
        cached = cache(dataset)
    batches = loader(cached, 20, collate_fn=lambda samples: [numbers.get(kind) for kind, _ in samples])
    assert list(batches) == [[0, 1] * 10]


def test_an_object_that_one_sample_holds_keeps_its_identity():
    class Patient:
        def __init__(self):
            self.age = 3

    dataset = Listed([Patient() if n == 37 else n for n in range(900)])
    with pytest.warns(CacheWarning, match="Patient that the dataset keeps"):
        cached = cache(dataset)
    assert cached[37][0] is dataset.items[37] and cached.explain().route == "split"


def test_a_tokenizers_result_keeps_its_encodings():
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()

    def getitem(self, index):
        encoding = tokenizer.encode(self.items[index])
        return transformers.BatchEncoding({"ids": encoding.ids}, encoding, n_sequences=1)

    cached = cache(Custom(getitem, ["a b", "b b a"]))
    assert cached.explain().backend == "memory"
    assert (cached[1]["ids"], cached[1].tokens(), cached[1].n_sequences) == ([1, 1, 0], ["b", "b", "a"], 1)


def test_a_step_that_makes_an_object_is_cached_in_memory_and_live_on_disk(tmp_path):
    dataset = Listed(list(range(1, 9)), v1.Compose([abs, datetime.timedelta]))
    in_memory = cache(dataset)
    with pytest.warns(CacheWarning, match="timedelta"):
        on_disk = cache(dataset, path=tmp_path)
    assert (len(in_memory.explain().live), len(on_disk.explain().live)) == (0, 1)
    for cached in (in_memory, on_disk):
        assert_same_samples(cached, dataset)


def test_a_local_class_that_no_probe_holds():
    class Rare:
        def __init__(self, number):
            self.number = number

    cached = cache(Custom(lambda self, n: (Rare(n) if n == 37 else n, n), range(90)), num_workers=2)
    assert (type(cached[37][0]), cached[37][0].number, cached.explain().backend) == (Rare, 37, "memory")


def test_a_copy_of_a_partial_cache_still_makes_objects():
    dataset = Listed([datetime.date(2001, 2, day) for day in range(1, 20)])
    assert_same_samples(pickle.loads(pickle.dumps(cache(dataset, max_bytes=200))), dataset)


def test_targets_in_a_defaultdict_move_with_their_image():
    def getitem(self, index):
        mask = tv_tensors.Mask(self.items[index][0])
        return self.transform(tv_tensors.Image(self.items[index]), collections.defaultdict(list, mask=mask))

    dataset = Custom(getitem, pictures(kind="chw"), v2.RandomHorizontalFlip())
    images, targets = next(iter(loader(cache(dataset), 12, seed=0)))
    assert torch.equal(images[:, 0], targets["mask"])


def clip(format):
    first, *others = pictures(3)
    first.save(file := io.BytesIO(), format, save_all=True, append_images=others)
    return file.getvalue()


def opened(self, index):
    image = Image.open(io.BytesIO(self.items[index]))
    image.seek(index % 3)
    return self.transform(image) if self.transform else image


def frames(image):
    return image.tell(), [np.array(frame) for frame in ImageSequence.Iterator(image)]


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PNG", "MPO"])
def test_an_image_keeps_its_frames(format):
    if format == "MPO":
        pytest.importorskip("PIL", "11.3")  # Earlier ones write a broken third frame.
    dataset = Custom(opened, [clip(format)] * 5, None)
    cached = cache(dataset)
    assert cached.explain().backend == "memory"
    for index in range(5):
        assert_same(frames(cached[index]), frames(dataset[index]))
    with pytest.raises(Unstorable, match="several frames"):
        Encoder().add(dataset[1])


def test_a_live_step_may_pick_a_frame():
    def any_frame(image):
        image.seek(int(torch.randint(3, ())))
        return np.array(image)

    dataset = Custom(opened, [clip("TIFF")] * 5, any_frame)
    assert_same_samples(cache(dataset), dataset)


def test_torchvision_needs_one_frame_so_that_is_stored_on_disk(tmp_path):
    dataset = Custom(opened, [clip("GIF")] * 5, v1.Compose([v1.RandomCrop(8), v1.PILToTensor()]))
    cached = cache(dataset, path=tmp_path)
    assert cached.explain().backend == "lmdb"
    assert_same_samples(cached, dataset)


def test_an_edited_frame_is_not_replaced_by_the_files():
    image = Image.open(io.BytesIO(clip("GIF")))
    image.thumbnail((5, 5))
    with pytest.raises(Unstorable, match="changed"):
        Encoder(in_memory=True).add(image)
    assert max(image.size) == 5


def described(batch, **_):
    return [type(batch).__name__, *(repr(value) for value in batch)]


def varied(self, index):
    image = self.transform(self.items[index])
    return {
        "pair": Pair(image, index),
        "rest": (index / 2, index > 3, np.float32(index), np.arange(2) + index),
    }


@pytest.mark.parametrize(
    "key", [torch.Tensor, np.ndarray, int, bool, float, np.float32, Pair, tuple, collections.abc.Mapping]
)
def test_a_function_that_is_registered_between_epochs(key, monkeypatch):
    dataset = Custom(varied, pictures(12, (2, 3), kind="chw"), v1.RandomHorizontalFlip(1.0))
    ours, theirs = loader(cache(dataset), 2), data.DataLoader(dataset, 2)
    assert_same(list(ours), list(theirs))
    monkeypatch.setitem(default_collate_fn_map, key, described)
    assert_same(list(ours), list(theirs))


@pytest.mark.parametrize("key", [tv_tensors.Mask, tv_tensors.Image, tv_tensors.BoundingBoxes, dict])
@pytest.mark.filterwarnings("ignore:.*the batch holds no images")
@pytest.mark.parametrize("options", [{}, {"memory_format": torch.contiguous_format}])
def test_a_function_for_a_member_of_a_joint_result(key, options, monkeypatch):
    def getitem(self, index):
        boxes = tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYXY", canvas_size=(2, 3))
        targets = {"mask": tv_tensors.Mask(self.items[index][0]), "boxes": boxes}
        return self.transform(tv_tensors.Image(self.items[index]), targets)

    monkeypatch.setitem(default_collate_fn_map, key, described)
    dataset = Custom(getitem, pictures(6, (2, 3), kind="chw"), v2.RandomHorizontalFlip(1.0))
    assert_same(list(loader(cache(dataset), 3, **options)), list(data.DataLoader(dataset, 3)))


def test_a_function_that_is_registered_within_an_epoch_mixes_no_batches(monkeypatch):
    seen = []
    for number, batch in enumerate(loader(cache(data.TensorDataset(torch.arange(200))), 2)):
        seen.append(int(batch[0].sum()))
        if number == 4:
            monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda batch, **_: sum(batch))
    assert seen == list(range(1, 400, 4))
