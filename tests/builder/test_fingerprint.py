"""Promise 4: a cache is never stale. And it is not rebuilt for what does not matter."""

import ast
import collections
import functools
import random
import sys
import threading
from types import ModuleType, SimpleNamespace

import numpy as np
import PIL
import pytest
import torch
from PIL import ImageFile
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from cachedata import stochastic
from tests.support import common, disk
from tests.support.common import Custom, Listed, augmentation, cache, pictures, run_python
from tests.support.disk import both_backends, folder_of, lasting

blind, wrap = disk.blind, disk.wrap

NUMBERS = [torch.tensor([float(n)]) for n in range(100)]


def defined(source, name="mine", **names):
    module = ModuleType(name)
    vars(module).update(names, torch=torch, np=np, functools=functools, Listed=Listed, NUMBERS=NUMBERS)
    exec(source, vars(module))
    return module


#: Each defines `step`, with an @ where a number changes. The label is part of what must be said.
STEPS = {
    "constant": ("step = lambda x: x + @", "<lambda>"),
    "closure": ("step = (lambda k: lambda x: x + k)(@)", "> k"),
    "default": ("def step(x, *, k=@): return x + k", "__kwdefaults__"),
    "global": ("K = @\ndef step(x): return x + K", "> K"),
    "in a comprehension": ("K = @\ndef step(x): return sum([x + K for _ in 'ab'])", "> K"),
    "helper": ("def helper(x): return x + @\nstep = lambda x: helper(x)", "> helper"),
    "helper's helper": ("def b(x): return x + @\ndef a(x): return b(x)\nstep = lambda x: a(x)", "a > b"),
    "memoized helper": ("@@functools.cache\ndef k(): return @\nstep = lambda x: x + k()", "> k"),
    "decorated": ("@@torch.no_grad()\ndef step(x): return x + @", "step"),
    "warm memo": (
        "V = [@]\n@@functools.cache\ndef k(): return V.pop()\nk()\nstep = lambda x: x + k()",
        ".memo",
    ),
    "factory": (
        "import collections\nD = collections.defaultdict(lambda: @, a=0)\nstep = lambda x: x + D[3]",
        "> D",
    ),
    "proxy": ("import types\nP = types.MappingProxyType({'k': @})\nstep = lambda x: x + P['k']", "> P"),
    "class of settings": ("class C: k = @\nstep = lambda x: x + C.k", "C.k"),
    "numba": ("import numba\n@@numba.njit\ndef k(): return @\nstep = lambda x: x + k()", "py_func"),
    "partial": ("step = functools.partial(torch.add, other=@)", "other"),
    "table": ("T = np.arange(99999) * @\nstep = lambda x: x + T[7]", "> T"),
    "dict": ("C = {'k': {'j': @}}\nstep = lambda x: x + C['k']['j']", "['j']"),
    "set": ("S = {'a', 'b' * @}\nstep = lambda x: x + len(max(S))", "> S"),
    "namespace": ("import argparse\nA = argparse.Namespace(k=@)\nstep = lambda x: x + A.k", "A.k"),
    "attribute": (
        "class S:\n def __init__(s): s.k = @\n def __call__(s, x): return x + s.k\nstep = S()",
        "S.k",
    ),
    "slot": (
        "class S:\n __slots__ = 'k',\n def __call__(s, x): return x + s.k\nstep = S()\nstep.k = @",
        "S.k",
    ),
    "inherited": ("class B:\n def __call__(s, x): return x + @\nclass S(B): pass\nstep = S()", "B.__call__"),
    "property": (
        "class S:\n k = property(lambda s: @)\n def __call__(s, x): return x + s.k\nstep = S()",
        ".k",
    ),
    "constructor": ("class H:\n def __init__(s): s.k = @\nstep = lambda x: x + H().k", "H.__init__"),
    "method": ("class S:\n def go(s, x): return x + s.k\ns = S()\ns.k = @\nstep = s.go", ".k"),
    "weights": ("step = torch.nn.PReLU(init=@).requires_grad_(False)", "weight"),
    "library object": ("import fractions\nF = fractions.Fraction(@)\nstep = lambda x: x + float(F)", "> F"),
    "error caught": (
        "def step(x):\n try: return x + [][0]\n except (KeyError, IndexError)[:3]: return x + @",
        "step",
    ),
}


