"""A file that another program reads during a build is no source, unless the dataset may read it too."""

import os
from argparse import Namespace
from pathlib import Path

import pytest
from torch.utils.data import Dataset
from torchvision.transforms import Compose, Resize, v2

from cachedata.builder.fingerprint.source_watch import SourceWatch
from tests.builder.test_hidden_sources import built, read_in_c
from tests.support.disk import rewrite_unnoticed, write_files

#: Elsewhere nothing tells which files C code reads, so all count that its settings lead to.
LINUX = pytest.mark.linux


class InPython(Dataset):
    def __init__(self, data, logs):
        self.args = Namespace(data=str(data), logs=str(logs))
        self.transform = Compose([Resize(4), v2.RandomHorizontalFlip()])

    def __len__(self):
        return 30

    def __getitem__(self, index):
        return Path(f"{self.args.data}/{index}.txt").read_bytes()


class InC(InPython):
    def __getitem__(self, index):
        return read_in_c(f"{self.args.data}/{index}.txt")


class OnceInC(InPython):
    def __getitem__(self, index):
        return index == 21 and read_in_c(f"{self.args.data}/{index}.txt")


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    ("cls", "logs"),
    [(InPython, "runs"), (InPython, "data"), *(pytest.param(c, "runs", marks=LINUX) for c in (InC, OnceInC))],
)
def test_a_log_that_another_program_shows(tmp_path, monkeypatch, cls, logs, on_disk):
    data = write_files(tmp_path / "data", 30).folder
    (tmp_path / logs).mkdir(exist_ok=True)
    (log := tmp_path / logs / "events").write_text("1")
    take = SourceWatch.take
    # To the system, this is like any other program.
    monkeypatch.setattr(SourceWatch, "take", lambda self: read_in_c(log) and take(self))
    files = built(cls(data, tmp_path / logs), tmp_path / "root" if on_disk else None).sources
    log.write_text("1 2")
    assert files.first_changed(99) is None
    rewrite_unnoticed(data / "21.txt", b"99999")
    assert files.first_changed(99) == str(data / "21.txt")


def test_a_descriptor_that_was_opened_before(tmp_path):
    class Held(InPython):
        def __getitem__(self, index):
            return index == 21 and (os.lseek(self.fd, 0, os.SEEK_SET), os.read(self.fd, 5))

    dataset = Held(write_files(tmp_path / "data", 30).folder, "")
    dataset.fd = os.open(tmp_path / "data" / "21.txt", os.O_RDONLY)
    files = built(dataset).sources
    os.close(dataset.fd)
    rewrite_unnoticed(tmp_path / "data" / "21.txt", b"99999")
    assert files.first_changed(99)
