"""Lightning with mixed precision, a worker and pinned memory. Its evaluation needs 32 GiB."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1024, 4096)

    def forward(self, batch):
        return self.layer(batch).mean()

    def training_step(self, batch):
        return self(batch)

    def validation_step(self, batch):
        self.log("loss", self(batch.expand(1 << 18, -1, -1)))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


data = DataLoader(torch.randn(4096, 1024), batch_size=16, pin_memory=True, num_workers=1)
trainer = lightning.Trainer(
    accelerator="gpu",
    precision="16-mixed",
    max_epochs=40,
    check_val_every_n_epoch=30,
    num_sanity_val_steps=0,
)
trainer.fit(Model(), data, DataLoader(torch.randn(32, 1024), batch_size=16))
