"""Each scheduler, set up on one node with eight GPUs, behind one interface."""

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


# Returns the job's id once the job is acknowledged.
Submit = Callable[[Job], str]


class System(ABC):
    name: str
    # The ways in, by what their users call them. The first is the usual one.
    ways: dict[str, Submit]
    # The pid of each process whose memory counts.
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
        """Runs /bin/true on one GPU this many times, and returns when the system says that all have ended."""

    def queue(self, jobs: int) -> None:
        """Submits this many different jobs, by the fastest way."""
        submit = list(self.ways.values())[-1]
        for number in range(jobs):
            submit(Job(f"true {number}"))
