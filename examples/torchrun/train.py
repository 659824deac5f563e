"""Data-parallel training under torchrun that can be stopped and moved at any step.

torchrun hides its workers' exit codes, so Sunward cannot see that they exited cleanly. The workers therefore
ask for each commit explicitly.
"""

import argparse
import hashlib
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from sunward import checkpoint
from sunward.checkpoint import Wish

BATCH = 64


def commit(path: Path, state: dict[str, object]) -> None:
    """Saves and commits a checkpoint. Every worker must call this function.

    Only rank 0 writes the file. Sunward restores it on every node of the next attempt.
    """
    if dist.get_rank() == 0:
        torch.save(state, path)
        checkpoint.commit()
    dist.barrier()


def agreed(wish: Wish) -> Wish:
    votes = torch.tensor(int(wish))
    dist.all_reduce(votes, op=dist.ReduceOp.MIN)
    return Wish(int(votes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--pause", type=float, default=0.05, help="seconds to sleep after each step")
    options = parser.parse_args()

    watch = checkpoint.Watch()
    path = checkpoint.folder() / "state.pt"
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    workers = dist.get_world_size()
    torch.manual_seed(0)
    samples = torch.rand(options.steps * workers * BATCH, 1) * 6 - 3
    model = torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    step = 0
    if path.exists():
        state = torch.load(path)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    # Skip the samples already used, so that a resumed run gets the same batches as an uninterrupted one.
    remaining = range(step * workers * BATCH + rank, len(samples), workers)
    batches = torch.utils.data.DataLoader(
        samples, BATCH, sampler=remaining, num_workers=1, worker_init_fn=checkpoint.spare_worker
    )
    print(f"worker {rank} starts at step {step} in {os.environ['SUNWARD_REGION']}")

    for x in batches:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(parallel(x), x.sin()).backward()
        optimizer.step()
        step += 1
        if step % 20 == 0:
            print(f"worker {rank} is at step {step}")
        wish = agreed(watch.wish())
        if wish >= Wish.SAVE:
            commit(path, {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step})
            print(f"worker {rank} saved step {step}")
        if wish == Wish.SAVE_AND_STOP:
            return
        time.sleep(options.pause)

    if rank == 0:
        torch.save(model.state_dict(), Path(os.environ["SUNWARD_OUTPUT_DIR"], "weights.pt"))
        weights = [parameter.tolist() for parameter in model.parameters()]
        print(f"weights {hashlib.sha256(repr(weights).encode()).hexdigest()[:16]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
