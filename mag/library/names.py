"""Names of models on the hub, links to them, and what a mistyped name may have meant."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from urllib.parse import parse_qs, urlsplit

from mag.errors import MagError, quoted
from mag.library import catalog
from mag.library.ledger import is_inside
from mag.library.variants import Variant, choose

HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::([\w.-]{1,96}))?", re.ASCII)
_LINK = re.compile(
    r"[a-z][a-z0-9+.-]{0,15}://|(www\.)?(hf|huggingface)\.co(/|$)"
    r"|[\w.-]{1,253}\.(ai|cn|co|com|io|net|org)/[^/]+/",
    re.ASCII | re.IGNORECASE,
)
_HOSTS = ("hf.co", "huggingface.co")
_TAG = re.compile(r":([\w.-]{1,96})$", re.ASCII)
_REVISION = re.compile(r"\w[\w.+-]{0,95}(/\w[\w.+-]{0,95}){0,7}", re.ASCII)
_TOP_FILE = re.compile(r"[^/]*\.(?!gguf$)[a-z]{2,}")  # such as config.json or README.md
_LONGEST_LINK = 2048
_ALIKE = 0.75


@dataclass(frozen=True)
class HubName:
    """What a catalog id, `repo[:quant]` or a link says of a model."""

    repo: str
    quant: str | None = None
    revision: str | None = None  # a branch, a tag or a commit. With none, any that is here will do
    path: str = ""  # of a GGUF file, or of a folder of them

    def __str__(self) -> str:
        return f"{self.repo}:{self.quant}" if self.quant else self.repo

    @property
    def is_bare(self) -> bool:
        """Whether it leaves the format open, and so means safetensors if there are any."""
        return not (self.quant or self.path)

    def covers(self, file: str) -> bool:
        return not self.path or f"{file}/".startswith(f"{self.path}/")

    def pick(self, offered: Sequence[Variant]) -> Variant | None:
        return choose([each for each in offered if any(map(self.covers, each.files))], self.quant)


def parse(name: str) -> HubName | None:
    """`None` if it is no name on the hub. A link to anything but a model there is an error."""
    if is_link(name):
        return _from_link(name.strip())
    match = HUB_NAME.fullmatch(hub_name(name))
    if not match or (name.endswith((".gguf", ".safetensors")) and not match[2]):
        return None
    return HubName(match[1], match[2])


def is_link(name: str) -> bool:
    return bool(_LINK.match(name.strip()))


def shortened(name: str) -> str:
    """A link as its file or its repository, for a line of progress."""
    if is_link(name) and (link := parse(name)):
        return link.path.rpartition("/")[2] or str(link)
    return name


def hub_name(name: str) -> str:
    """A catalog id gives way to its repository. Any other name is left as it is."""
    if not (listed := catalog.lookup(name)):
        return name
    entry, quant = listed
    return f"{entry.repo}:{quant}" if quant else entry.repo


def _from_link(link: str) -> HubName:
    """A link is only read. The files come from `HF_ENDPOINT`, whichever host it names."""
    from huggingface_hub import constants, parse_hf_uri

    try:
        if len(link) > _LONGEST_LINK or not link.isprintable():
            raise ValueError("not a link")
        url = urlsplit(link if "://" in link else f"//{link}")
        host = (url.hostname or "").removeprefix("www.")
        if url.scheme != "hf" and host not in (*_HOSTS, urlsplit(constants.ENDPOINT).hostname):
            place = quoted(host) if host else f"a link that starts with {url.scheme}://"
            raise MagError(
                f"mag downloads only from Hugging Face, not from {place}: download the file "
                "yourself and give its path, or set HF_ENDPOINT if that is a mirror of the hub"
            )
        tag = _TAG.search(url.path)
        path = _TAG.sub("", url.path).rstrip("/").replace("/commit/", "/tree/", 1)
        start = f"hf://{url.netloc}" if url.scheme == "hf" else f"https://{host}"
        found = parse_hf_uri(start + path, constants.ENDPOINT)
        file = parse_qs(url.query).get("show_file_info", [found.path_in_repo])[0]
        if not (
            found.type == "model"
            and HUB_NAME.fullmatch(found.id)
            and _REVISION.fullmatch(found.revision or "main")
            and is_inside(file or "top")
        ):
            raise ValueError("not a model")
    except ValueError as error:
        shown = re.sub(r"(?<=//)[^/]*@|\?.*", "", link[:_LONGEST_LINK])  # either may hold a token
        raise MagError(
            f"{quoted(shown)} is not a link to a model: "
            "give one to its repository on Hugging Face, or to a file there"
        ) from error
    quant = tag[1] if tag else ""
    if quant.endswith(".gguf"):  # Ollama's tags also name a file, or are "latest"
        quant, file = "", quant
    file = "" if _TOP_FILE.fullmatch(file) else file
    return HubName(found.id, None if quant in ("", "latest") else quant, found.revision, file)


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Case and punctuation do not count, and a name may have left out its owner or its end."""
    spellings = {_plain(s): full for full in known for s in (full.rpartition("/")[2], full)}
    typed = _plain(name[:200])
    begun = sorted((s for s in spellings if len(typed) > 3 and s.startswith(typed)), key=len)
    close = begun or difflib.get_close_matches(typed, spellings, 1, _ALIKE)
    return spellings[close[0]] if close and spellings[close[0]] != name else None


def _plain(name: str) -> str:
    return re.sub(r"[-_. ]", "", name.lower())
