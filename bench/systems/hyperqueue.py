import importlib.metadata
import signal
import sys
from pathlib import Path

import hyperqueue
from hyperqueue.cluster import LocalCluster, WorkerConfig
from hyperqueue.ffi.protocol import ResourceRequest

from bench.lab import Lab, wait_until
from bench.systems import GPUS, System


class HyperQueue(System):
    """HyperQueue, whose Python package has no command line, journal or preemption.

    Each CPU core is counted as one GPU.
    """

    name = "HyperQueue"
    preempts = False

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        argv = [sys.executable, "-m", __name__, str(lab.folder)]
        self.servers = {"server and worker": lab.start("hyperqueue", argv, cwd=Path.cwd())}
        wait_until("HyperQueue", (lab.folder / "ready").exists)
        self._client = hyperqueue.Client(str(lab.folder / "server"))
        self._unfinished: list[object] = []
        self.submit_methods = {"Python API": lambda job: self._submit([job.command], job.gpus)}

    def _submit(self, commands: list[list[str]], gpus: int) -> str:
        job = hyperqueue.Job()
        for command in commands:
            job.program(command, stdout=None, stderr=None, resources=ResourceRequest(cpus=gpus))
        submitted = self._client.submit(job)
        self._unfinished.append(submitted)
        return str(submitted.id)

    def version(self) -> str:
        return importlib.metadata.version("hyperqueue")

    def cancel(self, job: str) -> None:
        raise NotImplementedError("HyperQueue's Python API cannot cancel a job")

    def is_idle(self) -> bool:
        unfinished = self._unfinished
        self._unfinished = []
        return bool(self._client.wait_for_jobs(unfinished))

    def run_array(self, tasks: int) -> None:
        self._submit([["/bin/true"]] * tasks, gpus=1)
        self.is_idle()


def serve(folder: Path) -> None:
    (folder / "server").mkdir()
    with LocalCluster(str(folder / "server"), WorkerConfig(cores=GPUS)):
        (folder / "ready").touch()
        signal.pause()


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
