"""A Lightning script with ModelCheckpoint. Its validation loss is lowest early, so the best model must survive restarts."""

import hashlib
import os
import sys
import time

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.zeros(1))

    def on_train_start(self):
        print(f"starts at step {self.global_step}")

    def training_step(self, x):
        print(f"is at step {self.global_step}")
        time.sleep(float(sys.argv[1]))
        return ((self.slope - 1) * x).square().mean()

    def validation_step(self, x):
        self.log("val_loss", ((self.slope - 0.15) * x).square().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


batches = torch.utils.data.DataLoader(torch.linspace(-1, 1, 80), 8)
best = ModelCheckpoint("checkpoints", "best-{epoch}-{val_loss:.4f}", monitor="val_loss")
latest = ModelCheckpoint("checkpoints", save_last=True, enable_version_counter=False)
trainer = lightning.Trainer(max_epochs=30, callbacks=[best, latest], enable_progress_bar=False, devices=1)
last = "checkpoints/last.ckpt"
trainer.fit(Line(), batches, batches, ckpt_path=last if os.path.exists(last) else None)
slope = torch.load(best.best_model_path)["state_dict"]["slope"].numpy()
print("result", os.path.basename(best.best_model_path) + ":" + hashlib.sha256(slope.tobytes()).hexdigest())
