"""Any two features together give the plain path's replies within rounding, or are refused.

The plain path is one request at a time to a model that is whole on the CPU, with no drafts and no
prefix cache. A sample of the rows runs, or with MAG_TEST_PAIRS=SEED all rows of that seed's matrix.
"""

import functools
import json
import os
import string
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from mag import settings
from mag.cli.options import as_options
from mag.engine import EngineOptions
from mag.engine.commands import Unload
from mag.engine.scheduling.scheduler import MOST_AHEAD
from mag.errors import MagError
from mag.kernels.backends import select
from mag.replicas import open_engine
from mag.replicas.engine import ReplicatedEngine
from mag.replicas.places import ReplicaPlace
from tests.support import feature_matrix as matrix
from tests.support.covering import pairs_of
from tests.support.engines import PATIENCE, until, words
from tests.support.feature_matrix import BACKENDS, LAYOUTS, PLAIN
from tests.support.feature_models import Kit
from tests.support.forcing import impose_layout, keep_mlx_from_fusing
from tests.support.models import tiny_model
from tests.support.people import add_person, bearer
from tests.support.pooling import TEXTS, tiny_encoder
from tests.support.replicas import children
from tests.support.serving import Served
from tests.support.vision import picture, user

pytestmark = pytest.mark.usefixtures("eager", "own_home")

WHOLE = os.environ.get("MAG_TEST_PAIRS")
ROUNDING = 0.1  # of a token's log-probability
NUMBERS = {"f16": {"quantize": "none", "kv": "f16"}, "quantised": {}}
LENGTH, DICTATED = 16, "what the grammar drafts"
EAGER_REPLICAS = """\
import pytest
from tests.support.forcing import draft_eagerly
draft_eagerly(pytest.MonkeyPatch())
"""


def each(rows):
    def case(row):
        marks = BACKENDS[row["backend"]].marks
        named = [v for axis, v in row.items() if v != PLAIN[axis] or axis in ("backend", "family")]
        return pytest.param(row, marks=marks, id="-".join(named))

    return pytest.mark.parametrize("row", [*map(case, rows)])


def served_rows():
    """The sample has each backend's busiest rows, and all of them where it needs a device."""
    for name, backend in BACKENDS.items():
        rows = matrix.served_rows(name, int(WHOLE or 0))
        if WHOLE or backend.marks:
            yield from rows
        else:
            rows.sort(key=lambda row: sum(row[axis] == PLAIN[axis] for axis in row))
            yield from {row["layout"]: row for row in reversed(rows)}.values()


def refused_rows():
    """The sample has one for each reason."""
    rows = matrix.refused_rows()
    return rows if WHOLE else {matrix.refusal(row): row for row in rows}.values()


