"""OpenAI's `/v1/embeddings`."""

import asyncio
import base64
import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from mag.engine import Engine
from mag.engine.scheduling.fair_share import Client
from mag.server.api.pooling import Embeddings, client_behind, embed, while_connected
from mag.server.body import read_object, validate
from mag.server.errors import ApiError, Json, to_json


class Truncating(BaseModel):
    """The fields by which a request lets its inputs be cut: Ollama's and Jina's, and vLLM's."""

    model_config = ConfigDict(strict=True)

    model: str = ""
    truncate: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # -1 is the model's limit

    @property
    def cut(self) -> bool | int:
        tokens = self.truncate_prompt_tokens
        return self.truncate if tokens is None else tokens == -1 or tokens


class EmbeddingRequest(Truncating):
    """The body. Other fields, such as `user`, change nothing."""

    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None

    @property
    def inputs(self) -> list[str] | list[list[int]]:
        given = self.input
        kinds = set(map(type, given)) if isinstance(given, list) else None
        if isinstance(given, str) or kinds == {int}:
            return [given]
        if kinds not in (set(), {str}, {list}):
            problem = "input: give a string, a list of token ids, or a list of either kind"
            raise ApiError(400, problem, "input")
        return list(given)

    async def answer(self, engine: Engine, client: Client | None = None) -> Embeddings:
        return await embed(
            engine,
            self.model,
            self.inputs,
            dimensions=self.dimensions,
            truncate=self.cut,
            prompt_name=self.prompt_name,
            client=client,
        )


async def embeddings(request: Request) -> Response:
    asked = validate(EmbeddingRequest, await read_object(request))
    work = asked.answer(request.app.state.service.engine, client_behind(request))
    result = await while_connected(request, work)
    body = await asyncio.to_thread(_written, result, asked.encoding_format)
    return Response(body, media_type="application/json")


def _written(result: Embeddings, encoding: str) -> str:
    """A vector at a time: one call for all would keep the GIL from the engine's thread."""
    entries = []
    for index, vector in enumerate(result.vectors.astype("<f4")):
        numbers = vector.tolist() if encoding == "float" else base64.b64encode(vector).decode()
        entries.append(to_json({"object": "embedding", "index": index, "embedding": numbers}))
    usage: Json = {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
    rest = f'"model":{json.dumps(result.model)},"usage":{to_json(usage)}'
    return f'{{"object":"list","data":[{",".join(entries)}],{rest}}}'


routes = [Route("/v1/embeddings", embeddings, methods=["POST"])]
