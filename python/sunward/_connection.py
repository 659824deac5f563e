"""A blocking NATS connection.

Its event loop runs on a separate thread, so that it works both in plain scripts and in notebooks.
"""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

import nats
from nats.aio.client import Client as Nats

from sunward._errors import SunwardError
from sunward._login import Login

REQUEST_SECONDS = 8

T = TypeVar("T")


def _is_refusal(error: Exception) -> bool:
    """Whether the server refused the login. nats-py has no exception type for this."""
    return "authorization violation" in str(error).lower()


class Connection:
    """A connection that opens on first use, and reopens after an outage."""

    def __init__(self, login: Login) -> None:
        self._login = login
        self._nats: Nats | None = None
        self._connecting = asyncio.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="sunward", daemon=True)
        self._thread.start()

    def request(self, verb: str, body: bytes) -> bytes:
        if self._loop.is_closed():
            raise RuntimeError("this client is closed")
        return self._run(self._request(verb, body))

    def close(self) -> None:
        if self._loop.is_closed():
            return
        if self._nats:
            self._run(self._nats.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    async def _request(self, verb: str, body: bytes) -> bytes:
        servers = ", ".join(self._login.urls)
        try:
            connected = await self._connected()
            reply = await connected.request(f"{self._login.subject_prefix}.{verb}", body, REQUEST_SECONDS)
            return reply.data
        except nats.errors.MaxPayloadError:
            raise SunwardError(
                "invalid_request", "the request is too large; put long text in a file"
            ) from None
        except nats.errors.NoRespondersError:
            raise SunwardError("unavailable", f"the region behind {servers} is not running") from None
        except (TimeoutError, nats.errors.Error, OSError) as error:
            if _is_refusal(error):
                raise SunwardError("bad_login", f"{servers} refused the login; ask an operator") from None
            raise SunwardError(
                "unavailable", f"no answer from {servers}: {str(error) or 'timeout'}"
            ) from None

    async def _connected(self) -> Nats:
        """Returns the open connection, or opens one.

        A refused login is tried a second time, because a NATS server that reloads its configuration refuses
        every client that has not finished logging in.
        """
        async with self._connecting:
            if not (self._nats and self._nats.is_connected):
                try:
                    self._nats = await self._connect()
                except nats.errors.Error as error:
                    if not _is_refusal(error):
                        raise
                    self._nats = await self._connect()
            return self._nats

    async def _connect(self) -> Nats:
        async def ignore_error(_: Exception) -> None:
            """Suppresses nats-py's logging, because the affected request raises the error anyway."""

        return await nats.connect(
            self._login.urls, allow_reconnect=False, error_cb=ignore_error, **self._login.options
        )
