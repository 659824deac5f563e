"""Submits jobs, waits for them and reads their logs."""

import json
import math
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self, cast

from sunward import _login
from sunward._connection import Connection
from sunward._errors import SunwardError
from sunward._jobs import Job, LogPart, Status

__all__ = ["Client", "Job", "LogPart", "Status", "SunwardError"]

_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 0.5
_TRANSIENT_CODES = ("unavailable", "rate_limited")


class Client:
    """A connection to a region's API. Threads may share a client.

    `file` is the path of a client file. The default is the file that SUNWARD_CLIENT names, or else that of a
    running `sunward up`. Every call is idempotent, and is retried for up to `patience` seconds during an
    outage.
    """

    def __init__(self, file: str | os.PathLike[str] | None = None, *, patience: float = 15) -> None:
        self._connection = Connection(_login.read(Path(file) if file else _login.find()))
        self._patience = patience

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def submit(self, job: Job, *, key: str | None = None) -> str:
        """Submits a job, and returns its id once the region has stored it.

        Submitting again with the same `key` returns the same job, even from another process.
        """
        key = str(uuid.uuid4()) if key is None else key
        try:
            return str(self.call("job.submit", {"key": key, "job": job})["id"])
        except SunwardError as error:
            if error.code != "unavailable":
                raise
            hint = f"the job may have been accepted, so submit it again with the key {key!r}"
            raise SunwardError(error.code, f"{error}; {hint}", error.retry_after) from None

    def status(self, job: str) -> Status:
        return cast(Status, self.call("job.status", {"id": job}))

    def cancel(self, job: str) -> Status:
        return cast(Status, self.call("job.cancel", {"id": job}))

    def wait(self, job: str, *, timeout: float = math.inf) -> Status:
        """Waits for the job to end, and returns its final status, whether or not it succeeded.

        It keeps retrying during an outage, and raises TimeoutError after `timeout` seconds.
        """
        until = time.monotonic() + timeout
        pauses = _pauses()
        while True:
            try:
                status = cast(Status, self._call("job.status", {"id": job}, until))
            except SunwardError as error:
                if error.code not in _TRANSIENT_CODES:
                    raise
                raise TimeoutError(f"could not get the status of {job}: {error}") from None
            if status["terminal"]:
                return status
            if time.monotonic() >= until:
                raise TimeoutError(f"{job} has not ended: {status['reason']}")
            time.sleep(next(pauses))

    def logs(self, job: str, *, follow: bool = False) -> Iterator[LogPart]:
        """Yields the job's output so far.

        With `follow`, it keeps yielding new output, through moves and outages, until the job has ended.
        """
        cursor = None
        pauses = _pauses()
        while True:
            until = math.inf if follow else time.monotonic() + self._patience
            page = self._call("job.logs", {"id": job, "cursor": cursor}, until)
            yield from page["parts"]
            if page["done"] or not (page["more"] or follow):
                return
            cursor = page["cursor"]
            if page["parts"]:
                pauses = _pauses()
            if not page["more"]:
                time.sleep(next(pauses))

    def call(self, verb: str, request: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Sends any API request whose body and reply are JSON, such as `call("job.explain", {"id": job})`."""
        return self._call(verb, request or {}, time.monotonic() + self._patience)

    def _call(self, verb: str, request: Mapping[str, Any], until: float) -> dict[str, Any]:
        body = json.dumps(request, allow_nan=False, default=os.fspath).encode()
        pauses = _pauses()
        while True:
            try:
                return _read_reply(self._connection.request(verb, body))
            except SunwardError as error:
                if error.code not in _TRANSIENT_CODES or time.monotonic() >= until:
                    raise
                time.sleep(max(next(pauses), error.retry_after))


def _read_reply(body: bytes) -> dict[str, Any]:
    reply: dict[str, Any] = json.loads(body)
    if error := reply.get("error"):
        raise SunwardError(error["code"], error["message"], (error.get("retry_after_ms") or 0) / 1000)
    return reply


def _pauses() -> Iterator[float]:
    pause = _FIRST_PAUSE
    while True:
        yield pause
        pause = min(pause * 1.5, _LONGEST_PAUSE)
