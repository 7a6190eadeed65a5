"""python examples/plain_loop.py IMAGE_FOLDER"""

import sys

import torch
from common import image_folder, network
from torch.nn.functional import cross_entropy

from cachedata import CachedDataset, DataLoader

train = CachedDataset(image_folder(sys.argv[1]))
print(train.explain())
loader = DataLoader(train, batch_size=64, shuffle=True)

model = network(len(train.classes)).to("cuda" if torch.cuda.is_available() else "cpu")
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(3):
    for images, labels in loader:  # They are on the GPU already, if there is one.
        loss = cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
print(loader.stats)
