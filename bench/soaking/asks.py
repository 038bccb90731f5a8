"""A request in any of the APIs, made so that its reply shows whose it is."""

import base64
import functools
import io
import json
import random
import string
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

Json = dict[str, Any]
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
COMPLETIONS, INFILL = RAW = "/v1/completions", "/infill"
OLLAMA_CHAT, OLLAMA_GENERATE = OLLAMA = "/api/chat", "/api/generate"
ROUTES = {CHAT: 4, RESPONSES: 2, MESSAGES: 2} | dict.fromkeys(RAW + OLLAMA, 0.5)  # with weights
LETTERS = string.ascii_letters + string.digits + "+-"  # two for each agent
MARKS = "!#$%&()*,./:;=?@^_|~"  # for one more, whose replies seldom repeat themselves


@functools.cache
def picture(number: int) -> str:
    """A PNG file in base64, of a few coloured squares."""
    draw = random.Random(number)
    squares = Image.frombytes("RGB", (3, 3), draw.randbytes(27))
    size = draw.randrange(64, 96), draw.randrange(64, 96)
    squares.resize(size, Image.Resampling.NEAREST).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


@dataclass(frozen=True)
class Ask:
    agent: int
    model: str
    route: str
    messages: list[Json]  # each may have the number of an `image`
    max_tokens: int
    stream: bool = False
    seed: int | None = None  # None: greedy
    password: str = ""  # the only string that its schema allows. Ollama's API has no bias
    stop: str = ""

    @property
    def letters(self) -> str:
        return LETTERS[2 * self.agent : 2 * self.agent + 2] or MARKS

    @property
    def scored(self) -> bool:
        return self.route == CHAT and self.seed is None

    def body(self) -> Json:
        body = {"model": self.model, "stream": self.stream}
        sampling = {"temperature": 0 if self.seed is None else 2, "top_p": 1, "seed": self.seed}
        messages, schema = [*map(self._message, self.messages)], {"const": self.password}
        text = "\n".join(message["content"] for message in self.messages)
        if self.route in OLLAMA:
            body |= {"messages": messages} if self.route == OLLAMA_CHAT else {"prompt": text}
            return body | {"format": schema, "options": sampling | {"num_predict": self.max_tokens}}
        bias = {ord(letter): 100 for letter in self.letters} | dict.fromkeys(b" \t\r\n", -100)
        body |= sampling | {"logit_bias": bias}
        if self.route == INFILL:
            body |= {"input_prefix": text, "input_suffix": ".", "n_predict": self.max_tokens}
            return body
        form = {"type": "json_schema" if self.password else "text", "schema": schema}
        if self.route == RESPONSES:
            body |= {"input": messages, "max_output_tokens": self.max_tokens}
            return body | {"text": {"format": form}}
        body |= {"prompt": text} if self.route == COMPLETIONS else {"messages": messages}
        body |= {"max_tokens": self.max_tokens}
        if self.route == MESSAGES:
            return body | {"stop_sequences": [self.stop], "output_config": {"format": form}}
        body |= {"stop": self.stop, "response_format": form | {"json_schema": {"schema": schema}}}
        body |= {"logprobs": True} if self.scored else {}
        return body | {"stream_options": {"include_usage": True}}

    def _message(self, message: Json) -> Json:
        if "image" not in message:
            return message
        data, text = picture(message["image"]), {"type": "text", "text": message["content"]}
        url = f"data:image/png;base64,{data}"
        if self.route in OLLAMA:
            return {"role": "user", "content": message["content"], "images": [data]}
        if self.route == RESPONSES:
            parts = [{"type": "input_image", "image_url": url}, text | {"type": "input_text"}]
        elif self.route == MESSAGES:
            source = {"type": "base64", "media_type": "image/png", "data": data}
            parts = [{"type": "image", "source": source}, text]
        else:
            parts = [{"type": "image_url", "image_url": {"url": url}}, text]
        return {"role": "user", "content": parts}


@dataclass
class Answer:
    status: int = 0
    id: str = ""
    text: str = ""
    model: str = ""
    finish: str = ""
    error: str = ""
    tokens: int = 0
    cached: int = 0  # from Chat Completions only
    logprobs: list[float] = field(default_factory=list)

    def read(self, route: str, data: Json) -> None:
        """A whole reply or one event."""
        if route in OLLAMA:
            self.text += data.get("response") or data.get("message", {}).get("content", "")
            self.finish, self.tokens = data.get("done_reason", ""), data.get("eval_count", 0)
        elif route == INFILL:
            self.text += data.get("content", "")
            self.finish, self.tokens = data.get("stop_type", ""), data.get("tokens_predicted", 0)
        else:
            data = self._read_v1(data)
        self.model, self.id = data.get("model", self.model), data.get("id", self.id)
        error = data.get("error") or self.error
        self.error = error if isinstance(error, str) else error["message"]

    def _read_v1(self, data: Json) -> Json:
        """Gives the object that an event is about."""
        delta = data.get("delta") or {}
        self.text += delta if isinstance(delta, str) else delta.get("text", "")
        if data.get("object") == "response":
            self.text = "".join(p["text"] for item in data["output"] for p in item["content"])
        data = data.get("response") or data.get("message") or data
        self.text += "".join(block["text"] for block in data.get("content", ()))
        ends = [data.get("status"), data.get("stop_reason")]
        ends += [delta.get("stop_reason")] if isinstance(delta, dict) else []
        for choice in data.get("choices", ()):
            message = choice.get("message") or choice.get("delta") or {}
            self.text += choice.get("text") or message.get("content") or ""
            self.logprobs += [t["logprob"] for t in (choice["logprobs"] or {}).get("content", ())]
            ends.append(choice["finish_reason"])
        self.finish = next((end for end in ends if end not in (None, "in_progress")), self.finish)
        usage = data.get("usage") or {}
        self.tokens = usage.get("completion_tokens", usage.get("output_tokens", self.tokens))
        self.cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", self.cached)
        return data

    def is_whole(self, ask: Ask) -> bool:
        if ask.password:
            return self.text.strip() == json.dumps(ask.password)
        if self.finish in ("length", "max_tokens", "incomplete", "limit"):
            return len(self.text) == self.tokens == ask.max_tokens
        return bool(self.finish and ask.stop) and len(self.text + ask.stop) == self.tokens

    def is_own(self, ask: Ask) -> bool:
        """Of a part of a reply too."""
        fits = json.dumps(ask.password).startswith(self.text.strip())
        fits = fits if ask.password else not self.text.strip(ask.letters)
        return fits and self.model in ("", ask.model)
