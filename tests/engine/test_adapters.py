"""LoRA adapters as named models over one copy of a base."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mag.engine import Engine, EngineOptions, SamplingOptions
from mag.errors import MagError
from mag.kernels.ir.mixed import MixedShape
from mag.kernels.runtime.executor import Executor
from mag.library import LocalModel
from mag.server.chat_formats import ChatFormats
from mag.server.service import Service
from mag.settings.models import ModelTable
from tests.support.adapters import merged, tiny_adapter
from tests.support.engines import DEVICES, ask, inside, send, until, words
from tests.support.models import tiny_model

EXACT = {"quantize": "none", "kv": "f16", "tune": False, "disk": 0}


def engine_with(base, adapters, device="cpu", **options):
    tables = [ModelTable("base", str(base), leader="base")]
    tables += [ModelTable(name, str(base), path, leader="base") for name, path in adapters.items()]
    engine = Engine(EngineOptions(device, models=tuple(tables), **EXACT | options))
    engine.add_model(engine.locate("base"), "base")
    return engine


def logprobs(reply):
    return [token.logprob for token in reply.wait().sampled]


@pytest.fixture
def base(tmp_path):
    return tiny_model(tmp_path, "llama", "hf")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "qwen35moe"])
def test_adapters_share_steps_and_reply_as_merged_models_do(tmp_path, monkeypatch, family, device):
    base = tiny_model(tmp_path, family, "hf")
    adapters = {
        "a": tiny_adapter(base, tmp_path / "a", 1, modules=r"[qv]_proj|in_proj_qkv"),
        "b": tiny_adapter(base, tmp_path / "b", 2, modules=r"[ov]_proj|out_proj", rank=40),
    }
    alone = {"base": base} | {n: merged(base, a, tmp_path / f"{n}+") for n, a in adapters.items()}
    prompts = [words(20) * 3, words(700, 1)]  # the first is drafted for, as the second is read
    with Engine(EngineOptions(device, **EXACT)) as engine:
        for name, path in alone.items():
            engine.add_model(LocalModel(name, path))
        wanted = [ask(engine, p, 24, model=name, logprobs=0) for p in prompts for name in alone]
    assert len({tuple(reply.tokens) for reply in wanted}) == len(wanted)

    steps, run = [], Executor.run
    monkeypatch.setattr(Executor, "run", lambda *given: steps.append(given[1:]) or run(*given))
    with engine_with(base, adapters, device) as engine:
        engine.load()
        got = inside(
            engine,
            lambda: [
                send(engine, p, 24, model=name, logprobs=0) for p in prompts for name in alone
            ],
        )
        for reply, expected in zip(got, wanted, strict=True):
            assert reply.tokens == expected.tokens
            assert logprobs(reply) == pytest.approx(logprobs(expected), abs=0.03)
        assert [model.id for model in engine.snapshot.models] == ["base"]
    assert max(sum(bool(row.tokens) for row in rows) for rows, _ in steps) >= 3
    assert device != "cpu" or any(isinstance(shape, MixedShape) for _, shape in steps)


def test_each_has_its_own_prefixes_also_on_disk_and_after_it_is_retrained(base, tmp_path):
    adapters = {name: tiny_adapter(base, tmp_path / name, i) for i, name in enumerate("ab")}
    prompt, saving = words(600), {"disk": 1 << 30, "store": tmp_path / "store"}
    with engine_with(base, adapters, **saving) as engine:
        first = {name: ask(engine, prompt, model=name) for name in ("base", "a", "b")}
        assert [reply.cached for reply in first.values()] == [0, 0, 0]
        again = ask(engine, prompt, model="a")
        assert again.cached > 500 and again.tokens == first["a"].tokens
    tiny_adapter(base, adapters["a"], 7)
    with engine_with(base, adapters, **saving) as engine:
        retrained, kept = ask(engine, prompt, model="a"), ask(engine, prompt, model="b")
    assert retrained.cached == 0 and retrained.tokens != first["a"].tokens
    assert kept.cached > 500 and kept.tokens == first["b"].tokens


def test_the_base_replies_to_the_last_bit_as_it_does_without_adapters(base, tmp_path):
    results = []
    for adapters in ({}, {"a": tiny_adapter(base, tmp_path / "a")}):
        with engine_with(base, adapters, quantize="q8", draft="off") as engine:
            for name in adapters:
                ask(engine, words(9), model=name)  # in the slot that the base gets next
            results.append(logprobs(ask(engine, words(40), logprobs=0)))
    assert results[0] == results[1]


def test_a_model_split_over_devices_has_its_adapters_on_each(base, tmp_path):
    adapters, replies = {"a": tiny_adapter(base, tmp_path / "a")}, []
    for device in ("cpu", "cpu,cpu"):
        with engine_with(base, adapters, device) as engine:
            replies.append(ask(engine, words(90), 12, model="a").tokens)
            assert bool(engine.snapshot.models[0].layout) == ("," in device)
    assert replies[0] == replies[1]


def test_a_plain_base_takes_on_its_adapters_when_one_is_loaded(base, tmp_path):
    table = ModelTable("a", str(base), tiny_adapter(base, tmp_path / "a"), leader="a")
    with Engine(EngineOptions("cpu", models=(table,), **EXACT)) as engine:
        plain = engine.add_model(engine.locate(str(base)))
        before = ask(engine, words(30)).tokens
        engine.add_model(engine.locate("a"), "a", default=False)
        assert [model.id for model in engine.models()] == [plain.id, "a"]
        assert ask(engine, words(30)).tokens == before != ask(engine, words(30), model="a").tokens
        until(lambda: engine.snapshot.memory.weights < 1.5 * plain.weight_bytes)


def test_a_further_name_has_its_own_sampling_defaults_over_those_of_its_base(base):
    tables = (
        ModelTable("cold", str(base), sampling={"temperature": 0, "top_k": 9}, leader="cold"),
        ModelTable("hot", str(base), sampling={"temperature": 50}, leader="cold"),
    )
    with Engine(EngineOptions("cpu", models=tables, **EXACT)) as engine:
        assert engine.add_model(engine.locate("hot"), "hot") is engine.model()

        def tokens(model, **given):
            return ask(engine, words(9), 20, SamplingOptions(seed=1, **given), model=model).tokens

        assert tokens("cold") == tokens("hot", temperature=0) != tokens("hot")
        assert tokens("hot") == tokens("cold", temperature=50) != tokens("hot", top_k=0)


def test_the_server_indexes_the_vocabulary_once_for_a_base_and_its_adapters(base, tmp_path):
    with engine_with(base, {"a": tiny_adapter(base, tmp_path / "a")}) as engine:
        service = Service(engine)
        adapted, plain = (service.chat_format(engine.model(name), "") for name in ("a", "base"))
    assert adapted.grammars is plain.grammars and adapted.encoder is not plain.encoder


def test_a_base_and_its_adapter_each_save_their_own_replies(base, tmp_path, own_home):
    with engine_with(base, {"a": tiny_adapter(base, tmp_path / "a")}) as engine:
        models, formats = [engine.model(name) for name in ("a", "base")], ChatFormats(save=True)
        for token, model in enumerate(models):
            formats.of(model, "").encoder.replies.add(b"key", [token])
        formats.close()
        restarted = [ChatFormats(save=True).of(model, "").encoder.replies for model in models]
    assert [[list(s.tokens) for s in each.after(b"key")] for each in restarted] == [[[0]], [[1]]]


def _renamed(old, new):
    return lambda tensors: {name.replace(old, new): each for name, each in tensors.items()}


def _each(half, change):
    return lambda tensors: {n: change(w) if half in n else w for n, w in tensors.items()}


@pytest.mark.parametrize(
    ("settings", "edit", "cause"),
    [
        ({"use_dora": True}, None, "sets 'use_dora'"),
        ({"some_new_variant": {"a": 1}}, None, "sets 'some_new_variant'"),
        ({"peft_type": "IA3"}, None, "peft_type"),
        ({"init_lora_weights": "pissa"}, None, "init_lora_weights"),
        ({"alpha_pattern": {"(": 1}}, None, "no regular expression"),
        ({"lora_alpha": None}, None, "lacks the setting lora_alpha"),
        ({}, _renamed("layers.1.", "layers.9."), "not among this model's linear layers"),
        ({}, _renamed("model.layers.0.mlp.down_proj", "lm_head"), "'lm_head', which is not among"),
        ({}, _renamed("0.self_attn.q_proj.lora_A", "0.norm"), "no LoRA factor"),
        ({}, lambda t: dict([*t.items()][1:]), "lacks one of the two"),
        ({}, _each("lora_A", lambda w: w[:, :32].copy()), "made for another model"),
        ({}, _each("lora_A", lambda w: w[:2].copy()), "differ in rank"),
        ({}, _each("lora_B", lambda w: w * np.nan), "not finite"),
        ({}, _each("lora_B", lambda w: w * 1e6), "too large"),
    ],
)
def test_what_would_be_applied_wrongly_is_refused_by_name(base, tmp_path, settings, edit, cause):
    folder = tiny_adapter(base, tmp_path / "a", **settings)
    if edit:
        file = folder / "adapter_model.safetensors"
        save_file(edit(load_file(file)), file)
    with pytest.raises(MagError, match=rf"the adapter of \[models.a\]: .*{cause}"):
        engine_with(base, {"a": folder})


def test_what_is_no_adapter_is_refused(base, tmp_path):
    pickled = tmp_path / "pickled"
    pickled.mkdir()
    (pickled / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    for path, cause in (
        (base, "has no adapter_config.json"),
        (pickled, "save the adapter as safetensors"),
        (tiny_model(tmp_path), "is no LoRA adapter"),
        (tmp_path / "missing", "missing"),
    ):
        with pytest.raises(MagError, match=cause):
            engine_with(base, {"a": path})
