"""The sandbox of one measurement: a temporary folder, and the processes that are started in it."""

import os
import select
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

Argv = Sequence[str | int | Path]
TIMEOUT_SECONDS = 120


def wait_until(what: str, condition: Callable[[], object], every: float = 0.02, timeout: float = 0) -> None:
    deadline = time.monotonic() + (timeout or TIMEOUT_SECONDS)
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(every)


def resident_mib(pid: int, field: str = "VmRSS") -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def files_in(folder: Path) -> list[os.stat_result]:
    found = []
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                found.append(os.lstat(Path(parent, name)))
            except FileNotFoundError:
                continue
    return found


class Lab:
    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp())
        self.environment = dict(os.environ)
        self._cleanups: list[Callable[[], object]] = []
        self._pipe = self.folder / "stamps"
        os.mkfifo(self._pipe)
        # Jobs may run as other users, and must be able to write to the pipe.
        self.folder.chmod(0o755)
        self._pipe.chmod(0o666)
        self._stamps = os.open(self._pipe, os.O_RDWR)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        for cleanup in reversed(self._cleanups):
            cleanup()
        os.close(self._stamps)
        for log in sorted(self.folder.glob("*.log")) if failure else []:
            print(f"--- {log.name}", *log.read_text(errors="replace").splitlines()[-10:], sep="\n")
        shutil.rmtree(self.folder, ignore_errors=True)

    def on_exit(self, cleanup: Callable[[], object]) -> None:
        """Registers a clean-up action. Actions run in reverse order of registration."""
        self._cleanups.append(cleanup)

    def write(self, name: str, text: str) -> Path:
        path = self.folder / name
        path.write_text(text)
        return path

    def start(self, name: str, argv: Argv, cwd: Path | None = None) -> int:
        """Starts a server that writes to NAME.log, and returns its pid."""
        with (self.folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(
                [str(word) for word in argv],
                cwd=cwd or self.folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.on_exit(process.wait)
        self.on_exit(process.kill)
        return process.pid

    def run(self, argv: Argv, may_fail: bool = False) -> str:
        """Runs a command and returns its output. With `may_fail`, a failure returns an empty string."""
        done = subprocess.run(
            [str(word) for word in argv],
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode and not may_fail:
            raise RuntimeError(f"{argv[0]} failed: {done.stderr}")
        return "" if done.returncode else done.stdout.strip()

    @property
    def stamp(self) -> str:
        """A bash command with which a job writes the current time to the pipe that `next_stamp` reads."""
        return f"echo $EPOCHREALTIME >{self._pipe}"

    def next_stamp(self) -> float:
        if not select.select([self._stamps], [], [], TIMEOUT_SECONDS)[0]:
            raise TimeoutError("gave up waiting for a job")
        line = b""
        while not line.endswith(b"\n"):
            line += os.read(self._stamps, 1)
        return float(line.replace(b",", b"."))

    def drop_stamps(self) -> None:
        while select.select([self._stamps], [], [], 0)[0]:
            self.next_stamp()
