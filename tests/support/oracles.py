"""What other implementations make of the same files."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

_PEER_LOGITS = """
import json, sys, llama_cpp, numpy
tokens = json.load(sys.stdin)
model = llama_cpp.Llama(sys.argv[1], n_ctx=512, logits_all=True, verbose=False,
                        n_threads=1, n_threads_batch=1)
model.eval(tokens)
numpy.save(sys.argv[2], model.scores[: len(tokens)])
"""


def transformers_model(folder, dtype=torch.float32):
    """With every tensor taken from the folder."""
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True
    )
    head = f"model.layers.{model.config.get_text_config().num_hidden_layers}."  # GLM's, for MTP
    assert not report["missing_keys"] and all(n.startswith(head) for n in report["unexpected_keys"])
    return model


def transformers_logits(folder, tokens):
    """In float32. One layer at a time is held so, which spares a real model gigabytes."""
    stored = json.loads((Path(folder) / "config.json").read_text())
    narrow = "bfloat16" in (stored.get("dtype"), stored.get("torch_dtype"))
    model = transformers_model(folder, torch.bfloat16 if narrow else torch.float32)
    if narrow:
        layers, model.model.layers = model.model.layers, torch.nn.ModuleList()
        model.float().model.layers = layers
        for layer in layers:
            layer.register_forward_pre_hook(lambda layer, *_: layer.float() and None)
            layer.register_forward_hook(lambda layer, *_: layer.to("meta") and None)
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0]


def llama_tool(name):
    tool = shutil.which(name, path=os.environ.get("MAG_TEST_LLAMA_BIN")) or shutil.which(name)
    if not tool:
        pytest.skip(f"needs {name}, on PATH or in MAG_TEST_LLAMA_BIN")
    return tool


def llama_python():
    if python := os.environ.get("MAG_TEST_PEER_PYTHON"):
        return python
    if not importlib.util.find_spec("llama_cpp"):
        pytest.skip("needs llama-cpp-python, here or in the interpreter MAG_TEST_PEER_PYTHON")
    return sys.executable


def run(*command, text=""):
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def llama_tokens(path, text):
    options = "--ids", "--stdin", "--no-bos", "--no-escape", "--log-disable"
    return json.loads(run(llama_tool("llama-tokenize"), "-m", path, *options, text=text))


def llama_logits(path, tokens):
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "logits.npy"
        run(llama_python(), "-c", _PEER_LOGITS, path, out, text=json.dumps(tokens))
        return torch.from_numpy(np.load(out))
