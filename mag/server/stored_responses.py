"""The Responses API's stored state: what a request refers to, saving its reply, and the routes."""

import asyncio
import logging
from typing import Annotated, Literal

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response

from mag.database import StorageError  # (ruff check --fix sorts it)
from mag.formats.files import quoted
from mag.server.access.callers import caller_of
from mag.server.api.content import string
from mag.server.api.responses import Responses
from mag.server.api.responses_input import input_items, is_reference, listed_item, not_stored
from mag.server.body import validate
from mag.server.errors import ApiError, Json, json_response
from mag.server.storage.responses import ResponseStore, input_id

log = logging.getLogger(__name__)


class _Previous(BaseModel):
    previous_response_id: str = ""


class _Retrieval(BaseModel):
    stream: bool = False


class _Page(BaseModel):
    after: str = ""
    limit: Annotated[int, Field(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class StoredResponses:
    """A `ResponseStore` in the API's terms."""

    def __init__(self, store: ResponseStore) -> None:
        self._store = store
        self._trouble = ""  # why the last response was not stored

    async def read(self, request: Request, body: Json) -> Responses:
        """The request, with the stored items that it refers to in their places."""
        previous = validate(_Previous, body).previous_response_id
        given = body.get("input", [] if previous else None)
        if not isinstance(given, str | list):
            return await asyncio.to_thread(Responses, body)  # which says what is wrong
        items, places = await asyncio.to_thread(_with_references, given)
        if not (previous or places):
            return await asyncio.to_thread(Responses, body)
        ids = [string(items[place].get("id")) for place in places]
        history, found = await self._store.recall(_owner(request), previous, ids)
        if previous and history is None:
            raise not_stored("previous_response_id", previous)
        if len(found) < len(ids):
            raise not_stored("item_reference", ids[len(found)])
        for place, item in zip(places, found, strict=True):
            items[place] = item
        whole = body | {"input": [*(history or ()), *items], "previous_response_id": None}
        return await asyncio.to_thread(Responses, whole, previous or None)

    async def save(self, request: Request, dialect: Responses) -> None:
        """Before the client hears of the end. It fails only a request that said `store: true`."""
        if self.wants(dialect):
            await self.keep(request, dialect, await asyncio.to_thread(dialect.whole))

    def wants(self, dialect: Responses) -> bool:
        return dialect.store is not False and self._store.most_bytes > 0

    async def keep(self, request: Request, dialect: Responses, response: Json) -> None:
        """`save`, of a response that is already written."""
        try:
            await self._store.save(_owner(request), response | {"store": True}, dialect.items)
        except StorageError as error:
            if self._trouble != str(error):
                log.warning("a response was not stored: %s", error)
            self._trouble = str(error)
            if dialect.store:
                raise ApiError(507, f"store: the response was not stored: {error}") from error
        else:
            dialect.stored, self._trouble = True, ""

    async def response(self, request: Request) -> Response:
        """`GET` and `DELETE`."""
        owner, name = _owner(request), request.path_params["id"]
        if request.method == "DELETE":
            if not await self._store.delete(owner, name):
                raise _unknown(name)
            return json_response({"id": name, "object": "response.deleted", "deleted": True})
        if validate(_Retrieval, dict(request.query_params)).stream:
            raise ApiError(400, "stream: mag stores a response whole, without its events", "stream")
        if (response := await self._store.response(owner, name)) is None:
            raise _unknown(name)
        return await asyncio.to_thread(json_response, response)

    async def input_items(self, request: Request) -> Response:
        page, name = validate(_Page, dict(request.query_params)), request.path_params["id"]
        if (items := await self._store.input_items(_owner(request), name)) is None:
            raise _unknown(name)
        return await asyncio.to_thread(lambda: json_response(_listing(name, items, page)))


def _with_references(given: str | list[object]) -> tuple[list[Json], list[int]]:
    items = input_items(given)
    return items, [place for place, item in enumerate(items) if is_reference(item)]


def _listing(response_id: str, items: list[Json], page: _Page) -> Json:
    by_id: dict[str, Json] = {}
    for index, item in enumerate(items):
        own = string(item.get("id"))  # paging needs each to have one that no other has
        by_id[own if own and own not in by_id else input_id(response_id, index)] = item
    ids = list(by_id if page.order == "asc" else reversed(by_id))
    if page.after and page.after not in by_id:
        raise ApiError(400, f"after: this response has no item {quoted(page.after)}", "after")
    rest = ids[ids.index(page.after) + 1 :] if page.after else ids
    shown = rest[: page.limit]
    return {
        "object": "list",
        "data": [listed_item(by_id[name]) | {"id": name} for name in shown],
        "first_id": shown[0] if shown else "",
        "last_id": shown[-1] if shown else "",
        "has_more": len(rest) > len(shown),
    }


def _owner(request: Request) -> str:
    return caller_of(request.scope).person.id


def _unknown(response_id: str) -> ApiError:
    return ApiError(404, f"no response is stored as {quoted(response_id)}")
