"""Lightning's own code loads an average of its checkpoints, and resumes from a full one."""

import pytest
import torch

from ckptd.averaging import average
from tests.averaging.saving import bits, wide_mean

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def test_an_average_loads_and_a_full_one_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Net(lightning.LightningModule):
        def __init__(self, width, scheduler):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(width, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, **self.hparams.scheduler)]

    def train(directory, epochs, start=None):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(directory, save_top_k=-1)
        trainer = lightning.Trainer(
            max_epochs=epochs, callbacks=[saver], logger=False, enable_progress_bar=False, accelerator="cpu"
        )
        data = torch.utils.data.DataLoader(torch.randn(8, 3), batch_size=4)
        trainer.fit(Net(3, {"step_size": 1, "last_epoch": -1}), data, ckpt_path=start)
        return trainer, sorted(directory.glob("epoch*"))

    _, paths = train(tmp_path / "first", 3)
    average(paths, tmp_path / "model.ckpt")
    average(paths, tmp_path / "full.ckpt", contents="full")

    expected = wide_mean([torch.load(path)["state_dict"]["layer.weight"] for path in paths])
    assert bits(Net.load_from_checkpoint(tmp_path / "model.ckpt").layer.weight) == bits(expected)
    assert "optimizer_states" not in torch.load(tmp_path / "model.ckpt")
    trainer, resumed = train(tmp_path / "second", 4, tmp_path / "full.ckpt")
    assert [path.name for path in resumed] == ["epoch=3-step=8.ckpt"]
    assert trainer.optimizers[0].state_dict()["state"][0]["step"] == 8
