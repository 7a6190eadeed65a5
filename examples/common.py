"""The dataset and the model of the examples. There is nothing of cachedata here."""

from torch import nn
from torchvision import datasets, transforms


def image_folder(root):
    steps = [
        transforms.Resize(72),
        transforms.RandomResizedCrop(64),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.5] * 3, [0.25] * 3),
    ]
    return datasets.ImageFolder(root, transforms.Compose(steps))


def network(classes):
    return nn.Sequential(
        nn.Conv2d(3, 16, 4, stride=4),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, stride=4),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, classes),
    )
