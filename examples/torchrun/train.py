"""Data-parallel training under torchrun that can be stopped and moved at any step.

torchrun hides how its workers ended, so they commit their checkpoint by asking for it.
"""

import argparse
import hashlib
import os
import signal
import time
from pathlib import Path
from types import FrameType

import torch
import torch.distributed as dist


def commit(path: Path, state: dict[str, object]) -> None:
    """Every worker calls this. Sunward gives each node of the next attempt what any node has saved."""
    if dist.get_rank() == 0:
        torch.save(state, path)
        ready = Path(os.environ["SUNWARD_CHECKPOINT_READY"])
        ready.touch()
        while ready.exists():
            time.sleep(0.05)
    dist.barrier()


def all_agree(opinion: bool) -> bool:
    votes = torch.tensor(int(opinion))
    dist.all_reduce(votes, op=dist.ReduceOp.MIN)
    return bool(votes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--pause", type=float, default=0.05, help="seconds to rest after each step")
    options = parser.parse_args()
    signals = 0

    def note_signal(_signal: int, _frame: FrameType | None) -> None:
        nonlocal signals
        signals += 1

    signal.signal(signal.SIGTERM, note_signal)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    checkpoint = Path(os.environ["SUNWARD_CHECKPOINT_DIR"], "state.pt")
    wanted = Path(os.environ["SUNWARD_CHECKPOINT_WANTED"])
    step = 0
    if checkpoint.exists():
        state = torch.load(checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    print(f"worker {rank} starts at step {step} in {os.environ['SUNWARD_REGION']}")

    while step < options.steps:
        # Seeded by the step, so that a resumed run draws the batches that it would have.
        draw = torch.Generator().manual_seed(step * dist.get_world_size() + rank)
        x = torch.rand(64, 1, generator=draw) * 6 - 3
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(parallel(x), x.sin()).backward()
        optimizer.step()
        step += 1
        # Nodes get the signal at different moments, and must all stop after the same step.
        must_stop = all_agree(signals > 0)
        if must_stop or all_agree(wanted.exists()):
            commit(
                checkpoint, {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            )
            print(f"worker {rank} saved step {step}, after {signals} signals")
        if must_stop:
            return
        time.sleep(options.pause)

    if rank == 0:
        torch.save(model.state_dict(), Path(os.environ["SUNWARD_OUTPUT_DIR"], "weights.pt"))
        weights = [parameter.tolist() for parameter in model.parameters()]
        print(f"weights {hashlib.sha256(repr(weights).encode()).hexdigest()[:16]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
