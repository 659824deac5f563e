"""Saves three files slowly on each rank, forever. At startup it reports the files that it found to the test."""

import os
import random
import time
from pathlib import Path

RANKS, RANK = int(os.environ["PET_NNODES"]), int(os.environ["NODE_RANK"])
NAMES = ["weights", "optimizer", "meta"]
desk = Path(os.environ["TEST"], f"{os.environ['SUNWARD_JOB_ID']}-{os.environ['SUNWARD_ATTEMPT']}")
draw = random.Random(f"{desk.name} {RANK}")


def meet(point):
    Path(f"{desk}.{point}.{RANK}").touch()
    while not all(Path(f"{desk}.{point}.{rank}").exists() for rank in range(RANKS)):
        time.sleep(0.01)


paths = [Path(f"{name}-rank{rank}") for rank in range(RANKS) for name in NAMES]
found = [path.read_text() if path.exists() else "" for path in paths]
step = int(found[0].split()[0]) if found[0] else 0
is_whole = all(text == (f"{step} begins\n{step} ends\n" if step else "") for text in found)
with open(f"{desk}.started.{RANK}", "w") as witness:
    witness.write(f"{os.getpid()} {os.getppid()} {step if is_whole else f'torn {found}'}\n")

with open("train.log", "a", buffering=1) as log:
    while True:
        step += 1
        time.sleep(0.25 + draw.uniform(0, 0.1) * RANK)
        for name in NAMES:
            with open(f"{name}-rank{RANK}", "w", buffering=1) as file:
                file.write(f"{step} begins\n")
                time.sleep(draw.uniform(0, 0.08))
                file.write(f"{step} ends\n")
            log.write(f"wrote {name} of step {step}\n")
            time.sleep(draw.uniform(0, 0.08))
        meet(step)
