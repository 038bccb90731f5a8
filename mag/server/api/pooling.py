"""Embedding and reranking in no API's words: which model answers, and the results."""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np
import numpy.typing as npt
from starlette.requests import ClientDisconnect, Request

from mag.engine import Engine, ModelSpec
from mag.engine.errors import ModelFaultError
from mag.engine.pooling.inputs import Packed, embedding_inputs, reranking_inputs
from mag.engine.scheduling.fair_share import Client
from mag.engine.spec import TASK_NOUNS
from mag.errors import MagError
from mag.server.access.callers import caller_of
from mag.server.errors import ApiError
from mag.server.routing import named_model, unknown_name
from mag.server.sessions import agent_name

T = TypeVar("T")

# Limits on tokens cannot bound the work: spaces, or one endless word, give almost none.
MAX_CHARACTERS, MAX_REQUEST_CHARACTERS = 1 << 20, 16 << 20


@dataclass(frozen=True)
class Embeddings:
    """A vector for each input."""

    model: str
    vectors: npt.NDArray[np.float32]  # [inputs, dimensions]
    tokens: int


@dataclass(frozen=True)
class Ranked:
    """A document's place in the request, and its relevance from 0 to 1."""

    index: int
    score: float


@dataclass(frozen=True)
class Ranking:
    """Every document, the most relevant first."""

    model: str
    results: list[Ranked]
    tokens: int


def pooling_model(engine: Engine, name: str, task: Literal["embed", "rerank"]) -> ModelSpec:
    """A foreign name, such as a cloud model's, means the one model that is served for the task."""
    if name and (served := named_model(engine, name)):
        return served.made_to(task)
    if not (models := engine.models(task)):
        problem = f"this server has no {TASK_NOUNS[task]}: start it with one, as `mag serve A B`"
        raise ApiError(400, problem, "model")
    if name and len(models) > 1:
        raise unknown_name(engine, name)
    return engine.current(models[0])


def client_behind(request: Request) -> Client:
    return Client(caller_of(request.scope).person, agent_name(request.headers))


async def embed(
    engine: Engine,
    name: str,
    inputs: Sequence[str] | Sequence[Sequence[int]],
    *,
    dimensions: int | None = None,
    truncate: bool | int = False,
    prompt_name: str | None = None,
    client: Client | None = None,
) -> Embeddings:
    """`truncate` cuts inputs to the model's limit, or to so many tokens. It may be cancelled."""
    model = await asyncio.to_thread(pooling_model, engine, name, "embed")
    assert model.pooling
    _check_lengths(inputs, "input")
    width = model.graph.logits.width
    if dimensions is not None and not 1 <= dimensions <= width:
        raise ApiError(400, f"dimensions: {model.id} gives 1 to {width}", "dimensions")
    packed = await asyncio.to_thread(
        embedding_inputs, model, inputs, truncate=truncate, prompt_name=prompt_name
    )
    vectors = (await _run(engine, client, model, packed))[:, :dimensions].copy()
    if model.pooling.normalised:
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return Embeddings(model.id, vectors, sum(map(len, packed)))


async def rerank(
    engine: Engine,
    name: str,
    query: str,
    documents: Sequence[str],
    *,
    truncate: bool | int = False,
    document_tokens: int | None = None,
    instruction: str | None = None,
    client: Client | None = None,
) -> Ranking:
    """A score is the sigmoid of the model's logit. Ties keep the documents' order."""
    model = await asyncio.to_thread(pooling_model, engine, name, "rerank")
    _check_lengths([query], "query")
    _check_lengths([instruction], "instruction")
    _check_lengths(documents, "documents")
    packed = await asyncio.to_thread(
        reranking_inputs,
        *(model, query, documents),
        truncate=truncate,
        document_tokens=document_tokens,
        instruction=instruction,
    )
    logits = (await _run(engine, client, model, packed))[:, 0].astype(np.float64)
    scores = np.exp(-np.logaddexp(0, -logits))
    results = [Ranked(int(i), float(scores[i])) for i in np.argsort(-logits, kind="stable")]
    return Ranking(model.id, results, sum(map(len, packed)))


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """A client that hangs up cancels the work. The request's body must have been read."""

    async def hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    task, watch = asyncio.ensure_future(work), asyncio.create_task(hang_up())
    try:
        await asyncio.wait([task, watch], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        watch.cancel()


def _check_lengths(inputs: Sequence[object], param: str) -> None:
    lengths = [len(each) for each in inputs if isinstance(each, str)]
    if max(lengths, default=0) > MAX_CHARACTERS or sum(lengths) > MAX_REQUEST_CHARACTERS:
        most = f"{MAX_CHARACTERS:,} characters in a text, and {MAX_REQUEST_CHARACTERS:,} in all"
        raise ApiError(400, f"{param}: at most {most}: split it", param)


async def _run(
    engine: Engine, client: Client | None, model: ModelSpec, packed: list[Packed]
) -> npt.NDArray[np.float32]:
    future = engine.pool(model, packed, client)
    try:
        return await asyncio.wrap_future(future)
    except ModelFaultError as error:
        raise ApiError(500, str(error)).from_engine() from error
    except MagError as error:
        raise ApiError.of(error).from_engine() from error
