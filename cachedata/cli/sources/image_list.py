"""The dataset of a flat folder or a CSV file."""

from typing import Any

from torch.utils.data import Dataset
from torchvision.datasets.folder import pil_loader


class ImageList(Dataset[Any]):
    """Image files, read as ImageFolder reads them. Without `targets`, a sample is the image alone."""

    def __init__(
        self, files: list[str], targets: list[Any] | None = None, classes: list[str] | None = None
    ) -> None:
        self.files, self.targets = files, targets
        if classes is not None:
            self.classes, self.class_to_idx = classes, {name: number for number, name in enumerate(classes)}

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        image = pil_loader(self.files[index])
        return image if self.targets is None else (image, self.targets[index])
