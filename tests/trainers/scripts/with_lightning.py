"""Lightning: two steps an epoch, and a save after each epoch."""

import lightning
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from tests.trainers.scripts.torch_weights import weights_of


class Net(lightning.LightningModule):
    def __init__(self, width, scores):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.BatchNorm1d(width))

    def training_step(self, batch):
        return (self.layers(batch) - batch[:, :1]).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.hparams.scores[self.current_epoch])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


def train(root, scores, saved, resume=None, csv=False, saving=None, seed=None):
    """With no `saving`, the arguments of a `ModelCheckpoint`, Lightning saves as it does by default."""
    began_with = {}
    if seed is not None:
        torch.manual_seed(seed)

    def after_save(trainer, model):
        if began_with:
            saved(trainer.global_step, weights_of(model))
        else:
            began_with.update(weights_of(model))

    # Checkpoint callbacks run last, so the first hook after a save is that of the next epoch, or of the end.
    callbacks = [LambdaCallback(on_train_epoch_start=after_save, on_train_end=after_save)]
    data = torch.utils.data.DataLoader(torch.randn(8, 3), batch_size=4)
    lightning.Trainer(
        default_root_dir=root,
        max_epochs=len(scores),
        logger=CSVLogger(root) if csv else None,
        callbacks=[*callbacks, ModelCheckpoint(**saving)] if saving else callbacks,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Net(4, scores), data, data, ckpt_path=resume)
    return began_with


def load(path):
    return weights_of(Net.load_from_checkpoint(path))
