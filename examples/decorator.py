"""python examples/decorator.py IMAGE_FOLDER"""

import sys

import torch
from common import image_folder, network
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import cachedata


@cachedata.accelerated
def train(model, loader, rate):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for images, labels in loader:  # They are on the model's device.
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
    return loader.stats


dataset = image_folder(sys.argv[1])
torch_loader = DataLoader(dataset, batch_size=64, shuffle=True)
model = network(len(dataset.classes)).to("cuda" if torch.cuda.is_available() else "cpu")
for rate in (1e-3, 3e-4, 1e-4):  # Only the first call builds the cache.
    stats = train(model, torch_loader, rate)
print(stats)
