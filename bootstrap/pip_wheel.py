"""pip for a Python that has none. Its wheel runs as it is, and comes from the user's own index."""

from __future__ import annotations

import base64
import hashlib
import html
import re
import ssl
import sys
from pathlib import Path
from urllib.parse import unquote, urldefrag, urljoin, urlsplit
from urllib.request import Request, url2pathname, urlopen

from bootstrap import sources

NAME = "pip-25.0.1-py3-none-any.whl"  # the last that runs on Python 3.8
SHA256 = "c46efd13b6aa8279f33f2864459c8ce587ea6a1a59ee20de055868d8f7688f7f"
_SECONDS = 60


def fetch(folder: Path) -> list[str]:
    """Saves the wheel there, and returns the command that runs it."""
    settings, index = sources.pip_settings(), sources.main_index()
    indexes = [index, *settings.get("extra-index-url", "").split()] if index else []
    places = settings.get("find-links", "").split() + [f"{i.rstrip('/')}/pip/" for i in indexes]
    problem = f"no index has {NAME}"
    for place in places:
        try:
            wheel = _from(place, settings.get("cert"))
        except OSError as error:
            problem = f"{urlsplit(place).hostname or place}: {getattr(error, 'reason', error)}"
            continue
        if wheel and hashlib.sha256(wheel).hexdigest() == SHA256:
            (folder / NAME).write_bytes(wheel)
            return [sys.executable, str(folder / NAME / "pip")]
        problem = f"{NAME} has another checksum than pip's own" if wheel else problem
    raise OSError(problem)


def _from(place: str, certificates: str | None) -> bytes | None:
    """`place` is a folder, or a page of links."""
    if not place.startswith(("http:", "https:")):
        folder = url2pathname(urlsplit(place).path) if place.startswith("file:") else place
        path = Path(folder, NAME).expanduser()
        return path.read_bytes() if path.is_file() else None
    page, address = _get(place, place, certificates)
    links = re.findall(r"""href=["']([^"']+)""", page.decode(errors="replace"))
    for link in (urldefrag(urljoin(address, html.unescape(link))).url for link in links):
        if urlsplit(link).path.endswith(f"/{NAME}"):
            return _get(link, place, certificates)[0]
    return None


def _get(url: str, index: str, certificates: str | None) -> tuple[bytes, str]:
    """The content, and where it was in the end. An index's password goes to its own host only."""
    parts, own = urlsplit(url), urlsplit(index)
    (login, _, own_host), host = own.netloc.rpartition("@"), parts.netloc.rpartition("@")[2]
    request = Request(parts._replace(netloc=host).geturl(), headers={"Accept": "text/html"})
    if login and (parts.scheme, host) == (own.scheme, own_host):
        secret = base64.b64encode(unquote(login if ":" in login else f"{login}:").encode())
        request.add_unredirected_header("Authorization", f"Basic {secret.decode()}")
    context = ssl.create_default_context(cafile=certificates)
    with urlopen(request, timeout=_SECONDS, context=context) as response:
        return response.read(), response.url
