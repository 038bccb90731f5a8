"""LoRA adapters with seeded random weights, as PEFT and as llama.cpp's converter write them."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.convert import convert, write_gguf

# mag folds the first into other products, and peft refuses the last.
_NOT_ADAPTED = re.compile(r"kv_b_proj|\.experts\.|mixer\.out_proj")
NO_LAYER = r"^mtp\.|vision|visual"  # of the text model, though named like one


def trained_by_peft(base, folder, seed=0, **settings):
    """Saves one over every linear layer but the head, and returns the model that has it."""
    import peft
    import torch

    from tests.support.oracles import transformers_model

    model = transformers_model(base)
    linear = [
        name
        for name, module in model.named_modules()
        if type(module) is torch.nn.Linear and ".layers." in name and not _NOT_ADAPTED.search(name)
    ]
    settings = {"r": 4, "lora_alpha": 6, "target_modules": linear} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    random = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if ".lora_" in name:
            spread = weight.shape[1] ** -0.5 * (0.15 if ".lora_B" in name else 1)
            weight.data = spread * torch.randn(weight.shape, generator=random)
    model.save_pretrained(folder)
    return model.eval()


def tiny_adapter(base, folder, seed=0, *, modules=r"[qv]_proj|down_proj", rank=4, **settings):
    """A PEFT folder for a model's folder, made without peft. It changes the replies."""
    rng, tensors = np.random.default_rng(seed), {}
    for name, weight in load_file(base / "model.safetensors").items():
        if re.search(rf"({modules})\.weight$", name):
            module, (rows, columns) = f"base_model.model.{name[:-7]}", weight.shape
            tensors[f"{module}.lora_A.weight"] = rng.normal(0, columns**-0.5, (rank, columns))
            tensors[f"{module}.lora_B.weight"] = rng.normal(0, rank**-0.5, (rows, rank))
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: weight.astype(np.float32) for name, weight in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank} | settings
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def merged(base, adapter, folder):
    """The base with a plain adapter added into its weights."""
    shutil.copytree(base, folder)
    weights = load_file(base / "model.safetensors")
    factors = load_file(adapter / "adapter_model.safetensors")
    config = json.loads((adapter / "adapter_config.json").read_text())
    for name in (name for name in factors if "lora_A" in name):
        ending = re.search(r"layers\..*(?=\.lora_A)", name)[0] + ".weight"
        (own,) = (n for n in weights if n.endswith(f".{ending}") and not re.search(NO_LAYER, n))
        change = factors[name.replace("lora_A", "lora_B")] @ factors[name]
        weights[own] = weights[own] + config["lora_alpha"] / config["r"] * change
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def as_gguf(base, adapter, path, rank=4, alpha=10.0):
    """It factors what the adapter changes in the converted base, so it shares no map with mag."""
    converted = []
    with tempfile.TemporaryDirectory() as scratch:
        for folder in (base, merged(base, adapter, Path(scratch, "merged"))):
            keep = lambda metadata, tensors: converted.append((metadata, tensors))  # noqa: E731
            convert(folder, Path(scratch, "model.gguf"), pre="gpt-2", edit=keep)
    (metadata, before), (_, after) = converted
    tensors = []
    for name, weight in before.items():
        if (change := np.atleast_2d(after[name] - weight)).any():
            left, sizes, right = np.linalg.svd(change, full_matrices=False)
            kept = min(rank, len(sizes))
            b = left[:, :kept] * sizes[:kept] * kept / alpha
            for half, factor in (("a", right[:kept]), ("b", b)):
                tensors.append((f"{name}.lora_{half}", np.ascontiguousarray(factor), "F32"))
    header = {"general.architecture": metadata["general.architecture"], "general.type": "adapter"}
    return write_gguf(path, header | {"adapter.type": "lora", "adapter.lora.alpha": alpha}, tensors)
