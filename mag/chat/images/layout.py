"""Takes images through a chat template, and lays their tokens out in the prompt.

The template writes a placeholder token for each image. No text from outside can become one, so the
placeholders in its output are the images, in order.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from mag.chat.conversation import IMAGE_MARK
from mag.chat.images.reader import SeenImages
from mag.chat.templates.sandbox import TemplateError
from mag.chat.templates.template import Segment, Template
from mag.engine.request import PromptImage, PromptImages

_PARTED = re.compile(f"({IMAGE_MARK.pattern})")


class ImageLayout:
    """The images of one prompt, on their way from the template's input to tokens."""

    def __init__(self, seen: SeenImages, template: Template, roles: Sequence[str]) -> None:
        """`roles` are those in whose messages the template itself shows images."""
        self._seen, self._template, self._roles = seen, template, roles
        self._images: list[PromptImage] = []  # in the prompt's order
        self._runs: list[list[tuple[int, int]]] = []  # each one's, as segments: first and count

    def in_messages(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return list(map(self._message, messages)) if self._seen.by_mark else messages

    def expanded(self, segments: list[Segment]) -> list[Segment]:
        if not (self._images and (encoder := self._seen.encoder)):
            return segments
        placeholder, token = self._own(encoder.placeholder)[0], encoder.token
        if (shown := segments.count(placeholder)) != len(self._images):
            raise TemplateError(f"it shows {shown} of the {len(self._images)} images")
        result: list[Segment] = []
        for segment in segments:
            if segment != placeholder:
                result.append(segment)
                continue
            parts = encoder.layout(self._images[len(self._runs)].size)
            self._runs.append([])
            for part in parts:
                if isinstance(part, int):
                    self._runs[-1].append((len(result), part))
                result += [token] * part if isinstance(part, int) else self._own(part)
        return result

    def placed(self, offsets: Sequence[int]) -> PromptImages | None:
        """`offsets` are those of the expanded segments, in tokens."""
        if not (self._images and self._seen.encoder):
            return None
        images = (
            replace(image, runs=tuple((offsets[first], count) for first, count in runs))
            for image, runs in zip(self._images, self._runs, strict=True)
        )
        return PromptImages(self._seen.encoder, tuple(images))

    def _own(self, text: str) -> list[Segment]:
        return self._template.segments(self._template.own(text))

    def _message(self, message: dict[str, Any]) -> dict[str, Any]:
        assert self._seen.encoder
        pieces = _PARTED.split(message["content"])
        if len(pieces) == 1:
            return message
        self._images += [self._seen.by_mark[mark] for mark in pieces[1::2]]
        if message["role"] in self._roles:
            return message | {"content": list(_parts(pieces))}
        inline = self._template.own(self._seen.encoder.inline)
        return message | {"content": inline.join(pieces[::2])}


def _parts(pieces: Sequence[str]) -> Iterator[dict[str, str]]:
    for index, piece in enumerate(pieces):
        if index % 2:
            yield {"type": "image"}
        elif piece:
            yield {"type": "text", "text": piece}
