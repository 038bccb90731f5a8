"""Runs the server on a thread of its own."""

import errno
import ipaddress
import socket
import threading
from collections.abc import Sequence
from typing import Self

import uvicorn
from starlette.applications import Starlette
from starlette.routing import Route

from mag.engine import Engine
from mag.errors import MagError, cause_of
from mag.server.app import create_app
from mag.server.options import ServerOptions, local_url
from mag.system import sockets

_UNREAD_SECONDS = 600  # after which a connection with unread bytes goes; a close waits for them


class AppThread:
    """uvicorn with an app that has a `keyring` and a `service`, from `start` until `stop`."""

    def __init__(self, app: Starlette, options: ServerOptions) -> None:
        self._app, self.options, self.port = app, options, options.port
        self._server = uvicorn.Server(
            uvicorn.Config(
                self._app,
                log_config=None,
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                ws="none",
                timeout_keep_alive=75,  # above clients' own, so that it is they who close
                timeout_graceful_shutdown=2,
            )
        )
        self._thread: threading.Thread | None = None

    @property
    def url(self) -> str:
        """Where a client on this machine finds the server, without `/v1`."""
        return local_url(self.options.host, self.port)

    def start(self) -> None:
        """Listens before it returns."""
        has_keys = self._app.state.keyring.current() is not None
        listener = _listen(self.options, keyed=has_keys or bool(self.options.api_key))
        self.port = listener.getsockname()[1]
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="mag-server", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        """End running replies with an error, and wait for the thread."""
        if self._thread:
            self._app.state.service.cancel_all()
            self._server.should_exit = True
            self._thread.join()
            self._thread = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


class ServerThread(AppThread):
    """uvicorn with mag's routes over an engine."""

    def __init__(
        self, engine: Engine, options: ServerOptions | None = None, more: Sequence[Route] = ()
    ) -> None:
        options = options or ServerOptions()
        super().__init__(create_app(engine, options, more), options)


def _listen(options: ServerOptions, *, keyed: bool) -> socket.socket:
    host, port = options.host, options.port
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not keyed and not ipaddress.ip_address(address[0]).is_loopback:
            fix = "add --api-key, or give each person one with `mag keys add NAME`"
            raise MagError(f"other machines can reach {host}, so it needs a key: {fix}")
        return sockets.listen(address, family, _UNREAD_SECONDS)
    except (OSError, OverflowError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise MagError(f"port {port} is in use: choose another with --port") from None
        raise MagError(f"cannot listen on {host}, port {port}: {cause_of(error)}") from None
