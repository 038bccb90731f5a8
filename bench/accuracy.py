"""Divergences on real weights that take too long, or vary too much, for `tests/parity` to bound.

    python bench/accuracy.py smollm3 llama-cpp passages fp8

`llama-cpp` needs that project's tools, as the tests marked `peer` do.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache

from mag.bench import text
from mag.formats import open_checkpoint
from tests.support import oracles
from tests.support.convert import convert
from tests.support.logits import (
    PROSE,
    choices,
    loaded,
    mean_kl,
    prose_tokens,
    reference_logits,
    token_kl,
)
from tests.support.models import GRANITE, SMOLLM, edit_json, real_model

PASSAGE = 256  # tokens
BLOCK, E4M3 = 128, torch.float8_e4m3fn


def smollm3(scratch: Path) -> Iterator[str]:
    folder = real_model("HuggingFaceTB/SmolLM3-3B")
    tokens = prose_tokens(folder, 128)
    expected = oracles.transformers_logits(folder, tokens)
    with loaded(folder) as model:
        yield f"KL from transformers {mean_kl(expected, model.logits(tokens)):.2g}"


def llama_cpp(scratch: Path) -> Iterator[str]:
    """Granite at Q4_K_M in both engines, and each against that file's weights in float32."""
    quantize, path = oracles.llama_tool("llama-quantize"), scratch / "Q4_K_M.gguf"
    floats = convert(real_model(GRANITE), scratch / "f16.gguf", pre="refact")
    oracles.run(quantize, floats, path, "Q4_K_M")
    manual = open_checkpoint(path).tokenizer.encode(text.prose(10 * PASSAGE, 0), special=False)
    for name, tokens in (("manual", manual[:PASSAGE]), ("licence", prose_tokens(path, PASSAGE))):
        theirs, exact = oracles.llama_logits(path, tokens), reference_logits(path, tokens)
        with loaded(path, activations="auto") as model:
            ours = model.logits(tokens)
        with loaded(path, activations="f16") as model:
            wide = model.logits(tokens)
        same, clear = choices(theirs, ours)
        kl = mean_kl(theirs, ours)
        yield f"{name}: same {int(same[clear].sum())} of {int(clear.sum())}, KL {kl:.2g}"
        for engine, logits in (("llama.cpp", theirs), ("mag", ours), ("mag in f16", wide)):
            yield f"{name}: {engine} from float32 {mean_kl(exact, logits):.2g}"


class HalfCache(DynamicCache):
    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *args: object, **options: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return super().update(keys.half().float(), values.half().float(), *args, **options)


def passages(scratch: Path) -> Iterator[str]:
    """What `k8v8` costs Granite on the licence, beside what a float16 cache costs transformers."""
    folder = real_model(GRANITE)
    tokens = open_checkpoint(folder).tokenizer.encode(PROSE, special=False)
    reference = oracles.transformers_model(folder)
    with loaded(folder) as model, torch.no_grad():
        for start in range(0, len(tokens) - PASSAGE, PASSAGE // 2):
            passage = tokens[start : start + PASSAGE]
            coded = token_kl(model.logits(passage), model.logits(passage, kv="k8v8"))
            exact, rounded = (
                reference(torch.tensor([passage]), cache=cache).logits[0]
                for cache in (DynamicCache(), HalfCache())
            )
            yield (
                f"from token {start}: k8v8 mean {coded.mean():.2g}, median {coded.median():.2g}; "
                f"transformers with float16 KV {mean_kl(exact, rounded):.2g}"
            )


def in_fp8(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its codes, and a scale for each block."""
    rows, columns = weight.shape
    peaks = torch.nn.functional.max_pool2d(weight.float().abs()[None], BLOCK, ceil_mode=True)[0]
    scales = peaks / torch.finfo(E4M3).max
    each = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:rows, :columns]
    return (weight / each).to(E4M3), scales


def fp8(scratch: Path) -> Iterator[str]:
    """SmolLM2-135M with its layers' matrices rounded to FP8."""
    folder = real_model(SMOLLM)
    for file in folder.glob("*.json"):
        shutil.copyfile(file, scratch / file.name)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name], tensors[f"{name}_scale_inv"] = in_fp8(tensors[name])
    save_file(tensors, scratch / "model.safetensors")
    config = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    edit_json(scratch / "config.json", quantization_config=config)
    tokens, logits = prose_tokens(folder, 512), []
    for path, quantize in ((folder, "none"), (scratch, "none"), (scratch, "q8")):
        with loaded(path, quantize=quantize) as model:
            logits.append(model.logits(tokens))
    plain, as_it_is, at_q8 = logits
    yield f"KL from BF16 {mean_kl(plain, as_it_is):.2g}, and at q8 {mean_kl(plain, at_q8):.2g}"
    yield f"KL between the two {mean_kl(as_it_is, at_q8):.2g}"


PARTS: dict[str, Callable[[Path], Iterator[str]]] = {
    "smollm3": smollm3,
    "llama-cpp": llama_cpp,
    "passages": passages,
    "fp8": fp8,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=PARTS)
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch:
            for line in PARTS[part](Path(scratch)):
                print(f"{part}: {line}", flush=True)


if __name__ == "__main__":
    main()
