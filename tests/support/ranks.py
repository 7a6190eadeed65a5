"""What each rank does under torchrun, for `test_ranks.py`. It leaves its findings in a file, and waits."""

import os
import shutil
import sys
import time
from pathlib import Path

import psutil
import torch
from torch import distributed
from torch.utils import data
from torchvision import transforms as v1

from cachedata import stochastic
from tests.support import frameworks
from tests.support.common import Listed, cache, loader, pictures, seed_all
from tests.support.frameworks import as_dicts, copies, fit

FOLDER, IMAGES = map(Path, sys.argv[1:])
RANK = int(os.environ["RANK"])
kept = []


class Numbers:
    """A dataset that notes its reads in a file, since workers may make them."""

    def __init__(self, name, count=400):
        self.log, self.count = str(FOLDER / name), count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        with open(self.log, "a") as log:
            print(index, file=log)
        return index


class ByRank(Numbers):
    def __getitem__(self, index):
        return index + 1000 * distributed.get_rank()


def described(cached):
    kept.append(cached)
    return os.fstat(cached._pipeline.store.fileno()).st_ino, [cached[n] for n in range(len(cached))]


def memory():
    return described(cache(Numbers("memory.log"), num_workers=2))


def disk():
    cached = cache(Numbers("disk.log"), path=FOLDER / "caches")
    return cached.explain().path, [cached[n] for n in range(400)]


def first_rank_first():
    """Ask for a cache while the rank that built it is in a collective."""
    if RANK == 1:
        distributed.barrier()
    found = described(cache(Numbers("first.log")))
    if RANK == 0:
        distributed.barrier()
    return found


def only_one_wraps():
    return RANK == 1 and described(cache(Numbers("one.log")))


def other_datasets():
    return described(cache(Numbers("other.log", 5 + RANK))), described(cache(ByRank("none.log", 5)))


def distributed_sampler():
    cached = cache(copies())
    batches, epochs = loader(cached, 3, sampler=data.DistributedSampler(cached)), []
    for epoch in range(2):
        batches.set_epoch(epoch)
        epochs.append(list(batches))
    return epochs


def same_indices():
    cached = cache(copies())
    return [list(data.DataLoader(cached, 3))]


def large_batches():
    steps = v1.Compose([stochastic(lambda picture: picture), v1.Resize((1700, 1700)), v1.ToTensor()])
    batches = loader(
        cache(Listed(pictures(2), steps)), 2, num_workers=1, collate_fn=lambda s: data.default_collate(s)
    )
    return shutil.disk_usage("/dev/shm").total, [images.nbytes for images, _ in batches]


def example():
    sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
    import ddp

    return [record.samples for record in ddp.train(IMAGES, "cpu").epochs]


def extras():
    kept.append(loader(cache(copies()), 3, shuffle=True, seed=3, dtype=torch.float64))
    return kept[-1]


def with_stats(epochs):
    return epochs, [record.samples for record in kept[-1].stats.epochs]


def trainer():
    batches = extras()
    return with_stats(fit(lambda: batches, devices=2, strategy="ddp"))


def trainer_hook():
    return with_stats(fit(extras, devices=2, strategy="ddp"))


def trainer_resumed():
    from lightning.pytorch.callbacks import ModelCheckpoint

    each_step = ModelCheckpoint(FOLDER, "{step}", save_top_k=-1, every_n_train_steps=1)
    each_epoch = ModelCheckpoint(FOLDER, "{epoch}", save_top_k=-1)
    whole = fit(extras, devices=2, strategy="ddp", callbacks=[each_step, each_epoch])
    files = "step=3.ckpt", "epoch=0.ckpt"
    return whole, *(fit(extras, devices=2, strategy="ddp", ckpt_path=FOLDER / file) for file in files)


def fabric():
    return with_stats(frameworks.under_fabric(extras(), devices=2, strategy="ddp"))


def fabric_resumed():
    """Resume under Fabric. Its wrapper has no state, so that comes from the loader that was passed in."""
    from lightning import Fabric

    def prepared():
        sampler = data.SubsetRandomSampler(range(12), torch.Generator().manual_seed(1))
        batches = loader(cache(copies()), 2, sampler=sampler)
        return batches, fabric.setup_dataloaders(batches)

    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    (first, running), (second, resumed) = prepared(), prepared()
    list(running)
    next(iterator := iter(running))
    fabric.save(FOLDER / "fabric.ckpt", {"loader": first})
    fabric.load(FOLDER / "fabric.ckpt", {"loader": second})
    return list(iterator), list(resumed)


def ignite():
    cached = cache(copies())
    kept.append(loader(cached, 3, sampler=data.DistributedSampler(cached), seed=3, dtype=torch.float64))
    return with_stats(frameworks.under_ignite(kept[-1], "DeterministicEngine"))


def accelerate():
    return frameworks.under_accelerate(extras())


def hugging_face():
    return frameworks.under_hugging_face(cache(as_dicts()), FOLDER / "output")


def torchdata():
    from torchdata.stateful_dataloader import StatefulDataLoader

    cached = cache(copies())
    batches = StatefulDataLoader(cached, 3, sampler=data.DistributedSampler(cached))
    return [list(batches), list(batches)]


def listening():
    processes = psutil.Process(), psutil.Process().parent()
    return {c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN}


# A file, since the TCP store listens on every interface.
distributed.init_process_group("gloo", f"file://{FOLDER}/group", rank=RANK, world_size=2)
findings = {"pid": os.getpid()}
for job in (
    *(memory, disk, first_rank_first, only_one_wraps, other_datasets, distributed_sampler, same_indices),
    *(large_batches, example, trainer, trainer_hook, trainer_resumed, fabric, ignite, accelerate),
    *(fabric_resumed, hugging_face, torchdata, listening),
):
    seed_all(0)
    findings[job.__name__] = job()
    distributed.barrier()
torch.save(findings, FOLDER / f"{RANK}.part")
os.rename(FOLDER / f"{RANK}.part", FOLDER / f"{RANK}.pt")
time.sleep(300)
