"""Each model's chat format, with what it remembers for each cache salt."""

import copy
import hashlib
import logging
import threading
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary, WeakSet

from mag import paths
from mag.chat import ChatFormat
from mag.chat.encoding.tokens import Encoder
from mag.chat.images.reader import ImageReader
from mag.engine import ModelSpec
from mag.models.vision import find_encoder
from mag.system.memory import trim_heap

log = logging.getLogger(__name__)


class ChatFormats:
    """Remembered tokens and images are caches too, so each cache salt has its own.

    Any thread may use this.
    """

    def __init__(self, *, save: bool) -> None:
        """`save` keeps the tokens of past replies on disk, for the prefixes that are there."""
        self._save = save
        self.in_use: WeakSet[ModelSpec] = WeakSet()  # since they were last put away
        self._by_salt: WeakKeyDictionary[ModelSpec, dict[str, ChatFormat]] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def of(self, served: ModelSpec, salt: str) -> ChatFormat:
        host, salt = served.host, served.salted(salt)
        self.in_use.add(host)
        if chat := self._by_salt.get(host, {}).get(salt):
            return chat
        with self._lock:
            chats = self._by_salt.setdefault(host, {})
            if salt not in chats:
                chats[salt] = self._new(host, salt, next(iter(chats.values()), None))
            return chats[salt]

    def prepare(self, host: ModelSpec) -> None:
        """Index the vocabulary, or the first request would wait for that."""
        _ = self.of(host, "").grammars.vocabulary

    def put_away(self, host: ModelSpec) -> None:
        """Free the tokens that are remembered for a model."""
        self.in_use.discard(host)
        try:
            for chat in list(self._by_salt.get(host, {}).values()):
                chat.encoder.put_away()
        except OSError as error:
            log.warning("the tokens of past replies were not saved: %s", error)
        trim_heap()

    def close(self) -> None:
        for host in list(self._by_salt):
            self.put_away(host)

    def _new(self, host: ModelSpec, salt: str, sibling: ChatFormat | None) -> ChatFormat:
        """The template, the vocabulary's index and the vision encoder are one for all salts."""
        if sibling:
            chat = copy.copy(sibling)
            chat.images = ImageReader(sibling.images.encoder)
        else:
            chat = ChatFormat(host.tokenizer, partial(find_encoder, host.checkpoint, host.graph))
        chat.encoder = Encoder(host.tokenizer, _replies_file(host, salt) if self._save else None)
        return chat


def _replies_file(host: ModelSpec, salt: str) -> Path:
    name = hashlib.sha256(f"{host.checkpoint.identity}{salt}".encode()).hexdigest()[:32]
    return paths.cache_dir() / "replies" / f"{name}.npz"
