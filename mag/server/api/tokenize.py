"""llama.cpp's `/tokenize` and `/detokenize`. Neither needs the model to be loaded."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictInt

from mag.engine import Engine, ModelSpec
from mag.server.body import validate
from mag.server.errors import ApiError, Json
from mag.server.routing import answering_model

MAX_TEXT_BYTES = 2 << 20  # in UTF-8, where each may be a token
MAX_TEXTS = 4096  # among the parts of one `content`


class _Tokenize(BaseModel):
    model: str = ""
    content: Any = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class _Detokenize(BaseModel):
    model: str = ""
    tokens: Annotated[list[StrictInt], Field(fail_fast=True)] = []


def tokenize(engine: Engine, body: Json) -> Json:
    for name in ("prompt", "messages"):  # vLLM's, for which no tokens would be a wrong answer
        if body.get(name) is not None:
            raise ApiError(400, f"{name}: send the text as content", name)
    fields = validate(_Tokenize, body)
    parts = fields.content if isinstance(fields.content, list) else [fields.content]
    if not all(type(part) in (str, int) for part in parts):
        raise ApiError(400, "content: give a text, or a list of texts and token ids", "content")
    texts = [part for part in parts if isinstance(part, str)]
    sizes = (len(text.encode(errors="surrogatepass")) for text in texts)
    if len(texts) > MAX_TEXTS or sum(sizes) > MAX_TEXT_BYTES:
        most = f"{MAX_TEXT_BYTES >> 20} MiB of UTF-8, in {MAX_TEXTS:,} texts"
        raise ApiError(400, f"content: at most {most}", "content")
    model = answering_model(engine, fields.model)
    check_ids([part for part in parts if isinstance(part, int)], model, "content")
    tokenizer, tokens = model.tokenizer, list[int]()
    opens_with_text = bool(parts) and isinstance(parts[0], str)
    if (
        fields.add_special
        and opens_with_text
        and tokenizer.add_bos
        and tokenizer.bos_id is not None
    ):
        tokens.append(tokenizer.bos_id)
    for part in parts:
        is_text = isinstance(part, str)
        tokens += tokenizer.encode(part, special=fields.parse_special) if is_text else [part]
    if not fields.with_pieces:
        return {"tokens": tokens}
    pieces = {
        token: {"id": token, "piece": _piece(tokenizer.token_bytes(token))} for token in set(tokens)
    }
    return {"tokens": [pieces[token] for token in tokens]}


def detokenize(engine: Engine, body: Json) -> Json:
    fields = validate(_Detokenize, body)
    model = answering_model(engine, fields.model)
    check_ids(fields.tokens, model, "tokens")
    return {"content": model.tokenizer.decode(fields.tokens)}


def check_ids(tokens: list[int], model: ModelSpec, field: str) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < model.vocabulary:
        raise ApiError(400, f"{field}: token ids run from 0 to {model.vocabulary - 1}", field)


def _piece(spelt: bytes) -> str | list[int]:
    try:
        return spelt.decode()
    except UnicodeDecodeError:
        return list(spelt)
