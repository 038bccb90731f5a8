"""The soak's models, with random weights, and the config.toml that serves them."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import gguf
import numpy as np
import reference_model as reference
from reference_model import F32, Recipe, Spec, matrix, norm

from mag.formats import open_checkpoint
from mag.kernels.ir.weights import DEFAULT_KV
from mag.kernels.planning.cost import ModelCost
from mag.kernels.planning.device import DeviceProfile
from mag.models import trace
from soaking.asks import Json

HYBRID, PLAIN, EMBEDDER = "hybrid", "plain", "embedder"
ADAPTERS = {HYBRID: ("hybrid-a", "hybrid-b"), PLAIN: ("plain-a",)}
CONTEXT = 1024
_WIDTH, _VOCABULARY, _RANK = 512, 2048, 8
_IMAGE = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
_INFILL = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"
_TEMPLATE = reference.TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{% if p.type == 'image' %}" + "".join(_IMAGE) + "{% else %}{{ p.text }}{% endif %}"
    "{% endfor %}{% endif %}",
)


def write_all(home: Path, experts: int) -> int:
    """Gives the bytes of the hybrid's experts, without those of its MTP head."""
    folder, hybrid, plain = home / "config", _hybrid(experts), _dense("llama")
    folder.mkdir()
    embedder = _dense("qwen3")
    embedder = embedder._replace(settings=embedder.settings | {"pooling_type": 3})
    tables = []
    for name, recipe in {HYBRID: hybrid, PLAIN: plain, EMBEDDER: embedder}.items():
        settings = recipe.settings | {"context_length": CONTEXT}
        own = {f"{recipe.architecture}.{key}": value for key, value in settings.items()}
        _write(folder / f"{name}.gguf", recipe.architecture, own, recipe.tensors, tokenizer=True)
        tables.append(f'[models.{name}]\nmodel = "./{name}.gguf"')
        tables += ["pin = true"] * (name == EMBEDDER)
        for adapter in ADAPTERS.get(name, ()):
            own = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 8.0}
            _write(folder / f"{adapter}.lora", recipe.architecture, own, _factors(recipe))
            tables.append(f'[models.{adapter}]\nmodel = "{name}"\nadapter = "./{adapter}.lora"')
    _write(folder / f"mmproj-{HYBRID}-F32.gguf", "clip", *_encoder())
    (folder / "config.toml").write_text("\n".join(tables))
    tensors = gguf.GGUFReader(folder / f"{HYBRID}.gguf").tensors
    return sum(t.n_bytes for t in tensors if "_exps" in t.name and "blk.4." not in t.name)


def offloading_bytes(home: Path) -> int:
    """By mag's estimate, a GPU with so much room holds the hybrid with half of its experts."""
    cost = ModelCost.of(
        trace(open_checkpoint(home / "config" / f"{HYBRID}.gguf")).graph, DEFAULT_KV
    )
    gpu = DeviceProfile("gpu", "", 0, None, "estimated", "", opened=True)
    return round(cost.memory_bytes(gpu, CONTEXT) - cost.total.experts / 2)


def _ends() -> list[Spec]:
    return [
        Spec("token_embd.weight", (_VOCABULARY, _WIDTH), reference.Q8_0, 0.0, 1.0),
        norm("output_norm", _WIDTH),
        matrix("output", _VOCABULARY, _WIDTH, gain=3.0),
    ]


def _hybrid(experts: int) -> Recipe:
    recipe = reference.qwen(False, sizes=(4, _WIDTH, 4, 2, 2, 4, 256, experts, 4))
    # Stronger attention, so that an image far back in the prompt still shows in the logits.
    layers = [s._replace(std=s.std * (6 if "attn_output" in s.name else 1)) for s in recipe.tensors]
    return reference.with_mtp(recipe._replace(vocab=_VOCABULARY, tensors=_ends() + layers[3:]))


def _dense(architecture: str) -> Recipe:
    def layer(_: int) -> Iterator[Spec]:
        yield from (norm(f"{x}_norm", _WIDTH) for x in ("attn", "ffn"))
        yield from (matrix(f"attn_{x}", 256, _WIDTH, gain=1.5) for x in "kv")
        yield from (norm(f"attn_{x}_norm", 128) for x in "qk" if architecture == "qwen3")
        for name in ("attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            yield matrix(name, _WIDTH, _WIDTH)

    settings = reference.common(3, _WIDTH, 4, 2, 128) | {"feed_forward_length": _WIDTH}
    return Recipe(architecture, _VOCABULARY, settings, _ends() + reference.blocks(3, layer))


def _factors(recipe: Recipe) -> Iterator[Spec]:
    """Of a LoRA adapter over the layers' mixers."""
    adapted = tuple(f"{name}.weight" for name in ("attn_qkv", "attn_q", "attn_v", "attn_output"))
    for name, shape, *_ in recipe.tensors:
        if name.endswith(adapted) and not name.startswith("blk.4."):
            yield Spec(f"{name}.lora_a", (_RANK, shape[1]), F32, 0.0, shape[1] ** -0.5)
            yield Spec(f"{name}.lora_b", (shape[0], _RANK), F32, 0.0, 0.5 * _RANK**-0.5)


def _encoder() -> tuple[Json, list[Spec]]:
    """Qwen's, with one layer. A token is 8 by 8 pixels."""
    inner, patch = 64, 4
    settings = {"embedding_length": inner, "feed_forward_length": inner, "block_count": 1}
    settings |= {"patch_size": patch, "image_size": 6 * patch, "projection_dim": _WIDTH}
    settings |= {"attention.head_count": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    shapes = {"v.patch_embd": (inner, 3, patch, patch), "v.blk.0.attn_qkv": (3 * inner, inner)}
    shapes |= {f"v.blk.0.{name}": (inner, inner) for name in ("attn_out", "ffn_up", "ffn_down")}
    shapes |= {"mm.0": (4 * inner, 4 * inner), "mm.2": (_WIDTH, 4 * inner)}
    tensors = [matrix(name, *shape, kind=F32) for name, shape in shapes.items()]
    tensors += [norm(name, inner) for name in ("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln")]
    tensors += [Spec(s.name.replace("weight", "bias"), s.shape[:1], F32, 0.0, 0.1) for s in tensors]
    tensors.append(tensors[0]._replace(name="v.patch_embd.weight.1"))
    tensors.append(matrix("v.position_embd", 36, inner, kind=F32))
    metadata = {f"clip.vision.{key}": value for key, value in settings.items()}
    return metadata | {"clip.projector_type": "qwen3vl_merger"}, tensors


def _write(
    path: Path, architecture: str, metadata: Json, tensors: Iterable[Spec], tokenizer: bool = False
) -> None:
    writer, rng = (
        gguf.GGUFWriter(path, architecture),
        np.random.default_rng(list(path.name.encode())),
    )
    types = gguf.GGUFValueType
    for key, value in metadata.items():
        writer.add_key_value(
            key, value, types.UINT32 if type(value) is int else types.get_type(value)
        )
    if tokenizer:
        reference.add_tokenizer(writer, _VOCABULARY, _IMAGE + _INFILL, _TEMPLATE)
    for spec in tensors:
        writer.add_tensor(spec.name, reference.random_tensor(rng, spec), raw_dtype=spec.kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
