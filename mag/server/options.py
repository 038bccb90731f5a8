"""The server's settings."""

from dataclasses import dataclass, field

NO_KEY = "mag-needs-no-key"  # for agents that insist on a key. It counts as none


@dataclass(frozen=True)
class ServerOptions:
    """Where the server listens, and whom it lets in."""

    host: str = "127.0.0.1"
    port: int = 10100  # 0: any free one
    api_key: str | None = field(default=None, repr=False)
    upstream: str | None = None  # where to relay requests for models that mag lacks
    allowed_hosts: tuple[str, ...] = ()  # further names for `Host` and `Origin`
    response_store: int = 1 << 30  # bytes of disk for stored responses; 0: none is stored
    history: int = 90  # days for which requests are kept, without their text; 0: none is
    share_cache: bool = False  # callers get cache hits and drafts from each other's text
    keep_alive: float = 5.0  # seconds of silence in a stream before an event that says nothing


def local_url(host: str, port: int) -> str:
    """Where a client on this machine finds a server that listens there."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
