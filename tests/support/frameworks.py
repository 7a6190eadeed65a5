"""Two epochs under each framework, for one process and for ranks. Each returns the batches by epoch."""

import os

import torch
from torch import nn
from torchvision import transforms as v1

from tests.support.common import Custom, Listed, pictures, tail

os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

COUNT = 12
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def steps():
    """Return an augmentation whose draws are all but never the same."""
    return v1.Compose([v1.RandomResizedCrop(8, (0.05, 0.5)), v1.RandomHorizontalFlip(), *tail(v1, "pil", 3)])


def copies():
    """Return a dataset of one picture throughout, so that samples differ only by their augmentation."""
    return Listed(pictures(1, (60, 60)) * COUNT, steps())


def as_dicts():
    def getitem(self, index):
        return {"pixel_values": self.transform(self.items[index]), "labels": index}

    return Custom(getitem, copies().items, steps())


def labels_of(epoch):
    return torch.cat([labels for _, labels in epoch]).tolist()


def images_of(epochs):
    return [image.float().numpy().tobytes() for epoch in epochs for images, _ in epoch for image in images]


def assert_fresh(epochs, count=2):
    """Assert that every sample comes once in each epoch, and no image twice."""
    assert [sorted(labels_of(epoch)) for epoch in epochs] == [list(range(COUNT))] * count
    assert len(set(images_of(epochs))) == count * COUNT
    assert all(images.shape[1:] == (3, 8, 8) for epoch in epochs for images, _ in epoch)


def fit(make, epochs=2, ckpt_path=None, **options):
    """Train under Lightning, with `make` called inside the `train_dataloader` hook."""
    import lightning

    seen = {}

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(1))

        def train_dataloader(self):
            return make()

        def training_step(self, batch):
            seen.setdefault(self.current_epoch, []).append(batch)
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    options = {**QUIET, "enable_checkpointing": "callbacks" in options, "devices": 1, **options}
    lightning.Trainer(max_epochs=epochs, **options).fit(Module(), ckpt_path=ckpt_path)
    return list(seen.values())


def under_fabric(batches, **options):
    from lightning import Fabric

    fabric = Fabric(accelerator="cpu", **{"devices": 1, **options})
    fabric.launch()
    prepared = fabric.setup_dataloaders(batches)
    assert prepared.stats is batches.stats
    return [list(prepared), list(prepared)]


def under_accelerate(batches):
    from accelerate import Accelerator

    prepared = Accelerator(cpu=True).prepare(batches)
    return [list(prepared), list(prepared)]


def under_hugging_face(dataset, folder, **options):
    from transformers import Trainer, TrainingArguments

    seen = []

    class Model(nn.Linear):
        def forward(self, pixel_values, labels):
            seen.append([pixel_values, labels])
            return {"loss": self.weight.sum()}

    options |= {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments(folder, per_device_train_batch_size=3, num_train_epochs=2, **options)
    Trainer(Model(1, 1), arguments, train_dataset=dataset).train()
    return [seen[: len(seen) // 2], seen[len(seen) // 2 :]]


def under_ignite(batches, name="Engine", epochs=2):
    from ignite import engine

    seen = {}
    runner = getattr(engine, name)(lambda it, batch: seen.setdefault(it.state.epoch, []).append(batch))
    runner.run(batches, epochs)
    return list(seen.values())
