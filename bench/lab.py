"""A folder and the processes that one measurement starts in it."""

import os
import select
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

Words = Sequence[str | int | Path]
PATIENCE_SECONDS = 120


def wait_until(what: str, holds: Callable[[], object], every: float = 0.02, most: float = 0) -> None:
    deadline = time.monotonic() + (most or PATIENCE_SECONDS)
    while not holds():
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
        self._tidying: list[Callable[[], object]] = []
        self._pipe = self.folder / "stamps"
        os.mkfifo(self._pipe)
        # Jobs may run as other users.
        self.folder.chmod(0o755)
        self._pipe.chmod(0o666)
        self._stamps = os.open(self._pipe, os.O_RDWR)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        for tidy in reversed(self._tidying):
            tidy()
        os.close(self._stamps)
        for log in sorted(self.folder.glob("*.log")) if failure else []:
            print(f"--- {log.name}", *log.read_text(errors="replace").splitlines()[-10:], sep="\n")
        shutil.rmtree(self.folder, ignore_errors=True)

    def on_exit(self, tidy: Callable[[], object]) -> None:
        """The last to be given is done first."""
        self._tidying.append(tidy)

    def write(self, name: str, text: str) -> Path:
        path = self.folder / name
        path.write_text(text)
        return path

    def start(self, name: str, words: Words, within: Path | None = None) -> int:
        """Starts a server that writes to NAME.log, and returns its pid."""
        with (self.folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(
                [str(word) for word in words],
                cwd=within or self.folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.on_exit(process.wait)
        self.on_exit(process.kill)
        return process.pid

    def run(self, words: Words, may_fail: bool = False) -> str:
        """Returns what a command prints, which is nothing if it fails and may."""
        done = subprocess.run(
            [str(word) for word in words],
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode and not may_fail:
            raise RuntimeError(f"{words[0]} failed: {done.stderr}")
        return "" if done.returncode else done.stdout.strip()

    @property
    def stamp(self) -> str:
        """A line of bash with which a job says what time it is."""
        return f"echo $EPOCHREALTIME >{self._pipe}"

    def next_stamp(self) -> float:
        if not select.select([self._stamps], [], [], PATIENCE_SECONDS)[0]:
            raise TimeoutError("gave up waiting for a job")
        line = b""
        while not line.endswith(b"\n"):
            line += os.read(self._stamps, 1)
        return float(line.replace(b",", b"."))

    def drop_stamps(self) -> None:
        while select.select([self._stamps], [], [], 0)[0]:
            self.next_stamp()
