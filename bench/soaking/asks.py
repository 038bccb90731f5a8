"""A request in any of the three APIs, made so that its reply shows whose it is."""

import json
import string
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]
CHAT, RESPONSES, MESSAGES = ROUTES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
LETTERS = string.ascii_letters + string.digits + "+-"


@dataclass(frozen=True)
class Ask:
    agent: int
    model: str
    route: str
    messages: list[Json]
    max_tokens: int
    stream: bool = False
    seed: int | None = None  # None: greedy
    password: str = ""  # the only string that its schema allows
    stop: str = ""

    @property
    def letters(self) -> str:
        return LETTERS[2 * self.agent : 2 * self.agent + 2]

    @property
    def scored(self) -> bool:
        return self.route == CHAT and self.seed is None

    def body(self) -> Json:
        bias = {ord(letter): 100 for letter in self.letters} | dict.fromkeys(b" \t\r\n", -100)
        body = {"model": self.model, "stream": self.stream, "logit_bias": bias, "seed": self.seed}
        body |= {"temperature": 0 if self.seed is None else 2, "top_p": 1}
        schema = {"schema": {"const": self.password}}
        form = {"type": "json_schema" if self.password else "text", **schema}
        if self.route == RESPONSES:
            body |= {"input": self.messages, "max_output_tokens": self.max_tokens}
            return body | {"text": {"format": form}}
        body |= {"messages": self.messages, "max_tokens": self.max_tokens}
        if self.route == MESSAGES:
            return body | {"stop_sequences": [self.stop], "output_config": {"format": form}}
        body |= {"stop": self.stop, "response_format": form | {"json_schema": schema}}
        return body | {"logprobs": self.scored, "stream_options": {"include_usage": True}}


@dataclass
class Answer:
    status: int = 0
    text: str = ""
    model: str = ""
    finish: str = ""
    error: str = ""
    tokens: int = 0
    logprobs: list[float] = field(default_factory=list)

    def read(self, data: Json) -> None:
        """A whole reply or one event, of any of the APIs."""
        delta = data.get("delta") or {}
        self.text += delta if isinstance(delta, str) else delta.get("text", "")
        if data.get("object") == "response":
            self.text = "".join(p["text"] for item in data["output"] for p in item["content"])
        data = data.get("response") or data.get("message") or data
        self.text += "".join(block["text"] for block in data.get("content", ()))
        ends = [data.get("status"), data.get("stop_reason")]
        ends += [delta.get("stop_reason")] if isinstance(delta, dict) else []
        for choice in data.get("choices", ()):
            self.text += (choice.get("message") or choice["delta"]).get("content") or ""
            self.logprobs += [t["logprob"] for t in (choice["logprobs"] or {}).get("content", ())]
            ends.append(choice["finish_reason"])
        self.finish = next((end for end in ends if end not in (None, "in_progress")), self.finish)
        self.model = data.get("model", self.model)
        self.error = (data.get("error") or {}).get("message", self.error)
        usage = data.get("usage") or {}
        self.tokens = usage.get("completion_tokens", usage.get("output_tokens", self.tokens))

    def is_whole(self, ask: Ask) -> bool:
        if ask.password:
            return self.text == json.dumps(ask.password)
        if self.finish in ("length", "max_tokens", "incomplete"):
            return len(self.text) == self.tokens == ask.max_tokens
        return bool(self.finish and ask.stop) and len(self.text + ask.stop) == self.tokens

    def is_own(self, ask: Ask) -> bool:
        """Of a part of a reply too."""
        fits = json.dumps(ask.password).startswith(self.text)
        fits = fits if ask.password else not self.text.strip(ask.letters)
        return fits and self.model in ("", ask.model)
