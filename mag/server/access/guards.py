"""Who may talk to the server. These checks come before any other work.

A web page can make a browser send requests to a loopback port, also under a name of its own
that it has pointed there. `Origin` and `Host` give both away. The control routes, under /mag, show
replies' text and steer the engine, so they are the owner's alone.
"""

import asyncio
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

from mag.server.access.callers import identify
from mag.server.errors import ApiError, error_response
from mag.server.options import ServerOptions


class Guards:
    """Middleware that refuses a request, or else notes its `Caller` in the scope."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app, self._key = app, options.api_key
        listed = {_name_in(entry) for entry in options.allowed_hosts} - {""}
        self._pages = {_site_in(entry) for entry in options.allowed_hosts if _name_in(entry)}
        own = socket.gethostname().lower()
        short = own.partition(".")[0]
        self._names = {"localhost", own, short, f"{short}.local", options.host.lower(), *listed}
        self._keyed: ASGIApp = self._check_caller
        if listed:  # only pages from listed hosts may also read the answers
            self._keyed = CORSMiddleware(
                self._check_caller,
                allow_origin_regex=rf"[\w-]+://\[?({'|'.join(map(re.escape, listed))})\]?(:\d+)?",
                allow_methods=["GET", "POST", "DELETE"],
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

    async def _check_caller(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/health":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        if self._key and not any(is_key(*header, self._key) for header in headers.items()):
            message = "wrong or missing API key: send it as a Bearer token or as x-api-key"
            return await error_response(scope, ApiError(401, message))(scope, receive, send)
        name, port = _site_in(headers.get("origin", ""))
        listed = not self._pages.isdisjoint([(name, port), (name, None)])
        caller = scope["mag.caller"] = await asyncio.to_thread(
            identify, scope, has_key=bool(self._key), page_listed=listed
        )
        if caller.refusal and scope["path"].startswith("/mag/"):
            return await error_response(scope, ApiError(403, caller.refusal))(scope, receive, send)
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


def _site_in(place: str) -> tuple[str, str | None]:
    """The name, and the port if there is one."""
    port = re.search(r":(\d+)/?$", place)
    return _name_in(place), port and port[1]


def _full_names() -> set[str]:
    """This machine's name under its search domains. Asking DNS could stall every stream."""
    try:
        lines = [line.split() for line in Path("/etc/resolv.conf").read_text().lower().split("\n")]
    except (OSError, ValueError):
        return set()
    short = socket.gethostname().lower().partition(".")[0]
    domains = (d for line in lines if line[:1] in (["search"], ["domain"]) for d in line[1:])
    return {f"{short}.{domain.rstrip('.')}" for domain in domains}
