"""Tiny vision models with seeded random weights, pictures for them, and transformers' answers."""

import base64
import io
import json
import re
from dataclasses import dataclass

import gguf
import numpy as np
import torch
from PIL import Image, ImageDraw
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from tests.support.convert import convert, write_gguf
from tests.support.models import VOCABULARY, edit_json, tiny_model

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{% if p.type == 'image' %}IMAGE{% else %}{{ p.text }}"
    "{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_VIT = {"hidden_size": 64, "intermediate_size": 96, "patch_size": 4}
_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2}


@dataclass(frozen=True)
class Kind:
    family: str
    tokens: tuple  # the placeholder first
    shown: str
    vision: dict
    processor: dict
    projector: str
    text: tuple = ()


def _qwen(family):
    vision = _VIT | {"depth": 2, "num_heads": 2, "num_position_embeddings": 36}
    vision |= {"out_hidden_size": 64, "spatial_merge_size": 2, "temporal_patch_size": 2}
    processor = _HALVES | {"patch_size": 4, "size": {"shortest_edge": 4096, "longest_edge": 262144}}
    tokens = "<|image_pad|>", "<|vision_start|>", "<|vision_end|>"
    return Kind(
        family, tokens, tokens[1] + tokens[0] + tokens[2], vision, processor, "qwen3vl_merger"
    )


def _gemma(family, projector="gemma4v", whole="vision", **vision):
    if projector == "gemma4v":
        vision |= _VIT | _LAYERS | {"num_key_value_heads": 2, "head_dim": 32}
        vision["position_embedding_size"] = 840
    vision |= {"patch_size": 4, "pooling_kernel_size": 3}
    tokens = "<|image|>", "<|image>", "<image|>", "<pad>"
    text = ("use_bidirectional_attention", whole), ("pad_token_id", VOCABULARY + 3)
    return Kind(family, tokens, tokens[0], vision, {"patch_size": 4}, projector, text)


KINDS = {
    "qwen35": _qwen("qwen35"),
    "qwen4exp": _qwen("qwen4exp"),
    "gemma4": _gemma("gemma4", whole=None, use_clipped_linears=True),
    "gemma4moe": _gemma("gemma4moe", standardize=True),
    "gemma4unified": _gemma(
        "gemma4unified", "gemma4uv", mm_embed_dim=96, output_proj_dims=96, mm_posemb_size=280
    ),
    "smolvlm": Kind(
        "llama",
        ("<image>", "<fake_token_around_image>", "<global-img>", "<row_1_col_1>"),
        "<image>",
        _VIT | _LAYERS | {"image_size": 32, "hidden_act": "gelu_pytorch_tanh"},
        _HALVES | {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 32}},
        "idefics3",
        (("pad_token_id", 0),),
    ),
}
EVERY_KIND = KINDS | {"qwen35moe": _qwen("qwen35moe")}  # whose encoder is qwen35's


def picture(size=(120, 72), seed=0):
    """Shapes in colours, with no symmetry."""
    rng, image = np.random.default_rng(seed), Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(image)
    for shape in (draw.ellipse, draw.rectangle) * 6:
        corners = np.sort(rng.integers(0, size, (2, 2)), 0).ravel().tolist()
        shape(corners, tuple(rng.integers(0, 256, 3).tolist()))
    return image


def encoded(image, format="PNG", **options):
    image.save(content := io.BytesIO(), format, **options)
    return base64.b64encode(content.getvalue()).decode()


def image_part(image):
    url = image if isinstance(image, str) else f"data:image/png;base64,{encoded(image)}"
    return {"type": "image_url", "image_url": {"url": url}}


def user(*parts):
    """A message of Chat Completions, from texts and pictures."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else image_part(p) for p in parts]
    return {"role": "user", "content": content}


def tiny_vision_model(folder, name, seed=0, context=4096, **settings):
    """The folder of its safetensors, and its GGUF file, which has an mmproj file beside it."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    kind, size = EVERY_KIND[name], VOCABULARY + 4
    settings |= {"vocab_size": size, **dict(kind.text)}
    settings |= {"vocab_size_per_layer_input": size} if name == "gemma4" else {}
    settings |= {"sliding_window": 300} if name == "gemma4unified" else {}
    template = TEMPLATE.replace("IMAGE", kind.shown)
    path = tiny_model(
        folder, kind.family, "hf", context, seed=seed, template=template, settings=settings
    )
    tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
    tokenizer.add_special_tokens(list(kind.tokens))
    tokenizer.save(str(path / "tokenizer.json"))
    (folder / "gguf").mkdir()
    text_file = convert(path, folder / "gguf" / f"tiny-{name}.gguf", pre="gpt-2", kind="F32")

    config, tensors = (
        json.loads((path / "config.json").read_text()),
        load_file(path / "model.safetensors"),
    )
    if name == "smolvlm":
        config = {"model_type": "idefics3", "text_config": config, "scale_factor": 2}
        config |= {"tie_word_embeddings": False, "pad_token_id": 0}
        tensors = {n.replace("model.", "model.text_model.", 1): w for n, w in tensors.items()}
    config |= {"vision_config": kind.vision, "image_token_id": VOCABULARY}
    (path / "config.json").write_text(json.dumps(config))
    edit_json(path / "preprocessor_config.json", **kind.processor)
    with torch.device("meta"):
        outline = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(path))
    rng = np.random.default_rng(seed)
    visual = {
        n: _random(rng, n, tuple(w.shape))
        for n, w in outline.state_dict().items()
        if re.search("visual|vision|connector", n)
    }
    save_file(tensors | visual, path / "model.safetensors", {"format": "pt"})
    _write_mmproj(text_file.with_name("mmproj-F32.gguf"), kind, visual)
    return path, text_file


