"""`/v1/rerank`, as Cohere and Jina have it."""

import secrets
from typing import Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from mag.engine import Engine
from mag.engine.scheduling.fair_share import Client
from mag.server.api.embeddings import Truncating
from mag.server.api.pooling import Ranking, client_behind, rerank, while_connected
from mag.server.body import read_object, validate
from mag.server.errors import ApiError, Json, json_response


class RerankRequest(Truncating):
    """The body. A document is a string, or an object with a `text`."""

    query: str
    documents: list[Any]
    top_n: int = Field(0, ge=0)  # 0 is all
    return_documents: bool = True
    max_tokens_per_doc: int | None = Field(None, ge=1)
    instruction: str | None = None
    rank_fields: list[str] = Field(["text"], max_length=1)

    @property
    def texts(self) -> list[str]:
        key = next(iter(self.rank_fields), "text")
        texts = [each.get(key) if isinstance(each, dict) else each for each in self.documents]
        for number, text in enumerate(texts):
            if not isinstance(text, str):
                problem = f"documents.{number}: give a string, or an object with one as {key!r}"
                raise ApiError(400, problem, "documents")
        return texts  # type: ignore[return-value]

    async def answer(self, engine: Engine, client: Client | None = None) -> Ranking:
        ranking = await rerank(
            engine,
            self.model,
            self.query,
            self.texts,
            truncate=self.cut,
            document_tokens=self.max_tokens_per_doc,
            instruction=self.instruction,
            client=client,
        )
        return Ranking(ranking.model, ranking.results[: self.top_n or None], ranking.tokens)


async def reranked(request: Request) -> Response:
    asked = validate(RerankRequest, await read_object(request))
    work = asked.answer(request.app.state.service.engine, client_behind(request))
    ranking = await while_connected(request, work)
    texts, results = asked.texts, list[Json]()
    for each in ranking.results:
        results.append({"index": each.index, "relevance_score": each.score})
        if asked.return_documents:
            results[-1]["document"] = {"text": texts[each.index]}
    usage = {"prompt_tokens": ranking.tokens, "total_tokens": ranking.tokens}
    head = {"id": f"rerank-{secrets.token_hex(12)}", "object": "list", "model": ranking.model}
    return json_response(head | {"results": results, "usage": usage})


# Cohere's second client asks under /v2, and those made for vLLM or llama.cpp may ask at the root.
routes = [Route(f"{at}/rerank", reranked, methods=["POST"]) for at in ("/v1", "/v2", "")]
