"""Compares Sunward with other schedulers. Each measurement runs on a fresh installation."""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator

from bench import table
from bench.fleet import load
from bench.lab import Lab, resident_mib, wait_until
from bench.systems import GPUS, Job, Submit, System
from bench.systems.hyperqueue import HyperQueue
from bench.systems.nomad import Nomad
from bench.systems.slurm import Slurm
from bench.systems.sunward import Sunward

SYSTEMS: list[type[System]] = [Slurm, Nomad, HyperQueue, Sunward]
STARTS = 31
PREEMPTIONS = 9
QUEUED = 10_000
# The minimum durations over which rates are measured. Arrays need longer, because Slurm starts an array a
# second late, and HyperQueue reports its end a second late.
SECONDS = 4
ARRAY_SECONDS = 10

Figures = Iterator[tuple[str, str]]


def time_to_start(system: System, submit: Submit, gpus: int = 1, is_urgent: bool = False) -> float:
    """The milliseconds from just before the submit until the job itself reads the clock."""
    began = time.time()
    submit(Job(system.lab.stamp, gpus, is_urgent))
    return (system.lab.next_stamp() - began) * 1000


def take_every_gpu(system: System) -> str:
    job = next(iter(system.submit_methods.values()))(Job(f"{system.lab.stamp}; exec sleep 3600", GPUS))
    system.lab.next_stamp()
    return job


def starts(system: System) -> Figures:
    for method, submit in system.submit_methods.items():
        times = []
        for _ in range(STARTS):
            # A random delay keeps the submits out of phase with any scheduling period.
            time.sleep(random.uniform(0.05, 0.3))
            times.append(time_to_start(system, submit))
            wait_until("an idle node", system.is_idle)
        yield method, table.figure(statistics.median(times), "ms")


def throughput(system: System) -> Figures:
    """Runs ever larger arrays until one takes `ARRAY_SECONDS`, and reports that one's tasks per second."""
    for tasks in (100 * 3**step for step in itertools.count()):
        began = time.monotonic()
        system.run_array(tasks)
        if (took := time.monotonic() - began) >= ARRAY_SECONDS:
            yield f"array of {tasks:,}", table.figure(tasks / took)
            return


def acknowledgements(system: System) -> Figures:
    take_every_gpu(system)
    # Skip srun, which returns only when its job has ended.
    for method, submit in (item for item in system.submit_methods.items() if item[0] != "srun"):
        began = time.monotonic()
        count = 0
        while (took := time.monotonic() - began) < SECONDS:
            submit(Job(f"true {count}"))
            count += 1
        yield method, table.figure(count / took)
    if isinstance(system, Sunward):
        for clients, jobs in [(1, 10_000), (64, 100_000)]:
            rate = load("submit", system.fleet.client_file, "--clients", clients, "--jobs", jobs)[
                "per_second"
            ]
            yield f"{clients} in Rust", table.figure(rate)


def preemptions(system: System) -> Figures:
    for method, submit in system.submit_methods.items():
        if not system.preempts or method == "srun":
            continue
        times = []
        for _ in range(PREEMPTIONS):
            victim = take_every_gpu(system)
            time.sleep(random.uniform(0.5, 1.5))
            times.append(time_to_start(system, submit, GPUS, is_urgent=True))
            system.cancel(victim)
            wait_until("an idle node", system.is_idle)
            system.lab.drop_stamps()
        yield method, table.figure(statistics.median(times), "ms")


def memory(system: System) -> Figures:
    time.sleep(2)
    idle = {name: resident_mib(pid) for name, pid in system.servers.items()}
    take_every_gpu(system)
    system.queue(QUEUED)
    time.sleep(3)
    for name, pid in system.servers.items():
        yield name, f"{idle[name]:.0f} → {resident_mib(pid):.0f} MiB ({resident_mib(pid, 'RssAnon'):.0f})"


MEASUREMENTS: dict[str, Callable[[System], Figures]] = {
    "Submit to start, median": starts,
    "Trivial jobs a second": throughput,
    "Acknowledgements a second": acknowledgements,
    "Preempt to start, median": preemptions,
    "Resident, idle → 10,000 queued (without mapped files)": memory,
}


def compare(systems: list[type[System]]) -> None:
    def cell(kind: type[System], measure: Callable[[System], Figures]) -> str:
        with Lab() as lab:
            return "<br>".join(f"{what}: {figure}" for what, figure in measure(kind(lab)))

    def title(kind: type[System]) -> str:
        with Lab() as lab:
            return f"{kind.name} {kind(lab).version()}"

    table.heading("Beside its peers", "", *map(title, systems))
    for name, measure in MEASUREMENTS.items():
        table.row(name, *(cell(kind, measure) for kind in systems))
