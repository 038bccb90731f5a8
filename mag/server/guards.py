"""Who may talk to the server. These checks come before any other work.

A web page can make a browser send requests to a loopback port, also under a name of its own
that it has pointed there. `Origin` and `Host` give both away.
"""

import hmac
import ipaddress
import re
import socket
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from mag.server.errors import ApiError, error_response
from mag.server.options import ServerOptions


class Guards:
    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app, self._key = app, options.api_key
        listed = {_name_in(entry) for entry in options.allowed_hosts} - {""}
        own = socket.gethostname().lower()
        short = own.partition(".")[0]
        self._names = {"localhost", own, short, f"{short}.local", options.host.lower(), *listed}
        self._keyed: ASGIApp = self._check_key
        if listed:  # only pages from listed hosts may also read the answers
            self._keyed = CORSMiddleware(
                self._check_key,
                allow_origin_regex=rf"[\w-]+://\[?({'|'.join(map(re.escape, listed))})\]?(:\d+)?",
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        for header in ("Host", "Origin"):
            for value in headers.getlist(header):
                if not self._is_ours(_name_in(value)):
                    mend = "list its name in --allowed-hosts"
                    error = ApiError(403, f"{header} {value[:100]!r} is not allowed: {mend}")
                    return await error_response(scope, error)(scope, receive, send)
        return await self._keyed(scope, receive, send)

    async def _check_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._key and scope["path"] != "/health":
            headers = Headers(scope=scope)
            if not any(is_key(name, value, self._key) for name, value in headers.items()):
                message = "wrong or missing API key: send it as a Bearer token or as x-api-key"
                return await error_response(scope, ApiError(401, message))(scope, receive, send)
        return await self._app(scope, receive, send)

    def _is_ours(self, name: str) -> bool:
        if name in self._names:
            return True
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return name in _full_names()
        # Asked each time, since a laptop's addresses change.
        interfaces = psutil.net_if_addrs().values()
        own = {entry.address.partition("%")[0] for entries in interfaces for entry in entries}
        return address.is_loopback or str(address) in own


def is_key(header: str, value: str, key: str) -> bool:
    if header == "authorization":
        scheme, _, value = value.partition(" ")
        if scheme.lower() != "bearer":
            return False
    elif header != "x-api-key":
        return False
    return hmac.compare_digest(value.strip().encode("latin-1"), key.encode())


def _name_in(place: str) -> str:
    """The host's name in `name`, `name:port` or a URL; "" if there is none."""
    if "@" in place:
        return ""
    try:
        return (urlsplit(place if "://" in place else f"//{place}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def _full_names() -> set[str]:
    """This machine's name under its search domains. Asking DNS could stall every stream."""
    try:
        lines = [line.split() for line in Path("/etc/resolv.conf").read_text().lower().split("\n")]
    except (OSError, ValueError):
        return set()
    short = socket.gethostname().lower().partition(".")[0]
    domains = (d for line in lines if line[:1] in (["search"], ["domain"]) for d in line[1:])
    return {f"{short}.{domain.rstrip('.')}" for domain in domains}
