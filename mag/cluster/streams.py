"""What the front must know of each API: how to end a stream whose replica has gone."""

import json

from starlette.requests import Request

from mag.server.api.chat_completions import DONE
from mag.server.api.dialect import data, event
from mag.server.api.responses import Responses
from mag.server.errors import ApiError, Json, note_error, to_json
from mag.server.stored_responses import StoredResponses

_ENDS = ("completed", "incomplete")  # of a response that can be stored


class Passage:
    """One successful response, on its way from a replica to the client."""

    def __init__(self, path: str) -> None:
        """`path` is without a prefix."""
        self._path = path

    async def whole(self, body: bytes) -> bytes:
        """What the client gets of a response that is no stream. It may raise `ApiError`."""
        return body

    async def events(self, body: bytes) -> bytes:
        """The same, of some whole events of a stream."""
        return body

    def failure(self, error: ApiError) -> str:
        """As `Dialect.failure`."""
        if self._path.startswith("/api/"):
            return to_json(error.for_ollama()) + "\n"
        if self._path == "/v1/messages":
            return event("error", error=error.for_anthropic()["error"])
        return data(error.for_openai()) + ("" if self._path == "/infill" else DONE)


class ResponsesPassage(Passage):
    """The replica got the whole history and stores nothing, so both are the front's to tell."""

    def __init__(
        self, stored: StoredResponses, request: Request, dialect: Responses, previous: str | None
    ) -> None:
        self._stored, self._request, self._dialect = stored, request, dialect
        self._previous = previous
        self._response: Json = {}  # as the client last saw it
        self._number = -1  # of the last event

    async def whole(self, body: bytes) -> bytes:
        return to_json(await self._settled(json.loads(body))).encode()

    async def events(self, body: bytes) -> bytes:
        text = ""
        for each in body.decode().split("\n\n")[:-1]:
            fields: Json = json.loads(each.partition("\ndata: ")[2])
            if "response" in fields:
                try:
                    fields["response"] = self._response = await self._settled(fields["response"])
                except ApiError as error:
                    note_error(self._request.scope, error)
                    return (text + self.failure(error)).encode()
            text += event(fields.pop("type"), **fields)
            self._number = fields["sequence_number"]
        return text.encode()

    def failure(self, error: ApiError) -> str:
        cause = {"code": "server_error", "message": str(error)}
        failed = self._response | {"status": "failed", "error": cause}
        return event("response.failed", sequence_number=self._number + 1, response=failed)

    async def _settled(self, response: Json) -> Json:
        response = response | {"previous_response_id": self._previous}
        if response["status"] in _ENDS and self._stored.wants(self._dialect):
            await self._stored.keep(self._request, self._dialect, response)
        return response | {"store": self._dialect.stored}
