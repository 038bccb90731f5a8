"""Who may talk to the server. These checks come before any other work.

A web page can make a browser send requests to a loopback port, also under a name of its own
that it has pointed there. `Origin` and `Host` give both away. The control routes, under /mag, show
replies' text and steer the engine, so they are the owner's alone unless they are listed here.
"""

import asyncio
import ipaddress
import re
import socket
from urllib.parse import urlsplit

import psutil
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from mag.server.access.callers import Caller
from mag.server.access.identity import Identifier
from mag.server.access.revocation import Revocation
from mag.server.errors import ApiError, error_response
from mag.server.options import ServerOptions
from mag.system.host import ROOT

# Open to the holders of keys. Each must keep to the caller's own work, as by `Caller.view`.
PERSONAL_ROUTES = ("/mag/status", "/mag/commands", "/mag/usage")


class Guards:
    """Middleware that refuses a request, or else notes its `Caller` in the scope."""

    def __init__(self, app: ASGIApp, options: ServerOptions, identifier: Identifier) -> None:
        self._app, self._identifier = app, identifier
        self._revocable = Revocation(app, identifier.keyring)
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
        name, port = _site_in(headers.get("origin", ""))
        listed = not self._pages.isdisjoint([(name, port), (name, None)])
        try:
            caller = await asyncio.to_thread(self._identifier.identify, scope, page_listed=listed)
            scope["mag.caller"] = caller
            _check_route(scope["path"], caller)
        except ApiError as error:
            return await error_response(scope, error)(scope, receive, send)
        return await (self._revocable if caller.person.name else self._app)(scope, receive, send)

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


def _check_route(path: str, caller: Caller) -> None:
    personal = caller.person.name and path in PERSONAL_ROUTES
    if caller.refusal and path.startswith("/mag/") and not personal:
        raise ApiError(403, caller.refusal)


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
        text = (ROOT / "etc/resolv.conf").read_text(encoding="utf-8")
    except (OSError, ValueError):
        return set()
    lines = [line.split() for line in text.lower().split("\n")]
    short = socket.gethostname().lower().partition(".")[0]
    domains = (d for line in lines if line[:1] in (["search"], ["domain"]) for d in line[1:])
    return {f"{short}.{domain.rstrip('.')}" for domain in domains}
