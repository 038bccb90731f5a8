"""What mag's own HTTP clients of a server have in common."""

from typing import Any

from mag.errors import MagError
from mag.version import USER_AGENT


def client_options(url: str, api_key: str | None) -> dict[str, Any]:
    """For an httpx client.

    It takes no proxy from the environment. One cannot reach this machine's loopback, and in a
    benchmark its delays would count as the server's.
    """
    key = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    return {"base_url": url, "headers": {"User-Agent": USER_AGENT, **key}, "trust_env": False}


def key_refused(url: str, api_key: str | None) -> MagError:
    """The error for a 401."""
    problem = "does not accept this key: check" if api_key else "wants a key: give"
    return MagError(f"the server at {url} {problem} --api-key or MAG_API_KEY")
