"""Ollama's `/api/embed`, and the older `/api/embeddings`."""

import asyncio
import time

import numpy as np
from pydantic import BaseModel, Field, StrictBool

from mag.engine import Engine, ModelSpec
from mag.engine.scheduling.fair_share import Client
from mag.server.api.dialect import Strings
from mag.server.api.ollama import nanoseconds
from mag.server.api.pooling import embed
from mag.server.body import validate
from mag.server.errors import Json, to_json


class _Fields(BaseModel):
    truncate: StrictBool = False  # Ollama cuts by default, and nothing in its reply says so
    dimensions: int = 0  # 0: all


class _Batch(_Fields):
    input: Strings = Field(default_factory=list)


class _Single(_Fields):
    prompt: str = ""


class OllamaEmbed:
    """One request to `/api/embed`. One without `texts` only loads or unloads its model."""

    def __init__(self, body: Json) -> None:
        if isinstance(text := body.get("input"), str):
            body = body | {"input": [text] if text else []}
        batch = validate(_Batch, body)
        self._fields: _Fields = batch
        self.texts = batch.input

    async def answer(self, engine: Engine, model: ModelSpec, client: Client | None = None) -> str:
        """As JSON. Ollama's vectors have length 1, whatever the model's files say."""
        began = time.monotonic()
        vectors, tokens = await self._vectors(engine, model, client, normalise=True)
        total = nanoseconds(time.monotonic() - began)
        rest = to_json({"model": model.id, "total_duration": total, "prompt_eval_count": tokens})
        return f'{{"embeddings":[{",".join(vectors)}],{rest[1:]}'

    async def _vectors(
        self, engine: Engine, model: ModelSpec, client: Client | None, *, normalise: bool
    ) -> tuple[list[str], int]:
        """Each as JSON, and the count of tokens."""
        if not self.texts:
            return [], 0
        dimensions, truncate = self._fields.dimensions or None, self._fields.truncate
        result = await embed(
            engine, model.id, self.texts, dimensions=dimensions, truncate=truncate, client=client
        )

        def written() -> list[str]:
            rows = result.vectors
            if normalise:
                rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
            return [to_json(row.tolist()) for row in rows]  # one call would hold the GIL for long

        return await asyncio.to_thread(written), result.tokens


class OllamaEmbeddings(OllamaEmbed):
    """One request to `/api/embeddings`, for one vector as the model gives it."""

    def __init__(self, body: Json) -> None:
        self._fields = single = validate(_Single, body)
        self.texts = [single.prompt] if single.prompt else []

    async def answer(self, engine: Engine, model: ModelSpec, client: Client | None = None) -> str:
        vectors, _ = await self._vectors(engine, model, client, normalise=False)
        return f'{{"embedding":{vectors[0] if vectors else "[]"}}}'
