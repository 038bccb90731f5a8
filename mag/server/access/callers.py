"""Who sent a request. Reply text and control belong to mag's owner, and caches are not shared."""

import os
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import Scope

from mag.engine.person import Person
from mag.system.peers import peer_uid

_FORWARDING = ("forwarded", "x-forwarded-for", "x-real-ip")


@dataclass(frozen=True)
class Caller:
    """The sender of a request, as far as the system and the headers tell."""

    cache_salt: str = ""  # callers share cached prefixes only if it is equal. The owner's is empty
    refusal: str | None = None  # why the control routes are closed to it
    person: Person = field(default_factory=Person)


def identify(scope: Scope, *, has_key: bool, page_listed: bool) -> Caller:
    """`page_listed`: its `Origin` is in `--allowed-hosts`. It may block, for a few milliseconds."""
    headers = Headers(scope=scope)
    account = "" if has_key else _account(scope, headers)
    from_page = "origin" in headers or headers.get("sec-fetch-site", "none") != "none"
    if account:
        fix = "ask from that account, or start mag with --api-key and send the key"
        return Caller(account, f"this route is for the account that started mag: {fix}")
    if from_page and not page_listed:  # any account can serve a page to the owner's browser
        return Caller("page", "a web page may use this route only from a host in --allowed-hosts")
    return Caller()


def caller_of(scope: Scope) -> Caller:
    """Of a request that has passed the guards."""
    caller: Caller = scope["mag.caller"]
    return caller


def _account(scope: Scope, headers: Headers) -> str:
    """Empty for the account that runs mag."""
    if any(name in headers for name in _FORWARDING):  # a proxy's account is not its users'
        return "proxied"
    client, server = scope.get("client"), scope.get("server")
    uid = peer_uid(tuple(client), tuple(server)) if client and server else None
    return "" if uid == os.geteuid() else "unknown" if uid is None else f"uid {uid}"
