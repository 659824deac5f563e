"""A common interface to the schedulers under test. Each is set up on one node with eight GPUs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from bench.lab import Lab

GPUS = 8


@dataclass(frozen=True)
class Job:
    script: str
    gpus: int = 1
    is_urgent: bool = False

    @property
    def command(self) -> list[str]:
        return ["/bin/bash", "-c", self.script]


# A function that submits a job, and returns its id when the scheduler has acknowledged it.
Submit = Callable[[Job], str]


class System(ABC):
    name: str
    # The ways to submit a job, by their usual names. The first is the most common one.
    submit_methods: dict[str, Submit]
    # The name and pid of each process whose memory is measured.
    servers: dict[str, int]
    preempts = True

    def __init__(self, lab: Lab) -> None:
        self.lab = lab

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def cancel(self, job: str) -> None: ...

    @abstractmethod
    def is_idle(self) -> bool: ...

    @abstractmethod
    def run_array(self, tasks: int) -> None:
        """Runs /bin/true `tasks` times on one GPU each, and waits until all are reported as ended."""

    def queue(self, jobs: int) -> None:
        """Submits `jobs` distinct jobs by the last of `submit_methods`, which must be the fastest."""
        submit = list(self.submit_methods.values())[-1]
        for number in range(jobs):
            submit(Job(f"true {number}"))
