"""The pages of the manual, and what their examples take for granted. To add an example, see test_docs.py."""

import re
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import torch
from torchvision import datasets, transforms

import cachedata
from tests.support.remote import dask_client, s3_server
from tests.support.volumes import write_volumes

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

#: Blocks that are only compiled: {a piece of the block's text: why it cannot run}.
LEFT_OUT = {}
#: Strings in examples that stand for a place or a server: {the start of the string: a name in `Assumed`}.
STAND_INS = {
    "images/train": "root",
    "s3://my-bucket": "bucket",
    "tcp://scheduler:8786": "scheduler",
}


class Assumed:
    """A name that an example uses, and that its page has not yet set, is looked up here.

    `self.fixture(name)` gives any pytest fixture, so a cluster or a server starts only if a page needs it.
    """

    ImageFolder, CachedDataset = datasets.ImageFolder, cachedata.CachedDataset

    def __init__(self, fixture):
        self.fixture = fixture
        self.root = str(fixture("folder"))
        self.transform = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])
        self.backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 32, 32), torch.nn.BatchNorm2d(4))

    @cached_property
    def dataset(self):
        return _WithLoadImage(self.root, self.transform)

    @cached_property
    def cases(self):
        return write_volumes(self.fixture("tmp_path"))

    @cached_property
    def bucket(self):
        self._enter(s3_server(self.fixture("tmp_path_factory").mktemp("s3")))
        return "s3://bucket"

    @cached_property
    def scheduler(self):
        """Its worker is in this process, which saves importing torch again."""
        client = self._enter(dask_client(n_workers=1, threads_per_worker=2, processes=False))
        # Each heartbeat draws from `random`, and a probe would take that for the dataset's doing.
        client.run(lambda dask_worker: dask_worker.periodic_callbacks["heartbeat"].stop())
        return client.scheduler.address

    def _enter(self, server):
        stack = ExitStack()
        self.fixture("request").addfinalizer(stack.close)
        return stack.enter_context(server)


class _WithLoadImage(datasets.ImageFolder):
    def load_image(self, index):
        return self.loader(self.samples[index][0])

    def __getitem__(self, index):
        return self.transform(self.load_image(index)), self.targets[index]


def blocks(page, *languages):
    """The number of each block's first line, and its text."""
    text = page.read_text("utf-8")
    found = (match for match in _FENCE.finditer(text) if match[1] in languages)
    return [(text.count("\n", 0, match.start(2)) + 1, match[2]) for match in found]


def prose(page):
    return _FENCE.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]
