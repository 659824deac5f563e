"""Lets a job be stopped and moved without losing work.

It needs only Python, so it can also be copied beside a script. Outside Sunward the script runs as well,
and saves in `./checkpoint` when it is signalled.
"""

import enum
import os
import signal
import threading
import time
from pathlib import Path

__all__ = ["Watch", "Wish", "commit", "folder", "spare_worker"]


class Wish(enum.IntEnum):
    """Processes of one job hear of it at different moments. They agree by taking the least of theirs."""

    GO_ON = 0
    SAVE = 1
    SAVE_AND_STOP = 2


class Watch:
    """Takes over the job's `signal`. Make it in the main thread, and ask it after each step."""

    def __init__(self, stop_signal: signal.Signals = signal.SIGTERM) -> None:
        self._is_signalled = False
        self._wanted = os.environ.get("SUNWARD_CHECKPOINT_WANTED")
        signal.signal(stop_signal, self._note_signal)

    def _note_signal(self, *_: object) -> None:
        self._is_signalled = True

    def wish(self) -> Wish:
        if self._is_signalled:
            return Wish.SAVE_AND_STOP
        return Wish.SAVE if self._wanted and os.path.exists(self._wanted) else Wish.GO_ON


def folder() -> Path:
    """Where to save. It holds what was last committed."""
    path = Path(os.environ.get("SUNWARD_CHECKPOINT_DIR", "checkpoint"))
    path.mkdir(exist_ok=True)
    return path


def commit() -> None:
    """Has the folder kept as it is now, and returns when it may be changed again.

    Of several processes, only the first on the first node calls this, while the others wait for it.
    """
    if ready := os.environ.get("SUNWARD_CHECKPOINT_READY"):
        Path(ready).touch()
        while os.path.exists(ready):
            time.sleep(0.02)


def spare_worker(_worker_id: int) -> None:
    """A `worker_init_fn` for PyTorch's DataLoader, after which a worker takes SIGTERM from its parent alone.

    Every process of a job is signalled, and a worker that died of it would fail the step before the save.
    """
    parent = os.getppid()

    def listen() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            continue
        os._exit(0)

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=listen, daemon=True).start()
