"""Tells who sent a request: by its key, or else by the account at the connection's other end."""

import hmac
from dataclasses import replace

from starlette.datastructures import Headers
from starlette.types import Scope

from mag.engine.person import Person
from mag.server.access.callers import Caller
from mag.server.access.keys import KEY_PATTERN, KEY_PREFIX, Keyring, Keys
from mag.server.errors import ApiError
from mag.server.options import NO_KEY, ServerOptions
from mag.system.accounts import own_uid
from mag.system.peers import peer_uid

_FORWARDING = ("forwarded", "x-forwarded-for", "x-real-ip")
_HOW = "send it as a Bearer token or as x-api-key"
_SHARED_SALT = "shared"  # nobody's own, so what was cached before sharing began stays private


class Identifier:
    """Makes each request's `Caller`. Its methods may block, for a few milliseconds."""

    def __init__(self, options: ServerOptions, keyring: Keyring) -> None:
        self.keyring = keyring
        self._api_key, self._share_cache = options.api_key, options.share_cache

    def identify(self, scope: Scope, *, page_listed: bool) -> Caller:
        """Raises a 401. `page_listed`: the request's `Origin` is in `--allowed-hosts`."""
        headers, keys = Headers(scope=scope), self.keyring.current()
        from_page = "origin" in headers or headers.get("sec-fetch-site", "none") != "none"
        strange_page = from_page and not page_listed  # any account can serve one to a browser
        person = self._by_key(headers, keys)
        if person is None:
            account = _account(scope, headers)
            if keys and (account or strange_page):
                raise ApiError(401, f"this server needs an API key: ask its owner, and {_HOW}")
            person = Person(id=account)
        refusal = None
        if person.name:
            refusal = f"this route is for mag's owner, and the key is {person.name}'s"
        elif person.id:
            fix = "ask from that account, or start mag with --api-key and send the key"
            refusal = f"this route is for the account that started mag: {fix}"
        elif strange_page:
            person = Person(id="page")
            refusal = "a web page may use this route only from a host in --allowed-hosts"
        salt = _SHARED_SALT if self._share_cache and person.id != "page" else person.id
        person = replace(person, in_team=keys is not None)
        return Caller(salt, refusal, person, sees_all=not (keys and refusal))

    def has_secret(self, header: str, value: str) -> bool:
        """Whether a person's key is anywhere in a header, or it is sent as the owner's key."""
        keys = self.keyring.current()
        if keys and any(keys.unreadable or keys.holder(key) for key in KEY_PATTERN.findall(value)):
            return True
        return self._is_owners(_credential(header, value), keys)

    def _by_key(self, headers: Headers, keys: Keys | None) -> Person | None:
        """`None` if the account decides. Beside a key of mag's, any other is the upstream's."""
        given = credentials(headers)
        if keys and (holders := {person for key in given if (person := keys.holder(key))}):
            if len(holders) > 1:
                raise ApiError(401, "the request has the API keys of two people: send only one")
            return holders.pop()
        if any(self._is_owners(key, keys) for key in given):
            return Person()
        meant = [key for key in given if key.startswith(KEY_PREFIX) or NO_KEY not in given]
        if keys and meant and keys.unreadable:
            raise ApiError(401, "mag cannot read its API keys: its owner's log has the cause")
        if (keys and meant) or self._owners_key(keys):
            raise ApiError(401, f"wrong or missing API key: {_HOW}")
        return None

    def _owners_key(self, keys: Keys | None) -> str | None:
        """The owner may have a person's key in `MAG_API_KEY`, which must not give control."""
        personal = keys and KEY_PATTERN.fullmatch(self._api_key or "")
        return None if personal else self._api_key

    def _is_owners(self, given: str, keys: Keys | None) -> bool:
        key = self._owners_key(keys)
        return bool(key and hmac.compare_digest(given.encode(), key.encode()))


def credentials(headers: Headers) -> list[str]:
    """What a request brings as keys."""
    return [key for header in headers.items() if (key := _credential(*header))]


def _credential(header: str, value: str) -> str:
    if header != "authorization" or not value:
        return value.strip() if header == "x-api-key" else ""
    scheme, _, token = value.partition(" ")
    # A key sent in the wrong way must not pass for no key. No key has a space, so this is wrong.
    return token.strip() if scheme.lower() == "bearer" else f"{scheme} {token}"


def _account(scope: Scope, headers: Headers) -> str:
    """Empty for the account that runs mag."""
    if any(name in headers for name in _FORWARDING):  # a proxy's account is not its users'
        return "proxied"
    client, server = scope.get("client"), scope.get("server")
    uid = peer_uid(tuple(client), tuple(server)) if client and server else None
    return "" if uid == own_uid() else "unknown" if uid is None else f"uid {uid}"
