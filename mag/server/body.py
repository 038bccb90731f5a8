"""Reads a request's JSON within limits."""

import asyncio
import json
import math
from collections.abc import Mapping
from typing import NoReturn, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from mag.chat.bounds import MAX_DEPTH, too_deep, too_many
from mag.errors import cause_of
from mag.server.errors import ApiError, Json
from mag.validation import Problem, first_problem

MAX_BYTES = 32 << 20
MAX_VALUES = 2 << 20  # room for the longest context, as token ids
MAX_CONTAINERS = 1 << 18  # lists and objects; also the entries of one field

Model = TypeVar("Model", bound=BaseModel)


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"the request's body is over the limit of {MAX_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise too_large
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise ApiError(415, f"a body in {encoding} is not supported: send it uncompressed")
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_BYTES:
            raise too_large
    return bytes(content)


async def read_object(request: Request, default: bytes = b"") -> Json:
    return await asyncio.to_thread(parse_object, (await read_body(request)).strip() or default)


def parse_object(content: bytes) -> Json:
    """Invalid UTF-8 and raw control characters pass, as they may be in a history for good."""
    deep = ApiError(400, f"the request's JSON is nested over {MAX_DEPTH} deep")
    if too_many(content, MAX_VALUES, MAX_CONTAINERS):
        most = f"{MAX_VALUES:,} values or {MAX_CONTAINERS:,} lists and objects"
        raise ApiError(413, f"the request's JSON has over {most}")
    try:
        text = content.decode("utf-8-sig", errors="replace")
        body = json.loads(text, strict=False, parse_constant=_no_number, parse_float=_finite)
    except RecursionError:
        raise deep from None
    except ValueError as error:
        raise ApiError(400, f"the request's body is not valid JSON: {cause_of(error)}") from None
    if not isinstance(body, dict):
        raise ApiError(400, "the request's body must be a JSON object")
    if too_deep(body):
        raise deep
    return body


def validate(model: type[Model], body: Json, given: Mapping[str, str] | None = None) -> Model:
    """A null field counts as a missing one. `given` has the client's own names for fields."""
    given = given or {}
    for field in model.model_fields.keys() & body.keys() - {"prompt"}:
        check_entries(given.get(field, field), body[field])
    present = {name: value for name, value in body.items() if value is not None}
    try:
        return model.model_validate(present)
    except ValidationError as error:
        place, words = first_problem(error, present)
        field = given.get(str(place[0]), str(place[0])) if place else "body"
        raise ApiError(400, str(Problem((field, *place[1:]), words)), field) from None


def check_entries(field: str, value: object) -> None:
    if isinstance(value, dict | list) and len(value) > MAX_CONTAINERS:
        raise ApiError(400, f"{field}: at most {MAX_CONTAINERS:,} entries", field)


def _no_number(text: str) -> NoReturn:
    raise ValueError(f"{text[:20]} is not a finite number")


def _finite(text: str) -> float:
    value = float(text)
    return value if math.isfinite(value) else _no_number(text)
