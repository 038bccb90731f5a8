"""Clients that embed texts beside the agents, and know what vector each must get."""

import asyncio
import time

import httpx
import numpy as np

from soaking.agents import Agents
from soaking.models import EMBEDDER

ROUTES = "/v1/embeddings", "/api/embed"
ROUNDING = 0.05  # the distance between two unit vectors of one text


class Embedders:
    def __init__(self, agents: Agents) -> None:
        self.server, self.random = agents.server, agents.random
        self.texts = [agents.message("user", 1 + 3 * n)["content"] for n in range(24)]
        self.vectors: dict[str, np.ndarray] = {}
        self.largest_error = 0.0

    async def learn(self) -> None:
        """Each text alone."""
        for text in self.texts:
            (self.vectors[text],) = await self.embed(ROUTES[0], [text], 0)

    def nearest_two(self) -> float:
        """The error of a text that got another's vector is at least this."""
        every = list(self.vectors.values())
        return min(float(np.linalg.norm(a - b)) for i, a in enumerate(every) for b in every[:i])

    async def embed(self, route: str, texts: list[str], agent: int) -> list[np.ndarray]:
        server = self.server
        server.count["sent"] += 1
        body = {"model": EMBEDDER, "input": texts}
        try:
            response = await server.http.post(route, json=body, headers=server.key_of(agent))
        except httpx.HTTPError as error:
            server.check(False, f"a request was lost: {error!r}")
            return []
        server.count["whole" if response.is_success else "failed"] += 1
        server.check(response.is_success, f"an error: {response.text[:200]}")
        data = response.json()
        vectors = data.get("embeddings") or [each["embedding"] for each in data.get("data", ())]
        server.check(len(vectors) == len(texts), f"a reply was not whole, from {route}")
        server.count[route] += 1
        return [np.array(vector) for vector in vectors]

    async def keep_embedding(self, until: float) -> None:
        draw = self.random
        while time.monotonic() < until:
            texts = draw.choices(self.texts, k=draw.randint(1, 6))
            vectors = await self.embed(draw.choice(ROUTES), texts, draw.randrange(8))
            for text, vector in zip(texts, vectors, strict=False):
                error = float(np.linalg.norm(vector - self.vectors[text]))
                self.server.check(error < ROUNDING, "a text got another vector than when alone")
                self.largest_error = max(self.largest_error, error)
            await asyncio.sleep(draw.uniform(0, 2))