@pytest.fixture(scope="module")
def kit_of(tmp_path_factory):
    return functools.cache(lambda family: Kit(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module")
def further(tmp_path_factory):
    """The tables of a second chat model, and of an embedding model."""
    folder = tmp_path_factory.mktemp("further")
    other, embedder = tiny_model(folder, "lfm2", seed=7), tiny_encoder(folder / "bert")
    return {"other": {"model": other, "draft": "off"}, "embedder": {"model": embedder}}


@pytest.fixture
def serving(kit_of, further, monkeypatch, tmp_path):
    """Serves a row from its config.toml. `merge`: each adapter is added into a copy of the base."""

    @contextmanager
    def serving(row, *, merge=False, **flags):
        kit, backend = kit_of(row["family"]), BACKENDS[row["backend"]]
        pytest.importorskip(backend.module)
        tables = {"base": {"model": kit.base, "draft": kit.draft(row["draft"])}}
        for name in "ab" if row["adapters"] == "lora" else ():
            apart = {"model": "base", "adapter": kit.adapter(name)}
            tables[name] = {"model": kit.merged(name), "draft": "off"} if merge else apart
        write_config(tables | (further if row["models"] == "several" else {}))
        with ExitStack() as stack:
            patch, device = stack.enter_context(monkeypatch.context()), backend.device
            if places := LAYOUTS[row["layout"]]:
                device += ",cpu"
                impose_layout(patch, places)
            if backend.device == "mlx":
                compile_as_on_a_mac(patch)
            flags |= {"device": device, "tune": False, **NUMBERS[row["numbers"]]}
            options = as_options(EngineOptions, settings.load(flags), sessions=8)
            if row["replicas"] == "single" or matrix.refusal(row):
                engine = open_engine(options, 1 + (row["replicas"] == "replicas"))
            else:  # both on the one device, and not pinned
                (tmp_path / "sitecustomize.py").write_text(EAGER_REPLICAS)
                patch.syspath_prepend(tmp_path)
                both = [ReplicaPlace(device, label) for label in select.labelled([device] * 2)]
                engine = ReplicatedEngine(options, both, fixed=True)
            stack.enter_context(engine)
            for table in options.models:
                engine.add_model(engine.locate(table.name), table.name, default=False)
            engine.load()
            yield Served.start(engine, stack)

    return serving


def write_config(tables):
    lines = []
    for name, table in tables.items():
        lines += [f"[models.{name}]", *(f"{k} = {json.dumps(str(v))}" for k, v in table.items())]
    settings.config_file().parent.mkdir(exist_ok=True)
    settings.config_file().write_text("\n".join(lines))


def compile_as_on_a_mac(patch):
    from mag.kernels.backends.mlx.backend import MlxBackend

    keep_mlx_from_fusing()
    patch.setitem(MlxBackend.__init__.__kwdefaults__, "compiled", True)


def text(count, seed):
    return bytes(words(count, seed)).decode()


def first_turns(row):
    """For each model a short prompt, and a long one. The models of one base get the same."""
    names = ["base", *"ab" * (row["adapters"] == "lora"), *["other"] * (row["models"] != "one")]
    long, turns = [text(150, 1), text(130, 2)], []
    for name in names:
        images = [picture(seed=1)] * (row["input"] == "images" and name != "other")
        for message in (user(long[0], *images, long[1]), user(text(20, 3))):
            if not images or len(message["content"]) == 1:
                message["content"] = "".join(part["text"] for part in message["content"])
            turns.append({"model": name, "messages": [message]})
    return turns


def chat(server, turn, key=None, letters=string.ascii_lowercase, **fields):
    """A bias leaves only letters, each of which is a token."""
    body = {"temperature": 0, "max_tokens": LENGTH, "logit_bias": {ord(x): 100 for x in letters}}
    options = {"json": body | turn | fields, "headers": key and bearer(key), "timeout": PATIENCE}
    return server.http.post("/v1/chat/completions", **options)


def reply_of(response):
    """Its text, its tokens' log-probabilities if it has any, and the prompt's cached tokens."""
    assert response.status_code == 200, response.text
    (choice,), usage = response.json()["choices"], response.json()["usage"]
    scores = [token["logprob"] for token in (choice["logprobs"] or {}).get("content", ())]
    return choice["message"]["content"], scores, usage["prompt_tokens_details"]["cached_tokens"]


def other_scores(server, row, key=None):
    """The log-probabilities of a prompt, and of a reply that a schema dictates."""
    model = "a" if row["adapters"] == "lora" else "base"
    # Under seed 4, two of Nemotron's experts tie to 3e-6, and a merged adapter's rounding turns it.
    body = {"model": model, "prompt": text(70, 6), "echo": True, "logprobs": 0, "max_tokens": 0}
    response = server.http.post("/v1/completions", json=body, headers=key and bearer(key))
    assert response.status_code == 200, response.text
    form = {"type": "json_schema", "json_schema": {"schema": {"const": DICTATED}}}
    turn = {"model": model, "messages": [{"role": "user", "content": text(20, 5)}]}
    fields = {"response_format": form, "logprobs": True, "max_tokens": 40}
    reply, scores, _ = reply_of(chat(server, turn, key, '"', **fields))
    assert json.loads(reply) == DICTATED
    return response.json()["choices"][0]["logprobs"]["token_logprobs"][1:] + scores


def drafter_of_a_lone_reply(server, row, key):
    """It has one letter again and again, and only for suffixes outlasts the steps queued ahead."""
    turn = {"model": "base", "messages": [{"role": "user", "content": "?"}]}
    reply_of(
        chat(server, turn, key, "7", max_tokens=3 * MOST_AHEAD if row["draft"] == "suffix" else 4)
    )
    (session,) = (each for each in server.engine.snapshot.sessions if "7777" in each.output)
    return session.drafter or "off"


def embeddings(server, key=None):
    body = {"model": "embedder", "input": TEXTS[:3]}
    response = server.http.post("/v1/embeddings", json=body, headers=key and bearer(key))
    assert response.status_code == 200, response.text
    return [number for each in response.json()["data"] for number in each["embedding"]]


def errors_of(plain, turn, reply, scores):
    """How far each token is behind the plain path's choice, and its score from the plain path's."""

    def after(start, **fields):
        said = [{"role": "assistant", "content": start}] * bool(start)
        fields |= {"messages": turn["messages"] + said, "continue_final_message": bool(start)}
        return reply_of(chat(plain, turn, logprobs=True, cache_prompt=False, **fields))[:2]

    wanted, errors = [], [0.0]
    while (done := len(wanted)) < len(reply):
        best, theirs = after(reply[:done], max_tokens=len(reply) - done)
        same = [*map(str.__eq__, best, reply[done:]), False].index(False)
        wanted += theirs[:same]
        if same < len(best):
            wanted += after(reply[: done + same], letters=reply[done + same], max_tokens=1)[1]
            errors.append(theirs[same] - wanted[-1])
    return errors + [abs(a - b) for a, b in zip(scores, wanted, strict=bool(scores))]


def send_to(engine, number, monkeypatch):
    """The base's requests go to this replica. 0 is the first."""
    replica = until(lambda: [engine._first, *children(engine)][number:])[:1]
    allowed = lambda group: replica if group.model.id == "base" else [engine._first]  # noqa: E731
    monkeypatch.setattr(engine._dispatcher, "_allowed", allowed)


@each(served_rows())
def test_features_together_reply_as_the_plain_path_does(row, serving, monkeypatch, record_property):
    keyed, several = row["keys"] == "keys", row["models"] == "several"
    ann, bob = map(add_person, ("ann", "bob")) if keyed else (None, None)
    turns, replies = first_turns(row), []
    # Each backend rounds activations to 8 bits in places of its own, if at all.
    alike = {} if row["backend"] == PLAIN["backend"] else {"activations": "f16"}
    with serving(row, **alike) as server, ThreadPoolExecutor(len(turns) + 1) as pool:
        engine = server.engine
        assert bool(engine.snapshot.model("base").layout) == (row["layout"] != "whole")

        def together(asked, key, replica):
            """Only every third has log-probabilities, since their steps do not overlap."""
            if row["replicas"] == "replicas":
                send_to(engine, replica, monkeypatch)
            scored = [(len(replies) + n) % 3 == 0 for n in range(len(asked))]
            got = pool.map(lambda t, s: reply_of(chat(server, t, key, logprobs=s)), asked, scored)
            replies.extend(zip(asked, got := list(got), strict=True))
            return got

        vectors = pool.submit(embeddings, server, ann) if several else None
        firsts = together(turns, ann, replica=1)
        assert all(cached < 40 for _, _, cached in firsts), "models have shared a prefix"
        assert drafter_of_a_lone_reply(server, row, ann) == row["draft"]
        scores, vectors = other_scores(server, row, ann), vectors and vectors.result()
        if row["turns"] == "reloaded":
            engine.command(Unload())
            until(lambda: engine.snapshot.model("base").state == "unloaded")
        seconds = []
        for turn, (reply, _, _) in zip(turns, firsts, strict=True):
            more = [{"role": "assistant", "content": reply}, {"role": "user", "content": reply * 2}]
            seconds.append(turn | {"messages": turn["messages"] + more})
        assert all(cached >= 256 for _, _, cached in together(seconds, ann, replica=0)[::2])
        ((_, _, cached),) = together(turns[:1], bob, replica=0)
        assert cached == 0 or not keyed, "people have shared a prefix"
        if keyed:
            assert chat(server, turns[0], "mag_nobody").status_code == 401

    plain_row = row | {axis: PLAIN[axis] for axis in ("backend", "draft", "layout", "replicas")}
    with serving(plain_row, merge=row["numbers"] == "f16", disk="off", **alike) as plain:
        assert all(len(reply) == LENGTH for _, (reply, _, _) in replies)
        by_token = [errors_of(plain, turn, *got[:2]) for turn, got in replies]
        by_token.append([abs(a - b) for a, b in zip(scores, other_scores(plain, row), strict=True)])
        spared = BACKENDS[row["backend"]].outliers
        errors = [max(sorted(own, reverse=True)[spared:], default=0) for own in by_token]
        record_property("largest_error", max(errors))
        assert max(errors) < ROUNDING, errors
        assert not several or vectors == pytest.approx(embeddings(plain), abs=0.02)


@each(refused_rows())
def test_what_cannot_go_together_is_refused_with_a_reason(row, serving):
    if row["input"] == "images":
        with serving(row) as server:
            with_image, without = (chat(server, turn) for turn in first_turns(row))
        assert with_image.status_code == 400 and matrix.refusal(row) in with_image.text
        assert without.status_code == 200
    else:
        with pytest.raises(MagError, match=matrix.refusal(row)), serving(row):
            pass


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_rows_hold_every_pair_that_is_wanted(backend):
    held = set().union(*map(pairs_of, matrix.served_rows(backend, 0)))
    assert matrix.wanted_pairs(backend) <= held <= matrix.SERVED
