"""Training with the Hugging Face Trainer that can be stopped and moved at any step.

Copy `SaveForSunward` and `SunwardTrainer` into your own script. The model is tiny and has random weights, so
nothing is downloaded.
"""

import argparse
import functools
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from sunward import checkpoint
from sunward.checkpoint import Wish
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class SaveForSunward(TrainerCallback):
    """Makes the Trainer save when Sunward asks for it, and commits every save that the Trainer makes."""

    def __init__(self) -> None:
        self.watch = checkpoint.Watch()
        self.wish = Wish.GO_ON

    def on_step_end(
        self, args: TrainingArguments, _: TrainerState, control: TrainerControl, **__: object
    ) -> None:
        votes = torch.tensor(int(self.watch.wish()), device=args.device)
        if dist.is_initialized():
            dist.all_reduce(votes, op=dist.ReduceOp.MIN)
        self.wish = Wish(int(votes))
        control.should_save |= self.wish >= Wish.SAVE

    def on_save(self, args: TrainingArguments, state: TrainerState, _: TrainerControl, **__: object) -> None:
        barrier = dist.barrier if dist.is_initialized() else lambda: None
        barrier()
        if state.is_local_process_zero and not args.should_save:
            delete_old_saves(args, state)
        barrier()
        if state.is_world_process_zero:
            checkpoint.commit()
            print(f"saved step {state.global_step}")
        barrier()
        if self.wish == Wish.SAVE_AND_STOP:
            sys.exit(0)


def delete_old_saves(args: TrainingArguments, state: TrainerState) -> None:
    """Applies `save_total_limit` on this node. The Trainer does that only on the first, and Sunward merges all."""
    saves = Path(args.output_dir).glob("checkpoint-*")
    by_age = sorted(saves, key=lambda save: int(save.name.removeprefix("checkpoint-")))
    for save in by_age[: -(args.save_total_limit or len(by_age))]:
        if str(save) != state.best_model_checkpoint:
            shutil.rmtree(save, ignore_errors=True)


def start_worker(trainers_own: Callable[[int], None] | None, worker: int) -> None:
    checkpoint.spare_worker(worker)
    if trainers_own:
        trainers_own(worker)


def with_spared_workers(loader: DataLoader) -> DataLoader:
    inner = getattr(loader, "base_dataloader", loader)
    if getattr(inner.worker_init_fn, "func", None) is not start_worker:
        inner.worker_init_fn = functools.partial(start_worker, inner.worker_init_fn)
    return loader


class SunwardTrainer(transformers.Trainer):
    """A Trainer whose data loaders' workers survive the stop signal, so that the step ends and can be saved."""

    def get_train_dataloader(self) -> DataLoader:
        return with_spared_workers(super().get_train_dataloader())

    def get_eval_dataloader(self, eval_dataset: object = None) -> DataLoader:
        return with_spared_workers(super().get_eval_dataloader(eval_dataset))


class SlowProgress(TrainerCallback):
    """Prints progress, and pauses after each step so that there is time to move this small job."""

    def __init__(self, pause: float) -> None:
        self.pause = pause

    def on_train_begin(self, _: TrainingArguments, state: TrainerState, *__: object, **___: object) -> None:
        if state.is_world_process_zero:
            print(f"starts at step {state.global_step}")

    def on_step_end(self, _: TrainingArguments, state: TrainerState, *__: object, **___: object) -> None:
        time.sleep(self.pause)
        if state.is_world_process_zero and state.global_step % 20 == 0:
            print(f"is at step {state.global_step}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--save-steps", type=int, default=500)
    parser.add_argument("--pause", type=float, default=0.05, help="seconds to sleep after each step")
    options = parser.parse_args()

    transformers.set_seed(0)
    folder = str(checkpoint.folder())
    shape = transformers.GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=1, n_head=2)
    counting = (torch.randint(48, (4096, 1)) + torch.arange(16)).tolist()
    trainer = SunwardTrainer(
        transformers.GPT2LMHeadModel(shape),
        TrainingArguments(
            folder,
            max_steps=options.steps,
            save_steps=options.save_steps,
            save_total_limit=1,
            dataloader_num_workers=2,
            use_cpu=not torch.cuda.is_available(),
            disable_tqdm=True,
            report_to="none",
        ),
        train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in counting],
        callbacks=[SaveForSunward(), SlowProgress(options.pause)],
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
    trainer.save_model(os.environ["SUNWARD_OUTPUT_DIR"])
    if trainer.is_world_process_zero():
        print(f"ended at step {trainer.state.global_step}")


if __name__ == "__main__":
    main()
