"""DistributedDataParallel where nothing can be forked. On Linux, test_ranks.py covers this and more."""

import json

import psutil
import pytest

from cachedata.runtime import platform
from tests.support.common import run_python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.IS_LINUX, reason="test_ranks.py runs instead")]

TRAIN = """
import json, sys, torch, torch.distributed as dist
from torchvision import datasets, transforms as T
from cachedata import CachedDataset, DataLoader

def train(rank, folder):
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    source = datasets.ImageFolder(folder, T.Compose([T.RandomCrop(16), T.ToTensor()]))
    source.samples = [(path, index) for index, (path, _) in enumerate(source.samples)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(3, 1, 16))
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
    for path in "root", None:
        cached = CachedDataset(source, path=path, progress=False)
        sampler = torch.utils.data.DistributedSampler(cached)
        for images, labels in DataLoader(cached, 4, sampler=sampler, device="cpu"):
            model(images).mean().backward()
            optimizer.step()
            seen += labels.tolist()
    with open(f"{rank}.json", "w") as file:
        json.dump([seen, model.module.weight.sum().item()], file)
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (sys.argv[1],), 2)
"""


def test_two_ranks_share_a_build_and_train_one_model(tmp_path, folder):
    (tmp_path / "train.py").write_text(TRAIN)
    interfaces = psutil.net_if_addrs().items()
    loopback = next(name for name, addresses in interfaces if "127.0.0.1" in [a.address for a in addresses])
    run = run_python("train.py", folder, cwd=tmp_path, GLOO_SOCKET_IFNAME=loopback)
    assert run.returncode == 0, run.stderr
    (one, weights), (other, same) = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert sorted(one + other) == sorted([*range(24)] * 2)
    assert weights == same
    assert len(list(tmp_path.glob("root/*/manifest.json"))) == 1
