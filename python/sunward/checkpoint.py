"""Helpers that let a job be stopped and moved without losing work.

This module uses only the standard library, so it can also be copied next to a script. A script that uses it
still runs outside Sunward, where it saves to `./checkpoint` when it is signalled.
"""

import enum
import os
import signal
import threading
import time
from pathlib import Path

__all__ = ["Watch", "Wish", "commit", "folder", "spare_worker"]


class Wish(enum.IntEnum):
    """What Sunward is asking the job to do.

    The processes of one job see a request at different moments. To agree on one, they take the minimum of
    their values.
    """

    GO_ON = 0
    SAVE = 1
    SAVE_AND_STOP = 2


class Watch:
    """Watches for the job's stop signal, and for prompts to save.

    It replaces the handler of `stop_signal`, so create it in the main thread. Call `wish` after each step.
    """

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
    """Returns the folder to save in. When the job resumes, it contains the last committed checkpoint."""
    path = Path(os.environ.get("SUNWARD_CHECKPOINT_DIR", "checkpoint"))
    path.mkdir(exist_ok=True)
    return path


def commit() -> None:
    """Asks Sunward to commit the job's files, and waits until they may be changed again.

    In a job with several processes, only the first process on the first node calls this function. The others
    must wait until it returns.
    """
    if ready := os.environ.get("SUNWARD_CHECKPOINT_READY"):
        Path(ready).touch()
        while os.path.exists(ready):
            time.sleep(0.02)


def spare_worker(_worker_id: int) -> None:
    """A `worker_init_fn` for PyTorch's DataLoader that makes a worker obey SIGTERM only from its parent.

    Sunward signals every process of a job. A worker that died of the signal would fail the current step
    before the job could save.
    """
    parent = os.getppid()

    def listen() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            continue
        os._exit(0)

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=listen, daemon=True).start()
