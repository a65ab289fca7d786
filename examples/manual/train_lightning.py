"""Trains with Lightning in `lit/`, and saves after each epoch."""

import argparse
import logging
import warnings

import lightning
import task
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = task.network()

    def training_step(self, batch):
        return task.loss(self.net, *batch)

    def validation_step(self, batch):
        self.log("val_loss", task.loss(self.net, *batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resume")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=6,
        logger=CSVLogger("lit"),
        callbacks=[ModelCheckpoint(save_top_k=-1)],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    training, validation = (
        DataLoader(TensorDataset(*task.examples(512, seed)), batch_size=32) for seed in (2, 1)
    )
    trainer.fit(Regression(), training, validation, ckpt_path=parser.parse_args().resume)
