"""python examples/with_lightning.py IMAGE_FOLDER"""

import sys

import lightning
import torch
from common import image_folder, network
from torch.nn.functional import cross_entropy

from cachedata import CachedDataset, DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self, root):
        super().__init__()
        self.images = image_folder(root)
        self.network = network(len(self.images.classes))

    def setup(self, stage):
        # All ranks have started by now, so those of one machine share the cache.
        self.loader = DataLoader(CachedDataset(self.images), batch_size=64, shuffle=True)

    def train_dataloader(self):
        return self.loader

    def training_step(self, batch):
        images, labels = batch
        return cross_entropy(self.network(images), labels)

    def on_train_epoch_end(self):
        self.log_dict(self.loader.stats.as_dict(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


model = Classifier(sys.argv[1])
lightning.Trainer(max_epochs=3).fit(model)
print(model.loader.stats)
