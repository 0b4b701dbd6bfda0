"""Runs uvicorn in a thread, which leaves the main one to load the model and to take signals."""

import asyncio
import socket
import threading
from pathlib import Path
from typing import Self

import uvicorn

from runtime.server.app import create_app
from runtime.server.guard import Access
from runtime.server.service import Service

# Longer than clients keep an idle connection, so that none reuses one just as it closes.
_IDLE_SECONDS = 120


class _Server(uvicorn.Server):
    """uvicorn's own `force_exit` leaves connections open, and logs each as a failure."""

    dropping = False

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(super().shutdown(sockets))
        while not (await asyncio.wait([draining], timeout=0.05))[0]:
            for connection in list(self.server_state.connections) if self.dropping else ():
                connection.transport.abort()


class Runner:
    """Serves inside `with`; leaving it drops the requests that are left."""

    def __init__(
        self,
        service: Service,
        listener: socket.socket,
        access: Access,
        tls: tuple[Path, Path] | None = None,
    ) -> None:
        """`tls` is a certificate and its key."""
        config = uvicorn.Config(
            create_app(service, access),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
            ssl_certfile=tls[0] if tls else None,
            ssl_keyfile=tls[1] if tls else None,
        )
        try:
            config.load()
        except OSError as error:
            files = " and ".join(map(str, tls or ()))
            raise ValueError(f"cannot use {files} for HTTPS: {error.strerror}") from None
        self._server = _Server(config)
        self._listener = listener
        self._ended = threading.Event()  # a join that Ctrl-C interrupts cannot be repeated

    def __enter__(self) -> Self:
        threading.Thread(target=self._run, name="http", daemon=True).start()
        return self

    def drain(self) -> None:
        """Takes no more requests, and ends once those in progress have."""
        self._server.should_exit = True

    def wait(self) -> None:
        # Python runs a signal's handler only in this thread, even if another thread received it.
        while not self.ends_within(0.5):
            pass

    def ends_within(self, seconds: float) -> bool:
        return self._ended.wait(seconds)

    def __exit__(self, *_: object) -> None:
        self._server.should_exit = self._server.dropping = True
        self.wait()

    def _run(self) -> None:
        try:
            self._server.run([self._listener])
        finally:
            self._ended.set()