def _random(rng, name, shape):
    if name.endswith(("_min", "_max")):
        return np.array(rng.uniform(1, 2) * (-1 if name.endswith("min") else 1), np.float32)
    values = rng.standard_normal(shape, np.float32)
    if len(shape) == 1:
        return 0.2 * values + (0 if name.endswith("bias") else 0.4 if "q_norm" in name else 1)
    return values * (0.5 if "pos" in name else float(np.prod(shape[1:])) ** -0.5)


_GEMMA_NAMES = {
    "patch_embedder.input_proj": "v.patch_embd",
    "patch_embedder.position_embedding_table": "v.position_embd.weight",
    "std_": "v.std_",
    "patch_ln": "v.patch_norm.",
    "pos_norm": "v.patch_norm.3",
    "patch_dense": "v.patch_embd",
    "pos_embedding": "v.position_embd.weight",
    "(multimodal_embedder.)?embedding_projection": "mm.input_projection",
    "encoder.layers": "v.blk",
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
    "self_attn.o_proj": "attn_out",
    r"self_attn.(.)(_proj)?": r"attn_\1",
    r"mlp.(\w+)_proj": r"ffn_\1",
    r"\.linear": "",
}


def _mmproj_tensors(kind, visual):
    """Named and laid out as llama.cpp's converter has them."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2)
    merger = {"linear_fc1": "mm.0", "linear_fc2": "mm.2", "norm": "v.post_ln"}
    for name, w in visual.items():
        if kind.projector.startswith("gemma"):
            name = name.split(".", 2)[2]
            for old, new in _GEMMA_NAMES.items():
                name = re.sub(old, new, name)
            unified = kind.projector == "gemma4uv"
            if name == "v.patch_embd.weight" or name.startswith("v.patch_norm.1"):
                side = 12 if unified else 4
                w = np.moveaxis(w.reshape(*w.shape[:-1], side, side, 3), -1, -3)
                w = w.reshape(*w.shape[:-3], -1) if unified else w
            yield name, w.swapaxes(0, 1) if unified and "position" in name else np.atleast_1d(w)
        elif w.ndim == 5:
            yield from (("v.patch_embd.weight", w[:, :, 0]), ("v.patch_embd.weight.1", w[:, :, 1]))
        elif ".merger." in name:
            yield "{}.{}".format(merger[name.split(".")[-2]], name.split(".")[-1]), w
        else:
            name = name.replace("model.visual", "visual")
            yield names.get_name(name, (".weight", ".bias")), w


def _write_mmproj(path, kind, visual):
    v = kind.vision
    settings = {
        "projection_dim": 64,
        "patch_size": 4,
        "image_size": v.get("image_size", 24),
        "embedding_length": v.get("hidden_size") or v["mm_embed_dim"],
        "feed_forward_length": 96,
        "block_count": 2,
        "attention.head_count": 2,
        "attention.layer_norm_epsilon": 1e-6,
        **_HALVES,
    }
    if kind.projector == "idefics3":
        settings |= {"projector.scale_factor": 2, "preproc_image_size": 128}
    key = "clip.vision.projector_type" if "gemma" in kind.projector else "clip.projector_type"
    metadata = {f"clip.vision.{name}": value for name, value in settings.items()}
    metadata |= {"general.architecture": "clip", key: kind.projector}
    tensors = ((n, np.ascontiguousarray(w), "F32") for n, w in _mmproj_tensors(kind, visual))
    write_gguf(path, metadata, tensors)


def transformers_inputs(folder, name, text, images):
    """`text` is a rendered prompt, which has a placeholder for each image."""
    import transformers

    kind = KINDS[name]
    if name.startswith("qwen"):
        processor = transformers.Qwen2VLImageProcessorPil(**kind.processor)
        inputs = dict(processor(images, return_tensors="pt"))
        texts = [kind.tokens[0] * (int(grid.prod()) // 4) for grid in inputs["image_grid_thw"]]
    elif name == "smolvlm":
        processor = transformers.Idefics3ImageProcessorPil(**kind.processor)
        inputs = dict(processor([images], return_tensors="pt", return_row_col_info=True))
        whole = transformers.Idefics3Processor.__new__(transformers.Idefics3Processor)
        whole.image_token, whole.fake_image_token, whole.global_image_tag = kind.tokens[:3]
        whole.image_seq_len = 16
        texts = [whole.replace_image_token(inputs, i) for i in range(len(images))]
        del inputs["rows"], inputs["cols"]
    else:  # the unified model's own processor needs torchvision, and differs only by merging
        unified = name == "gemma4unified"
        options = {"patch_size": 12, "pooling_kernel_size": 1} if unified else kind.processor
        inputs = dict(transformers.Gemma4ImageProcessorPil(**options)(images, return_tensors="pt"))
        counts = inputs.pop("num_soft_tokens_per_image")
        texts = [kind.tokens[1] + kind.tokens[0] * int(n) + kind.tokens[2] for n in counts]
    pieces = text.split(kind.tokens[0])
    text = "".join(piece + own for piece, own in zip(pieces, [*texts, ""], strict=True))
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids, inputs


def transformers_logprobs(folder, name, text, images, reply):
    """The length of the prompt, and the log-probabilities from which each token of `reply` came."""
    from transformers import AutoModelForImageTextToText

    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    prompt, inputs = transformers_inputs(folder, name, text, images)
    tokens = torch.tensor([prompt + reply[:-1]])
    if name != "smolvlm":
        inputs["mm_token_type_ids"] = (tokens == VOCABULARY).int()
    with torch.no_grad():
        logits = model(tokens, **inputs, use_cache=False).logits[0, len(prompt) - 1 :]
    return len(prompt), logits.log_softmax(-1)