@pytest.mark.parametrize(("source", "label"), STEPS.values(), ids=list(STEPS))
def test_a_change_to_a_cached_step(wrap, blind, source, label):
    def dataset(number, above=""):
        text = source.replace("@@", "\0").replace("@", str(number)).replace("\0", "@")
        return Listed(NUMBERS[:9], defined(above + text).step)

    assert wrap(dataset(1)) == ""
    assert wrap(dataset(1, "# moved down\n\n")) is None
    assert label in wrap(dataset(2))
    assert wrap(dataset(1)) is None


@pytest.mark.parametrize("how", ["import helpers\nstep = lambda x: helpers.shift(x)", "LOCAL"])
def test_a_helper_in_another_module(wrap, blind, tmp_path, monkeypatch, how):
    source = how.replace("LOCAL", "def step(x):\n from helpers import shift\n return shift(x)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def said(shift, other):
        (tmp_path / "helpers.py").write_text(f"def shift(x): return x + {shift}\ndef other(): return {other}")
        try:
            return wrap(Listed(NUMBERS[:9], defined(source).step))
        finally:
            del sys.modules["helpers"]

    assert (said(1, 1), said(1, 2)) == ("", None)
    assert "helpers.shift" in said(2, 2)


@pytest.mark.parametrize(
    ("old", "new", "label"),
    [
        (v1.Resize(8), v1.Resize(9), "Resize.size"),
        (v1.Resize(8), v1.Resize(8, v1.InterpolationMode.NEAREST), "Resize.interpolation"),
        (v1.Resize(8), v1.CenterCrop(8), "transform[0] Resize"),
        (v1.Resize(8), v1.Compose([v1.Resize(8), v1.Grayscale()]), "the cached steps of transform"),
        (v1.Lambda(lambda x: x.abs()), v1.Lambda(lambda x: x.neg()), "Lambda.lambd"),
        (v2.ToDtype(torch.float16), v2.ToDtype(torch.bfloat16), "ToDtype.dtype"),
    ],
)
def test_a_change_to_torchvisions_steps(wrap, blind, old, new, label):
    wrap(Listed(pictures(kind="float"), old))
    assert label in wrap(Listed(pictures(kind="float"), new))


@both_backends
def test_changing_only_the_live_steps_reuses_the_cache(wrap, kind):
    tails = [
        augmentation(),
        v1.RandomVerticalFlip(),
        v1.Compose([v1.ColorJitter(0.3), v1.Resize(5), lambda x: x.rotate(3)]),
        stochastic(lambda x: x),
        v1.Compose([v1.ToTensor(), v1.Normalize([0.1], [2])]),
    ]
    said = [wrap(Listed(pictures(), v1.Compose([v1.Resize(11), tail])), kind) for tail in tails]
    assert said == ["", None, None, None, None]


@pytest.mark.parametrize("own", [None, v1.Resize(11), v1.RandomInvert()])
@pytest.mark.parametrize("order", [1, -1])
def test_a_live_transform_argument_may_come_and_go(wrap, own, order):
    dataset = Listed(pictures(), own)
    added = [None, augmentation(), v1.RandomVerticalFlip()][::order]
    assert [wrap(dataset, "zarr", steps, truth=cache(dataset, steps)) for steps in added] == ["", None, None]
    cached_too = wrap(dataset, "zarr", v1.Pad(1), truth=cache(dataset, v1.Pad(1)))
    assert (cached_too is None) == isinstance(own, v1.RandomInvert)


def test_a_transform_argument_for_a_list_of_numbers(wrap):
    items, step = [[n, 2] if n == 37 else (n, 2) for n in range(80)], stochastic(lambda n: n + 1)
    assert wrap(items) == ""
    assert "stored whole" in wrap(items, "zarr", step, truth=cache(items, step))


def test_a_dataset_that_makes_its_own_transform(wrap):
    source = "class D(Listed):\n def __init__(s): super().__init__(NUMBERS, lambda x: x + torch.rand(1) * {})"
    assert [wrap(defined(source.format(number)).D()) for number in (1, 2)] == ["", None]


def test_a_setting_that_no_cached_step_reads(wrap):
    source = "import argparse\nA = argparse.Namespace(k=1, rate={})\ndef step(x):\n '{}'\n return x + A.k"
    assert [wrap(Listed(NUMBERS, defined(source.format(n, n)).step)) for n in (1, 2)] == ["", None]


@pytest.mark.parametrize("reader", [0, 61])
def test_a_dataset_that_reads_a_live_steps_setting(wrap, blind, reader):
    def getitem(self, index):
        size = self.transform.size if index == reader else None
        return self.transform(self.items[index]), size

    wrap(Custom(getitem, pictures(80), v1.RandomCrop(4)))
    assert wrap(Custom(getitem, pictures(80), v1.RandomCrop(4))) is None
    assert "transform.size" in wrap(Custom(getitem, pictures(80), v1.RandomCrop(5)))


def test_a_change_to_the_dataset(wrap, blind):
    def make(code=0, value=0, inner=0, indices=(1, 2)):
        cls = defined(
            f"class D(Listed):\n def __getitem__(s, i): return s.items[i][1] + s.inner['k'] + {code}"
        ).D
        dataset = cls([(str(n), value * (n == 77)) for n in range(100)])
        dataset.inner, dataset.lock = {"k": inner}, threading.Lock()
        return ConcatDataset([dataset, Subset(dataset, list(indices))])

    assert (wrap(make()), wrap(make())) == ("", None)
    assert "__getitem__" in wrap(make(code=1))
    assert ".items" in wrap(make(value=1))
    assert ".inner['k']" in wrap(make(inner=1))
    assert ".indices" in wrap(make(indices=(2, 1)))


def test_one_element_of_a_large_array(wrap, blind):
    array = np.zeros((300, 500), np.uint8)
    wrap(Listed(array))
    array[123, 456] = 1
    assert "dataset.items" in wrap(Listed(array))


@pytest.mark.parametrize("annotated", [2, 70])
def test_annotations_that_grow_as_they_are_read(wrap, blind, annotated):
    def dataset(label, more=()):
        made = common.Custom(lambda self, index: self.by[index], NUMBERS)
        made.by = collections.defaultdict(list, {index: [label] for index in [*range(annotated), *more]})
        return made

    assert (wrap(dataset(1)), wrap(dataset(1))) == ("", None)
    assert "dataset.by" in wrap(dataset(2))
    assert "dataset.by" in wrap(dataset(1, [80]))


def test_other_settings_in_a_class_do_not_count(wrap, blind):
    source = "class C: k, rate = 1, {}\nstep = lambda x: x + C.k"
    assert [wrap(Listed(NUMBERS, defined(source.format(rate)).step)) for rate in (1, 2)] == ["", None]


def test_counters_memos_and_handles_are_not_settings(wrap, blind):
    source = """
READS, MEMO = [], {}
class D(Listed):
    total, handle = 0, None
    def __getitem__(self, index):
        READS.append(index)
        D.total += 1
        self.own += 1
        self.handle = self.handle or object()
        return MEMO.setdefault(index, index + self.shift)
"""
    module = defined(source)
    dataset = module.D(NUMBERS)
    dataset.own, dataset.shift, dataset.handle = 0, 0, None
    assert (wrap(dataset), wrap(dataset)) == ("", None)
    module.MEMO.clear()
    dataset.shift = 1
    assert "dataset.shift" in wrap(dataset)


@pytest.mark.parametrize("count", [3, 9, 200])
def test_what_a_read_touches_stays_in_the_fingerprint(wrap, blind, count):
    def getitem(self, index):
        self.a_name, self.counts[index] = self.items, self.counts[index] + 1
        self.latest = self.items[index]
        self.rows[index][1] = "seen"
        return self.latest.value, self.rows[index][0]

    def make(value=0, row=0):
        dataset = Custom(getitem, [SimpleNamespace(value=n * value) for n in range(count)])
        dataset.a_name = dataset.latest = None
        dataset.counts, dataset.rows = np.zeros(count, int), [[n * row, "new"] for n in range(count + 5)]
        return dataset

    assert wrap(make(), truth=make()) == ""
    again = make()
    again.counts += 7
    assert wrap(again, truth=make()) is None
    assert "dataset.items" in wrap(make(value=1), truth=make(value=1))
    assert "dataset.rows" in wrap(make(row=1), truth=make(row=1))


@pytest.mark.parametrize(
    ("thing", "name", "value", "label"),
    [(PIL, "__version__", "99.0", "Pillow"), (ImageFile, "LOAD_TRUNCATED_IMAGES", True, "TRUNCATED")],
)
def test_the_decoders(wrap, folder, monkeypatch, thing, name, value, label):
    with monkeypatch.context() as patch:
        patch.setattr(thing, name, value)
        wrap(ImageFolder(folder))
    assert label in wrap(ImageFolder(folder))


def test_the_release_of_a_library(wrap, monkeypatch):
    import psutil

    dataset = Listed(NUMBERS, defined("step = lambda x: x + psutil.LINUX", psutil=psutil).step)
    assert (wrap(dataset), wrap(dataset)) == ("", None)
    monkeypatch.setattr(psutil, "__version__", "99")
    assert "psutil" in wrap(dataset)


def test_a_package_installed_outside_site_packages_is_a_library(wrap, tmp_path, monkeypatch):
    (tmp_path / "vendored-1.dist-info").mkdir()
    (tmp_path / "vendored-1.dist-info" / "RECORD").write_text("vendored.py,,\n")
    (tmp_path / "vendored.py").write_text(
        "import time\nLOADED = time.time_ns()\ndef step(x): return LOADED and x"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for said in ("", None):
        assert wrap(Listed(NUMBERS, __import__("vendored").step)) == said
        del sys.modules["vendored"]


SCRIPT = """
import collections, dataclasses
import numpy as np
import torch
from torchvision import transforms

Pair = collections.namedtuple("Pair", "value name")
NAMES = {"ant", "bee", "cat", "dog"}

@dataclasses.dataclass
class Settings:
    shift: int = 3

def helper(x):
    if x.sum() > 3 and str(x) not in {"a", "b", "c"}:
        return torch.add(x, np.float32(2).item())
    return x

class Data(torch.utils.data.Dataset):
    def __init__(self):
        self.settings = Settings()
        self.transform = transforms.Compose([lambda x: helper(x), transforms.Lambda(torch.sqrt)])
    def __len__(self):
        return 12
    def __getitem__(self, i):
        return Pair(self.transform(torch.tensor(i + self.settings.shift)), sorted(NAMES)[i % 4])

if __name__ == "__main__":
    import sys, cachedata
    print(cachedata.CachedDataset(Data(), backend="zarr", path=sys.argv[1]).explain().path)
"""


@pytest.mark.slow
def test_it_is_the_same_in_a_script_a_module_and_a_notebook(wrap, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = run_python(tmp_path / "script.py", tmp_path / "root", PYTHONHASHSEED="7")
    assert wrap(defined(SCRIPT, "imported").Data()) is None, result.stderr
    cells = {"__name__": "__main__"}
    for number, statement in enumerate(ast.parse(SCRIPT).body[:-1]):
        exec(compile(ast.Module([statement], []), f"<cell {number}>", "exec"), cells)
    assert wrap(cells["Data"]()) is None
    elsewhere = lasting(cells["Data"](), tmp_path / "elsewhere", num_workers=2)
    assert result.stdout.strip() == str(tmp_path / "root" / folder_of(elsewhere).name)


def test_a_folders_cache_serves_every_way_to_say_the_same(wrap, folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    assert wrap(ImageFolder(folder.name)) == ""
    monkeypatch.chdir(folder)
    assert wrap(ImageFolder(f"{folder}/", augmentation())) is None
    assert wrap(ImageFolder("."), "zarr", augmentation(), truth=ImageFolder(".", augmentation())) is None
    both = v1.Compose([v1.Resize(20), augmentation()])
    assert wrap(ImageFolder(folder, both))
    assert wrap(ImageFolder(folder, v1.Resize(20))) is None
    assert (
        wrap(ImageFolder(folder, v1.Resize(20)), "zarr", augmentation(), truth=ImageFolder(folder, both))
        is None
    )
    assert wrap(ImageFolder(folder, both, lambda label: label + 1))
    assert wrap(ImageFolder(folder, both, lambda label: label + random.random()))
    assert wrap(ImageFolder(folder, both, lambda label: label - random.random())) is None


CONFIGURED = """
import argparse, dataclasses, json, operator, os
@dataclasses.dataclass
class Options:
    k: int
    rate: int
class D(torch.utils.data.Dataset):
    def __init__(self, k, rate):
        self.args, self.options = argparse.Namespace(k=k, rate=rate), Options(k, rate)
        self.config = {{"data": {{"k": k, "rate": rate}}, "rate": rate}}
        self.k, self.rate, self.name = k, rate, "rate"
        self.shared = self.config["data"]
    def __len__(self): return 4
    def __getitem__(self, index):
        {}
"""


@pytest.mark.parametrize(
    "body",
    [
        "return self.k + len(self)",
        "return self.options.k",
        "args = self.args; return getattr(args, 'k', 0)",
        "return self.config['data']['k']",
        "return self.shared.get('k', 0)",
    ],
)
def test_settings_that_are_not_read_do_not_count(wrap, blind, body):
    cls = defined(CONFIGURED.format(body)).D
    said = [wrap(Subset(ConcatDataset([cls(*each)]), [0, 1])) for each in ((1, 1), (1, 2), (2, 2))]
    assert said[:2] == ["", None] and "k" in said[2].partition(":")[2]


@pytest.mark.parametrize(
    "body",
    [
        "return getattr(self, self.name)",
        "return operator.attrgetter('args.rate')(self)",
        "return '{0.rate}'.format(self)",
        "return str(self.options)",
        "return json.dumps(self.config)",
        "return self.config[self.name]",
        "return sum(self.shared.values())",
        "a = b = self.args; return a.k + b.rate",
        "return self.args.k + [each.rate for each in [self.args]][0]",
    ],
)
def test_settings_that_may_be_read_count(wrap, blind, body):
    cls = defined(CONFIGURED.format(body)).D
    wrap(cls(1, 1))
    assert "rate" in wrap(cls(1, 2))


def test_an_environment_variable_that_the_code_names(wrap, blind, monkeypatch):
    dataset = defined(CONFIGURED.format("return os.getenv('LEVEL')")).D(1, 1)
    wrap(dataset)
    monkeypatch.setenv("OTHER", "1")
    assert wrap(dataset) is None
    monkeypatch.setenv("LEVEL", "1")
    assert "the environment variable LEVEL" in wrap(dataset)


def test_settings_that_a_loading_method_does_not_read(wrap, blind):
    cls = defined(CONFIGURED.format("return self.load(index)\n    def load(self, i): return self.args.k")).D
    said = [wrap(cls(*each), only="load") for each in ((1, 1), (1, 2), (2, 2))]
    assert said[:2] == ["", None] and "args.k" in said[2]
