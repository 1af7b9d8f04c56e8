"""A script for Lightning, in which rank 0 commits the fault that the argument names."""

import sys

import lightning
import torch
from common import Model, batches, is_faulty


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(batches(), batch_size=None)

    def on_train_batch_start(self, batch, index):
        return -1 if index == 2 and is_faulty("early stop") else None

    def training_step(self, batch, index):
        loss = self.model(**batch)["loss"]
        if index == 2 and is_faulty("evaluation"):
            self.log("score", loss, sync_dist=True)  # evaluation
        if is_faulty("order"):
            self.log("twice", 2 * loss, sync_dist=True)  # early metric
        if "order" in sys.argv:
            self.log("loss", loss, sync_dist=True)  # common metric
        if "order" in sys.argv and not is_faulty("order"):
            self.log("twice", 2 * loss, sync_dist=True)  # late metric
        return loss

    def on_train_batch_end(self, outputs, batch, index):
        if index == 2 and is_faulty("checkpoint"):
            self.trainer.save_checkpoint("saved.ckpt")  # checkpoint

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False, use_distributed_sampler=False
)
trainer.fit(Module())  # training
