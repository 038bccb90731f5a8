"""Has one real agent open a picture with its own tool, and prints what the engine got as JSON.

It runs as `agent_task.py` does. The call is forced on the model, since no small one would make it.
"""

import json
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from mag.engine import Engine, EngineOptions, SamplingOptions
from mag.library import LocalModel
from tests.support.agent_task import raise_loopback, run_agent
from tests.support.engines import Script

TASK = "Open sign.png. What does the sign say?"
SIGN = Path("sign.png").absolute()
CALLS = {
    "claude-code": ("Read", {"file_path": str(SIGN)}),
    "codex": ("view_image", {"path": str(SIGN)}),
    "opencode": ("read", {"filePath": str(SIGN)}),
    "pi": ("read", {"path": str(SIGN)}),
    "oh-my-pi": ("read", {"path": str(SIGN), "i": "opening the picture"}),
    "cline": ("read_files", {"files": [{"path": str(SIGN)}]}),
    "hermes": ("vision_analyze", {"image_url": str(SIGN), "question": "What does it say?"}),
    "openclaw": ("read", {"path": str(SIGN)}),
}


def called(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def main(name, model, answers):
    """Unless the model `answers` for itself, its reply to the picture is forced too."""
    raise_loopback()
    sign, differences = Image.new("RGB", (600, 140), "yellow"), []
    ImageDraw.Draw(sign).text((40, 20), "EXIT 42", "black", font_size=90)
    sign.save(SIGN)
    calls = [CALLS[name]]

    def steered(request):
        prompt, text = tokenizer.decode(request.prompt), "Done."
        for image in request.images.images if request.images else ():
            seen = np.asarray(image.open().resize(sign.size), float)
            differences.append(float(np.abs(seen - np.asarray(sign)).mean()))
        if request.images and answers == "answers":
            return replace(request, sampling=SamplingOptions(temperature=0), max_tokens=24)
        if "<tools>" in prompt and calls:
            text = called(*calls.pop())
        elif '"name": "submit_and_exit"' in prompt:
            text = called("submit_and_exit", {"summary": "The picture was read.", "verified": True})
        tokens = [*tokenizer.encode(text, special=True), tokenizer.eos_id]
        return replace(request, constraint=Script(tokens))

    with ExitStack() as stack:
        engine = stack.enter_context(Engine(EngineOptions(tune=False, disk=0)))
        tokenizer = engine.add_model(LocalModel("seeing", Path(model))).tokenizer
        submit = engine.submit_together
        engine.submit_together = lambda pairs: submit([(steered(r), sink) for r, sink in pairs])
        return run_agent(stack, engine, name, "connect", TASK) | {"differences": differences}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
