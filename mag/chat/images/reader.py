"""Decides for each image of a conversation whether the model sees it, or a note in its place."""

import hashlib
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from mag.chat.conversation import IMAGE_MARK, Attachment, Conversation
from mag.chat.images import decoding
from mag.chat.images.decoding import UnreadableImageError
from mag.engine import InvalidRequestError
from mag.engine.request import PromptImage
from mag.models.vision import NoVisionError, Size, VisionEncoder

MAX_IMAGES, MAX_REQUEST_PIXELS = 256, 1_000_000_000
_REMEMBERED = 4096  # images, of which an agent sends the same ones again in every turn
_STRIP = 256  # rows that are hashed at once
_DECODERS = threading.Semaphore(2)  # a small file can hold many pixels, and so take much memory
_JOINED = re.compile(rf"(\n?)({IMAGE_MARK.pattern})(\n?)")


@dataclass(frozen=True)
class SeenImages:
    """The images that the model will see, by their marks."""

    encoder: VisionEncoder | None = None
    by_mark: Mapping[str, PromptImage] = field(default_factory=dict)


class ImageReader:
    """One model's. It looks for the vision encoder at the first image. Any thread may use it."""

    def __init__(self, find_encoder: Callable[[], VisionEncoder] | None = None) -> None:
        self._find, self._lock = find_encoder, threading.Lock()
        self._encoder: VisionEncoder | None = None
        self._known: OrderedDict[str, tuple[Size, bytes]] = OrderedDict()  # by mark

    def encoder(self) -> VisionEncoder:
        """An `mmproj` file may come or change while its model is served."""
        if not self._find:
            raise NoVisionError("this model reads only text")
        if not self._encoder or self._encoder.tower.checkpoint.changed():
            self._encoder = self._find()
        return self._encoder

    def read(self, conversation: Conversation) -> tuple[Conversation, SeenImages]:
        """What the model cannot see is refused if the user is asking about it, and else a note.

        A client sends its history again for good, so a refusal there would end the conversation.
        """
        if not (attachments := conversation.images):
            return conversation, SeenImages()
        try:
            encoder = self.encoder()
        except NoVisionError as error:
            for each in attachments.values():
                _unless_asked(each, f"{error}, and cannot read the image in the last message")
            notes = dict.fromkeys(attachments, "this model reads only text")
            return _with_notes(conversation, notes), SeenImages()
        self._check_limits(conversation)
        seen, notes = {}, {}
        for mark, each in attachments.items():
            try:
                size, digest = self._identified(mark, each.source)
            except UnreadableImageError as error:
                _unless_asked(each, f"the image in the last message {error}")
                notes[mark] = f"it {error}"
            else:
                seen[mark] = PromptImage(digest, size, partial(decoding.decoded, each.source))
        return _with_notes(conversation, notes), SeenImages(encoder, seen)

    def _check_limits(self, conversation: Conversation) -> None:
        """From headers alone."""
        count = sum(len(IMAGE_MARK.findall(message.text)) for message in conversation.messages)
        if count > MAX_IMAGES:
            raise InvalidRequestError(f"a request takes at most {MAX_IMAGES} images, not {count}")
        pixels = 0
        for mark, each in conversation.images.items():
            if not each.source or decoding.is_address(each.source):
                problem = "mag fetches no URL or file: send the image as a data URL or in base64"
                raise InvalidRequestError(f"{each.param}: {problem}", each.param)
            try:
                known = self._known.get(mark)
                width, height = known[0] if known else decoding.opened(each.source).size
            except UnreadableImageError:
                continue
            pixels += width * height
        if pixels > MAX_REQUEST_PIXELS:
            raise InvalidRequestError(
                f"the images have {pixels:,} pixels, but a request takes {MAX_REQUEST_PIXELS:,}"
            )

    def _identified(self, mark: str, source: str) -> tuple[Size, bytes]:
        """The digest is of its pixels, so a picture is the same in any lossless format."""
        if not (known := self._known.get(mark)):
            with _DECODERS:
                known = _identity(source)
        with self._lock:
            self._known[mark] = known
            self._known.move_to_end(mark)
            if len(self._known) > _REMEMBERED:
                self._known.popitem(last=False)
        return known


def _identity(source: str) -> tuple[Size, bytes]:
    image = decoding.decoded(source)
    (width, height), digest = image.size, hashlib.sha256(repr(image.size).encode())
    for top in range(0, height, _STRIP):
        digest.update(image.crop((0, top, width, min(top + _STRIP, height))).tobytes())
    return Size(width, height), digest.digest()


def _unless_asked(attachment: Attachment, problem: str) -> None:
    if attachment.asked:
        message = f"{attachment.param}: {problem}: send the message without it"
        raise InvalidRequestError(message, attachment.param)


def _with_notes(conversation: Conversation, reasons: Mapping[str, str]) -> Conversation:
    """An image that the model sees loses the line breaks that joined it to other parts."""

    def replaced(found: re.Match[str]) -> str:
        before, mark, after = found.groups()
        return f"{before}[image omitted: {reasons[mark]}]{after}" if mark in reasons else mark

    messages = (replace(m, text=_JOINED.sub(replaced, m.text)) for m in conversation.messages)
    return replace(conversation, messages=tuple(messages))
