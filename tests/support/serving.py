"""Talking to a real server in tests."""

import json
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

import anthropic
import httpx
import openai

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


def events(lines):
    """The data of each server-sent event."""
    for line in lines:
        if line.startswith("data: "):
            yield "[DONE]" if line == "data: [DONE]" else json.loads(line[6:])


def function(tool):
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


def anthropic_tool(tool):
    return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
