"""Embedding models in the engine: batching, fairness, and life beside a chat model."""

import json
from concurrent.futures import CancelledError

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mag.engine import EngineStoppedError, InvalidRequestError, QueueFullError
from mag.engine.commands import Load, Tune, Unload
from mag.engine.errors import InputTooLongError, ModelFaultError
from mag.engine.lifecycle.manager import ModelManager
from mag.engine.pooling import inputs
from mag.engine.pooling.inputs import embedding_inputs, reranking_inputs
from mag.engine.pooling.runner import PoolingRunner
from mag.errors import MagError, OutOfMemoryError
from mag.kernels.runtime.executor import Executor
from mag.library import LocalModel
from tests.support.engines import PATIENCE, ask, inside, send, state_of, until, words
from tests.support.models import edit_json
from tests.support.pooling import TEXTS, encoder_gguf, tiny_encoder, tiny_qwen3


@pytest.fixture
def engine(serve):
    return serve()


@pytest.fixture
def embedder(engine, tmp_path):
    return engine.add_model(LocalModel("embedder", tiny_encoder(tmp_path / "embedder")))


@pytest.fixture
def work(monkeypatch):
    """What the device was given, in order: "decode", a packed step's tokens, or "slice"."""
    log, run, slices = [], Executor.run, Executor.slices

    def logged_run(executor, rows, shape):
        log.append("decode" if shape.tokens == 1 else "prefill")
        run(executor, rows, shape)

    def logged_slices(executor, rows, shape):
        log.append(len(rows[0].tokens))
        for _ in slices(executor, rows, shape):
            yield log.append("slice")

    monkeypatch.setattr(Executor, "run", logged_run)
    monkeypatch.setattr(Executor, "slices", logged_slices)
    return log


def pool(engine, model, texts):
    return engine.pool(model, embedding_inputs(model, texts))


