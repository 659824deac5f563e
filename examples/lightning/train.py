"""Training with Lightning that can be stopped and moved at any step.

Copy `SaveForSunward` into your own script.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import lightning
import torch
from sunward import checkpoint
from sunward.checkpoint import Wish


class SaveForSunward(lightning.Callback):
    def __init__(self, path: Path) -> None:
        self.path = path

    def on_train_start(self, trainer: lightning.Trainer, _: lightning.LightningModule) -> None:
        # Create the watch here. If it were created earlier, Lightning's own handler would also receive the
        # signal, and would exit without saving.
        self.watch = checkpoint.Watch()
        trainer.print(f"starts at step {trainer.global_step}")

    def on_train_batch_end(
        self, trainer: lightning.Trainer, module: lightning.LightningModule, *_: object
    ) -> None:
        own = torch.tensor(int(self.watch.wish()), device=module.device)
        wish = Wish(int(trainer.strategy.reduce(own, reduce_op="min")))
        if wish >= Wish.SAVE:
            trainer.save_checkpoint(self.path)
            if trainer.is_global_zero:
                checkpoint.commit()
            trainer.strategy.barrier()
            trainer.print(f"saved step {trainer.global_step}")
        if wish == Wish.SAVE_AND_STOP:
            sys.exit(0)


class Sine(lightning.LightningModule):
    def __init__(self, pause: float) -> None:
        super().__init__()
        self.pause = pause
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        time.sleep(self.pause)
        loss = torch.nn.functional.mse_loss(self.layers(x), x.sin())
        if self.global_step and self.global_step % 20 == 0:
            self.print(f"is at step {self.global_step}, with a loss of {loss:.4f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--pause", type=float, default=0.05, help="seconds to sleep after each step")
    options = parser.parse_args()

    lightning.seed_everything(0)
    model = Sine(options.pause)
    path = checkpoint.folder() / "last.ckpt"
    batches = torch.utils.data.DataLoader(
        torch.rand(8192, 1) * 6 - 3, 64, num_workers=1, worker_init_fn=checkpoint.spare_worker
    )
    trainer = lightning.Trainer(
        max_steps=options.steps,
        num_nodes=int(os.environ["SUNWARD_NODES"]),
        strategy="ddp",
        callbacks=[SaveForSunward(path)],
        enable_checkpointing=False,
        enable_progress_bar=False,
        logger=False,
    )
    trainer.fit(model, batches, ckpt_path=path if path.exists() else None)
    if trainer.is_global_zero:
        torch.save(model.state_dict(), Path(os.environ["SUNWARD_OUTPUT_DIR"], "weights.pt"))
        print(f"ended at step {trainer.global_step}")


if __name__ == "__main__":
    main()
