"""A stand-in for the engine whose model says what a test tells it to, within the constraint."""

import codecs
import threading
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

from mag.chat.format import common_length
from mag.engine import EngineOptions, Finished, Snapshot, Started, Token, Usage
from mag.engine.reporting.accounting import Accounting
from mag.library.matching import find_among
from tests.support.chat import THINKING_XML, chat_tokenizer, spell


@dataclass(eq=False)
class ScriptedModel:
    id: str
    context: int
    tokenizer: object
    path: Path = Path("/nowhere/mag-model.gguf")
    checkpoint: object = field(
        default_factory=lambda: SimpleNamespace(identity="scripted", architecture="", format="hf")
    )
    graph: object = None
    weight_bytes: int = 0
    quant: str = "F16"
    task: str = "generate"
    pooling: object = None
    pinned: bool = False
    sampling_defaults: dict = field(default_factory=dict)
    variants: tuple = ()

    def salted(self, cache_salt):
        return cache_salt

    @property
    def host(self):
        return self

    @property
    def vocabulary(self):
        return self.tokenizer.vocab_size

    def made_to(self, task):
        assert task == self.task
        return self


class ScriptedEngine:
    """`script` is the reply's text, or a function from the prompt's text to it."""

    def __init__(self, script="", *, template=THINKING_XML, context=32768):
        self.script = script
        self.served = ScriptedModel("mag-model", context, chat_tokenizer(template))
        self.options = EngineOptions(disk=0)
        self.snapshot = Snapshot(health="ok")
        self.accounting = Accounting()
        self.requests, self.commands = [], []
        self.prewarmed, self.has_prewarmed = [], threading.Event()
        self.refusal = None  # raised by `submit`
        self.failure = None  # ends each reply after its text
        self.may_speak = threading.Event()  # cleared, requests stay in prefill
        self.may_speak.set()
        self.submitted, self.cancelled = threading.Event(), threading.Event()
        self._cache = []

    def models(self, task=None):
        return [self.served] if self.served and task in (None, self.served.task) else []

    def model(self, name=None):
        return find_among(name, self.models()) if name else self.served

    def current(self, model):
        return model

    def advertised_context(self, model):
        return model.context

    def models_folder(self):
        return None

    def keep_loaded(self, model, seconds):
        self.commands.append(seconds)

    def command(self, command):
        self.commands.append(command)

    def prewarm(self, request):
        self.prewarmed.append(request)
        self._cache.append(list(request.prompt))
        self.has_prewarmed.set()

    def prompt_text(self, index=-1):
        return self.served.tokenizer.decode(self.requests[index].prompt)

    def submit_together(self, requests):
        return [self.submit(*pair) for pair in requests]

    def submit(self, request, sink):
        if self.refusal:
            raise self.refusal
        self.requests.append(request)
        cancel = threading.Event()
        threading.Thread(target=self._reply, args=(request, sink, cancel), daemon=True).start()
        self.submitted.set()
        return SimpleNamespace(cancel=cancel.set)

    def _reply(self, request, sink, cancel):
        tokenizer, prompt = self.served.tokenizer, list(request.prompt)
        cached = max((common_length(prompt[:-1], past) for past in self._cache), default=0)
        sink([Started(cached)])
        while not self.may_speak.wait(0.01):
            if cancel.is_set():
                self.cancelled.set()
                return sink([Finished("cancelled", Usage(len(prompt), cached, 0))])
        decoder, output = codecs.getincrementaldecoder("utf-8")("replace"), []
        reason, error = "error" if self.failure else "stop", self.failure
        try:
            text = self.script(tokenizer.decode(prompt)) if callable(self.script) else self.script
            for token in spell(tokenizer, text, request.constraint):
                if len(output) == request.max_tokens:
                    reason = "length"
                    break
                output.append(token)
                spelt = b"" if token in tokenizer.stop_ids else tokenizer.token_bytes(token)
                sink([Token(token, decoder.decode(spelt))])
        except ValueError as problem:
            reason, error = "error", str(problem)
        self._cache.append(prompt + output[:-1])
        return sink([Finished(reason, Usage(len(prompt), cached, len(output)), error=error)])
