"""torchrun --standalone --nproc-per-node 2 examples/ddp.py IMAGE_FOLDER"""

import os
import sys

import torch
from common import image_folder, network
from torch import distributed
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from cachedata import CachedDataset, DataLoader


def train(root, device):
    dataset = CachedDataset(image_folder(root))  # One rank on each machine builds it, for all.
    loader = DataLoader(dataset, batch_size=64, sampler=DistributedSampler(dataset), device=device)
    model = DistributedDataParallel(network(len(dataset.classes)).to(device))
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(3):
        loader.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            cross_entropy(model(images), labels).backward()
            optimizer.step()
    return loader.stats


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    stats = train(sys.argv[1], device)
    if distributed.get_rank() == 0:
        print(stats)
    distributed.destroy_process_group()
