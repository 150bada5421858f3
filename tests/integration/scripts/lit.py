"""Lightning, which steps through a closure and never calls the outermost module."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


class Model(lightning.LightningModule):
    def __init__(self, faulty_step):
        super().__init__()
        self.net = nn.Sequential(Root(), nn.Linear(4, 4), nn.Dropout(0.1))
        self.faulty_step = faulty_step

    def training_step(self, batch):
        return self.net(-batch if self.global_step == self.faulty_step else batch).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.net(batch).square().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def main(faulty_step=None):
    torch.manual_seed(0)
    model, loader = Model(faulty_step), DataLoader(torch.rand(16, 4), batch_size=4)
    trainer = lightning.Trainer(
        max_epochs=1,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        gradient_clip_val=1.0,
    )
    trainer.fit(model, loader, loader)
    return model.state_dict()
