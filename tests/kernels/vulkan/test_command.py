"""The real `mag` command on Vulkan. The validation layer prints what it finds to stdout."""

import json
import os
import subprocess
import sys

import httpx
import pytest

from mag.kernels.checks import verdicts
from tests.support.models import SMOLLM, real_model
from tests.support.processes import mag, record_of, started

pytestmark = [pytest.mark.vulkan, pytest.mark.long]
MISUSE = """
from tests.support.backends import vulkan
gpu = vulkan()._gpu
gpu.fill(gpu.take(1 << 20), 2 << 20, 0)
"""


@pytest.mark.timeout(2400)
def test_the_doctor_passes_every_case():
    result = mag("doctor", "--device", "vulkan", "--json", timeout=2400)
    assert "Validation" not in result.stdout, result.stdout[:3000]
    report = json.loads(result.stdout)
    found = {finding["subject"]: finding["found"] for finding in report["findings"]}
    assert result.returncode == 0 and report["ok"], report
    assert found["kernels"].startswith(f"{verdicts.COUNT} of {verdicts.COUNT} cases match")
    assert found["backend"].startswith("vulkan: ")


@pytest.mark.weights
def test_a_real_model_answers_as_on_the_cpu(tmp_path):
    question = {"role": "user", "content": "What is the capital of France?"}
    request = {"messages": [question], "temperature": 0, "max_tokens": 12}

    def answer(device):
        flags = "--device", device, "--port", 0, "--activations", "f16", "--no-tune"
        with (
            (tmp_path / device).open("w+") as output,
            started("serve", real_model(SMOLLM), *flags, stdout=output, stderr=output) as server,
        ):
            url = f"{record_of(server).url}/v1/chat/completions"
            reply = httpx.post(url, json=request, timeout=900).raise_for_status().json()
        assert "Validation" not in (said := (tmp_path / device).read_text()), said
        return reply["choices"][0]["message"]["content"]

    assert "Paris" in (text := answer("vulkan")) and text == answer("cpu")


def test_the_validation_layer_is_heard():
    if "validation" not in os.environ.get("VK_INSTANCE_LAYERS", ""):
        pytest.skip("needs the validation layer")
    command = [sys.executable, "-c", MISUSE]
    said = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120).stdout
    assert said.startswith("Validation Error") and "vkCmdFillBuffer" in said
