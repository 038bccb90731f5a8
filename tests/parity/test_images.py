"""Prompts with images, from the conversation to the logits, against transformers in float32."""

import functools
import json

import pytest
import torch
from PIL import Image, ImageDraw

from mag.chat import ChatFormat
from mag.engine import Engine, EngineOptions
from mag.engine.scheduling import validation
from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.library.local import at_path
from mag.models import trace
from mag.models.vision import find_encoder
from mag.server.api.chat_completions import ChatCompletions
from tests.support.engines import DEVICES, ask
from tests.support.logits import token_kl
from tests.support.models import SMOLVLM, real_model
from tests.support.parity import MARGIN, ROUNDING
from tests.support.serving import real_server
from tests.support.vision import KINDS, picture, tiny_vision_model, transformers_logprobs, user

# The second is scaled up, and under M-RoPE the third is longer than a chunk.
PICTURES = [picture((120, 72), 0), picture((30, 51), 1), picture((190, 150), 2)]
MESSAGES = [
    user("Compare ", PICTURES[0], PICTURES[1], " and say which is larger."),
    {"role": "assistant", "content": "The first. " * 9},
    user(PICTURES[2], "And this?"),
]
RENDERED = (
    "<|im_start|>user\nCompare {0}{0} and say which is larger.<|im_end|>\n<|im_start|>assistant\n"
    + "The first. " * 9
    + "<|im_end|>\n<|im_start|>user\n{0}And this?<|im_end|>\n<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return functools.cache(lambda name: tiny_vision_model(tmp_path_factory.mktemp(name), name))


def divergence(files, name, format, device, monkeypatch):
    """KL at each token of a reply, over the whole vocabulary."""
    monkeypatch.setattr(validation, "MAX_LOGPROBS", 1000)
    folder, file = files(name)
    exact = {"quantize": "none", "activations": "f16", "kv": "f16"}
    with Engine(EngineOptions(device, tune=False, disk=0, draft="off", **exact)) as engine:
        model = engine.add_model(at_path(file if format == "gguf" else folder))
        chat = ChatFormat(model.tokenizer, lambda: find_encoder(model.checkpoint, model.graph))
        prompt = chat.prompt(ChatCompletions({"messages": MESSAGES}).ask.source)
        reply = ask(engine, prompt.tokens, 24, images=prompt.images, logprobs=model.vocabulary)
    assert reply.finished.reason == "length", reply.finished
    text = RENDERED.format(KINDS[name].shown)
    length, expected = transformers_logprobs(folder, name, text, PICTURES, reply.tokens)
    assert length == len(prompt.tokens)
    ours = torch.tensor([[score for _, score in sorted(t.alternatives)] for t in reply.sampled])
    return token_kl(expected, ours)


def limit(name):
    return MARGIN * ROUNDING[KINDS[name].family]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("format", ["hf", "gguf"])
@pytest.mark.parametrize("name", KINDS)
def test_a_reply_to_images_has_transformers_logits(files, name, format, device, monkeypatch):
    kl = divergence(files, name, format, device, monkeypatch)
    print(f"KL {name} {format}: mean {kl.mean():.1e}, worst {kl.max():.1e}")
    # On a GPU the encoder multiplies in bfloat16, which has three bits fewer than float16.
    assert kl.median() < limit(name) * (1 if device == "cpu" else 64)
    assert device != "cpu" or kl.max() < limit(name)


@pytest.mark.parametrize("name", ["qwen35", "gemma4", "gemma4unified", "smolvlm"])
def test_a_processor_that_treats_pixels_otherwise_is_refused(tmp_path, name):
    folder, _ = tiny_vision_model(tmp_path, name)
    path, gemma = folder / "preprocessor_config.json", name.startswith("gemma")

    def encoder(**changes):
        path.write_text(json.dumps(KINDS[name].processor | changes))
        checkpoint = open_checkpoint(folder)
        return find_encoder(checkpoint, trace(checkpoint).graph)

    assert encoder(do_resize=True, do_rescale=True, rescale_factor=0.00392157, do_normalize=True)
    for key, value in {
        "do_resize": False,
        "resample": 2,
        "do_rescale": False,
        "rescale_factor": 1 / 127.5,
        **({"image_mean": [0.5] * 3, "image_std": [0.5] * 3} if gemma else {"do_normalize": False}),
        **({"patch_size": 8, "merge_size": 4} if name == "qwen35" else {}),
    }.items():
        with pytest.raises(MagError, match=f"preprocessor_config.json sets {key} to"):
            encoder(**{"do_normalize": True, key: value})


@pytest.mark.weights
def test_smolvlm_replies_as_it_does_in_transformers():
    from transformers import AutoModelForImageTextToText, AutoProcessor

    folder = real_model(SMOLVLM)
    processor = AutoProcessor.from_pretrained(SMOLVLM)
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    sign, question = Image.new("RGB", (600, 140), "yellow"), "What does the sign say?"
    ImageDraw.Draw(sign).text((40, 20), "EXIT 42", "black", font_size=90)
    content = [{"type": "image"}, {"type": "text", "text": question}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[sign], return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, length:]
    with real_server(folder, quantize="none", kv="f16") as server:
        reply = server.openai.chat.completions.create(
            model="", messages=[user(sign, question)], temperature=0, max_tokens=12
        )
    said = reply.choices[0].message.content
    assert reply.usage.prompt_tokens == length and "42" in said
    assert said.strip() == processor.decode(tokens, skip_special_tokens=True).strip()
