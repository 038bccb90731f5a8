"""Talking to a real server in tests."""

import json
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property

import anthropic
import httpx
import ollama
import openai

from mag.engine import Engine, EngineOptions
from mag.library.local import LocalModel, at_path
from mag.server import ServerOptions, ServerThread

HELLO = [{"role": "user", "content": "Hello."}]
ROUTES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "Hello."},
    "/v1/messages": {"messages": HELLO, "max_tokens": 100},
    "/v1/completions": {"prompt": "Hello."},
}


@dataclass
class Served:
    engine: object
    url: str
    stack: ExitStack

    @classmethod
    def start(cls, engine, stack, **options):
        server = stack.enter_context(ServerThread(engine, ServerOptions(port=0, **options)))
        return cls(engine, server.url, stack)

    @cached_property
    def http(self):
        client = httpx.Client(base_url=self.url, trust_env=False, verify=False, timeout=120)
        return self.stack.enter_context(client)

    @cached_property
    def openai(self):
        http = openai.DefaultHttpxClient(trust_env=False, verify=False)
        client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="k", max_retries=0, http_client=http
        )
        return self.stack.enter_context(client)

    @cached_property
    def anthropic(self):
        http = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
        client = anthropic.Anthropic(
            base_url=self.url, api_key="k", max_retries=0, http_client=http
        )
        return self.stack.enter_context(client)

    @cached_property
    def ollama(self):
        return self.stack.enter_context(ollama.Client(self.url, trust_env=False, verify=False))


def events(lines):
    """The data of each server-sent event."""
    for line in lines:
        if line.startswith("data: "):
            yield "[DONE]" if line == "data: [DONE]" else json.loads(line[6:])


def function(tool):
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


def anthropic_tool(tool):
    return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}


@contextmanager
def real_server(*paths, server=None, **options):
    """A real engine behind a real server. The first of `paths` is the default model."""
    with ExitStack() as stack:
        usual = {"device": "cpu", "tune": False, "disk": 0, "draft": "off", "sessions": 4}
        engine = stack.enter_context(Engine(EngineOptions(**usual | options)))
        for path in reversed(paths):
            engine.add_model(path if isinstance(path, LocalModel) else at_path(path))
        yield Served.start(engine, stack, **server or {})


def complete(server, prompt="Once upon a time", http=None, **fields):
    """The response to a greedy raw prompt."""
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 8} | fields
    return (http or server.http).post("/v1/completions", json=body)


def text_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["text"]


def cached_tokens(response):
    assert response.status_code == 200, response.text
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
