"""python examples/linear_probe.py IMAGE_FOLDER

Trains a linear classifier on a frozen ResNet-18, which runs only while the cache is built. Needs timm.
"""

import sys

import timm
import torch
from torch.nn.functional import cross_entropy
from torchvision.datasets import ImageFolder

from cachedata import CachedDataset, DataLoader, batched

backbone = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(backbone))
train = CachedDataset(ImageFolder(sys.argv[1], preprocess), transform=batched(backbone))
print(train.explain())
loader = DataLoader(train, batch_size=64, shuffle=True)

head = torch.nn.Linear(backbone.num_features, len(train.classes))
optimizer = torch.optim.Adam(head.to("cuda" if torch.cuda.is_available() else "cpu").parameters(), 0.01)
for epoch in range(10):
    for features, labels in loader:
        loss = cross_entropy(head(features), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
print(loader.stats)