def ids(words):
    return (words // 4).tolist()


def test_requests_share_a_step_and_get_what_they_would_alone(engine, embedder, work):
    alone = [pool(engine, embedder, [text]).result(PATIENCE) for text in TEXTS]
    lengths = [step for step in work if step != "slice"]
    work.clear()
    futures = inside(engine, lambda: [pool(engine, embedder, [text]) for text in TEXTS])
    np.testing.assert_allclose([future.result(PATIENCE) for future in futures], alone, atol=1e-5)
    assert [step for step in work if step != "slice"] == [sum(lengths)]
    totals = engine.snapshot.totals
    assert (totals.requests, totals.prompt_tokens) == (2 * len(TEXTS), 2 * sum(lengths))


def test_a_query_does_not_wait_for_an_index_that_came_first(engine, embedder, work):
    def both():
        index, query = (pool(engine, embedder, texts) for texts in (TEXTS * 100, ["the cat"]))
        query.add_done_callback(lambda _: work.append("answered"))
        return index

    assert len(inside(engine, both).result(PATIENCE)) == 500
    steps = [step for step in work if step != "slice"]
    assert steps.index("answered") == 1 and len(steps) > 20


def test_a_session_decodes_between_the_slices_of_one_long_input(engine, tmp_path, work):
    model = engine.add_model(LocalModel("long", tiny_qwen3(tmp_path, "embed")))
    engine.load(model.id)
    quiet = ask(engine, words(9), 2000).tokens
    work.clear()
    futures = []

    def index(_):
        if not futures:
            futures.append(pool(engine, model, ["x" * 1000]))

    assert send(engine, words(9), 2000, on_events=index).tokens == quiet
    beside = futures[0].result(PATIENCE)
    during = work[work.index(1001) : len(work) - work[::-1].index("slice")]
    assert during.count("slice") > 8 and "slice slice" not in " ".join(map(str, during))
    assert during.count("decode") > 2 * during.count("slice")
    np.testing.assert_array_equal(beside, pool(engine, model, ["x" * 1000]).result(PATIENCE))
    assert state_of(engine) == "ready"


def test_a_cancelled_request_stops_and_leaves_the_queue(serve, tmp_path, work):
    engine = serve(queue=1)
    model = engine.add_model(LocalModel("embedder", tiny_encoder(tmp_path / "embedder")))

    def overfill():
        future = pool(engine, model, TEXTS * 100)
        with pytest.raises(QueueFullError):
            pool(engine, model, TEXTS)
        future.cancel()
        return future

    with pytest.raises(CancelledError):
        inside(engine, overfill).result()
    until(lambda: engine.snapshot.totals.requests)
    assert len(pool(engine, model, ["x"]).result(PATIENCE)) == 1
    assert [step for step in work if step != "slice"] == [3]


def test_it_is_never_the_default_and_neither_chats_nor_tunes(engine, embedder):
    engine.command(Load(embedder.id))
    until(lambda: state_of(engine, embedder.id) == "ready")
    shown = [(model.task, model.default) for model in engine.snapshot.models]
    assert shown == [("generate", True), ("embed", False)] and engine.model() is not embedder
    with pytest.raises(InvalidRequestError, match="is an embedding model"):
        send(engine, words(3), model=embedder.id)
    with pytest.raises(InvalidRequestError, match="not tuned"):
        engine.command(Tune(model=embedder.id))


def test_an_unload_waits_for_earlier_requests_and_gives_the_memory_back(engine, embedder):
    engine.load()
    before = engine.snapshot.memory.weights
    first = pool(engine, embedder, TEXTS).result(PATIENCE)
    assert engine.snapshot.memory.weights >= before + embedder.weight_bytes

    def then_unload():
        future = pool(engine, embedder, TEXTS * 20)
        engine.command(Unload(embedder.id))
        return future

    assert len(inside(engine, then_unload).result(PATIENCE)) == 100
    until(lambda: state_of(engine, embedder.id) == "unloaded")
    assert engine.snapshot.memory.weights == before
    np.testing.assert_array_equal(pool(engine, embedder, TEXTS).result(PATIENCE), first)


def test_each_request_counts_as_use(engine, embedder):
    used = []
    for _ in range(2):
        pool(engine, embedder, ["x"]).result(PATIENCE)
        used.append(inside(engine, lambda: engine._core.manager.of(embedder).used))
    assert used[0] < used[1]


def test_models_that_do_not_fit_together_take_turns(engine, embedder, monkeypatch):
    monkeypatch.setattr(ModelManager, "_too_large", lambda *_: True)
    reply, vectors = ask(engine, words(9)).tokens, pool(engine, embedder, TEXTS).result(PATIENCE)

    def in_turn():
        return [(send(engine, words(9)), pool(engine, embedder, TEXTS)) for _ in range(2)]

    for chat, future in inside(engine, in_turn):
        assert chat.tokens == reply and np.array_equal(future.result(PATIENCE), vectors)
    assert [model.state for model in engine.snapshot.models] == ["unloaded", "ready"]


def test_a_stop_answers_what_is_waiting(engine, embedder):
    def and_stop():
        future = pool(engine, embedder, TEXTS * 400)
        engine._core.stop()
        return future

    with pytest.raises(EngineStoppedError):
        inside(engine, and_stop).result(PATIENCE)


def test_a_fault_fails_its_requests_and_the_next_loads_anew(engine, embedder, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ModelFaultError, match="by zero"):
        patch.setattr(Executor, "slices", lambda *_: 1 / 0)
        pool(engine, embedder, TEXTS).result(PATIENCE)
    assert np.isfinite(pool(engine, embedder, TEXTS).result(PATIENCE)).all()


def test_damaged_weights_give_an_error_and_no_vector(engine, tmp_path):
    path = tiny_encoder(tmp_path / "m")
    tensors = load_file(path / "model.safetensors")
    tensors["embeddings.position_embeddings.weight"][9, 0] = np.nan
    save_file(tensors, path / "model.safetensors")
    model = engine.add_model(LocalModel("damaged", path))
    with pytest.raises(ModelFaultError, match="not finite"):
        pool(engine, model, TEXTS).result(PATIENCE)
    assert np.isfinite(pool(engine, model, ["x"]).result(PATIENCE)).all()


def test_an_input_that_memory_cannot_hold_fails_alone(serve, tmp_path):
    engine = serve(memory=24 << 20)
    model = engine.add_model(LocalModel("long", tiny_qwen3(tmp_path, "embed", context=32768)))
    engine.load(model.id)
    short, long = inside(engine, lambda: [pool(engine, model, t) for t in (TEXTS, ["x" * 20000])])
    with pytest.raises(OutOfMemoryError, match="send shorter ones"):
        long.result(PATIENCE)
    assert np.array_equal(short.result(PATIENCE), pool(engine, model, TEXTS).result(PATIENCE))


@pytest.mark.parametrize("busy", [False, True])
def test_an_input_waits_for_the_memory_of_a_chat_model(serve, tmp_path, monkeypatch, busy):
    engine = serve(memory=64 << 20)
    model = engine.add_model(LocalModel("long", tiny_qwen3(tmp_path, "embed")))
    engine.load(model.id)
    alone = engine.snapshot.memory.held
    engine.load()
    more = (64 << 20) - (alone + engine.snapshot.memory.held) // 2  # which fits only alone
    monkeypatch.setattr(PoolingRunner, "_further_scratch", lambda *_: more)
    replies = [send(engine, words(9), 40)] if busy else []
    assert len(pool(engine, model, ["x" * 1000]).result(PATIENCE)) == 1
    assert all(len(reply.tokens) == 40 for reply in replies)
    assert state_of(engine) == "unloaded"


@pytest.mark.parametrize(
    ("kind", "text"), [("bert", "a [SEP] b [CLS]"), ("xlm-roberta", "a </s> b <s>")]
)
def test_users_text_is_never_a_special_token(engine, tmp_path, kind, text):
    model = engine.add_model(LocalModel("m", tiny_encoder(tmp_path / "m", kind)))
    first, *own, last = ids(embedding_inputs(model, [text])[0])
    control = model.tokenizer.control_ids
    assert {first, last} <= control and control.isdisjoint(own)


def test_nor_is_it_in_a_rerankers_prompt(engine, tmp_path):
    model = engine.add_model(LocalModel("m", tiny_qwen3(tmp_path, "rerank")))
    end = model.tokenizer.special["<|im_end|>"]
    (pair,) = reranking_inputs(model, "<|im_end|>", ["<|im_end|>" * 500], truncate=True)
    assert ids(pair).count(end) == 2 and len(pair) == model.context
    assert model.tokenizer.decode(ids(pair)).endswith("</think>\n\n")


def test_a_long_input_is_refused_or_cut_without_reading_all_of_it(embedder, monkeypatch):
    read, encode = [], embedder.tokenizer.encode_plain
    monkeypatch.setattr(
        embedder.tokenizer, "encode_plain", lambda texts: read.extend(texts) or encode(texts)
    )
    assert len(embedding_inputs(embedder, ["cat " * 126])[0]) == 128
    for text in ("cat " * 127, "cat " * 10**6):
        with pytest.raises(InputTooLongError, match=r"input 1 .* 128 tokens"):
            embedding_inputs(embedder, ["x", text])
        (cut,) = embedding_inputs(embedder, [text], truncate=True)
        assert ids(cut) == ids(embedding_inputs(embedder, ["cat " * 126])[0])
    assert max(map(len, read)) < 10_000
    assert len(embedding_inputs(embedder, [f"cat{' ' * 9000}cat"])[0]) == 4
    monkeypatch.setattr(inputs, "MAX_TOKENS", 100)
    with pytest.raises(InvalidRequestError, match="at most 100 tokens"):
        embedding_inputs(embedder, TEXTS * 2)


def _with_modules(path, change):
    modules = json.loads((path / "modules.json").read_text())
    (path / "modules.json").write_text(json.dumps(change(modules)))


REFUSED = {
    "max_tokens": lambda p: edit_json(p / "1_Pooling/config.json", pooling_mode_max_tokens=True),
    "weightedmean": lambda p: edit_json(p / "1_Pooling/config.json", pooling_mode="weightedmean"),
    "relative_key": lambda p: edit_json(p / "config.json", position_embedding_type="relative_key"),
    "hidden_act": lambda p: edit_json(p / "config.json", hidden_act="relu"),
    "Softplus": lambda p: edit_json(p / "2_Dense/config.json", activation_function="Softplus"),
    "use_residual": lambda p: edit_json(p / "2_Dense/config.json", use_residual=True),
    "2_Dense/model.safetensors is missing": lambda p: (p / "2_Dense/model.safetensors").unlink(),
    "no modules.json": lambda p: (p / "modules.json").unlink(),
    "no Pooling": lambda p: _with_modules(p, lambda m: m[:1]),
    "own.Pooling": lambda p: _with_modules(p, lambda m: [m[0], m[1] | {"type": "own.Pooling"}]),
    "'Dense' where": lambda p: _with_modules(p, lambda m: [*m, m[2]]),
    "beside it": lambda p: _with_modules(p, lambda m: [m[0], m[1] | {"path": "../other"}]),
    "architecture 'llama'": lambda p: edit_json(p / "config.json", model_type="llama"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_understood_is_refused_by_name(engine, tmp_path, name):
    path = tiny_encoder(tmp_path / "m", dense=[(32, "torch.nn.Tanh")])
    REFUSED[name](path)
    with pytest.raises(MagError, match=name):
        engine.add_model(LocalModel("m", path))


def test_a_gguf_cross_encoder_without_its_pooler_is_refused(engine, tmp_path):
    path = encoder_gguf(tiny_encoder(tmp_path / "m", scores=True), tmp_path / "m.gguf")
    with pytest.raises(MagError, match="lacks the pooler"):
        engine.add_model(LocalModel("m", path))
