"""Trains a small neural network. It saves every few steps, and resumes from its last save if there is one.

The script needs only Python, and contains no Sunward code. The checkpoint holds everything that the next step
depends on, so the final weights are identical however often the run is interrupted.
"""

import argparse
import hashlib
import json
import math
import random
import time
from dataclasses import asdict, dataclass
from pathlib import Path

HIDDEN = 16
BATCH = 16
LEARNING_RATE = 0.05
SAVE_EVERY = 10


@dataclass
class Model:
    """A network with one hidden layer, which learns to approximate a sine wave."""

    step: int
    slopes: list[float]
    offsets: list[float]
    gains: list[float]

    @classmethod
    def untrained(cls) -> "Model":
        draw = random.Random(0)
        slopes, offsets, gains = ([draw.uniform(-1, 1) for _ in range(HIDDEN)] for _ in range(3))
        return cls(0, slopes, offsets, gains)

    def train_one_step(self) -> float:
        # Seed with the step, so that a resumed run draws the same batches as an uninterrupted one.
        draw = random.Random(self.step)
        loss = 0.0
        for _ in range(BATCH):
            x = draw.uniform(-3, 3)
            hidden = [math.tanh(slope * x + offset) for slope, offset in zip(self.slopes, self.offsets)]
            error = sum(gain * unit for gain, unit in zip(self.gains, hidden)) - math.sin(x)
            loss += error * error / BATCH
            for i, unit in enumerate(hidden):
                change = LEARNING_RATE / BATCH * error
                inner = change * self.gains[i] * (1 - unit * unit)
                self.gains[i] -= change * unit
                self.slopes[i] -= inner * x
                self.offsets[i] -= inner
        self.step += 1
        return loss

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--pause", type=float, default=0.05, help="seconds to sleep after each step")
    options = parser.parse_args()

    checkpoint = Path("checkpoint.json")
    model = Model(**json.loads(checkpoint.read_text())) if checkpoint.exists() else Model.untrained()
    print(f"{'resuming' if model.step else 'starting'} at step {model.step}")

    while model.step < options.steps:
        loss = model.train_one_step()
        if model.step % 100 == 0:
            print(f"step {model.step}: loss {loss:.5f}")
        if model.step % SAVE_EVERY == 0:
            model.save(checkpoint)
        time.sleep(options.pause)

    weights = Path("weights.json")
    model.save(weights)
    print(f"weights {hashlib.sha256(weights.read_bytes()).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
