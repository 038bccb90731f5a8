"""What quantised KV and quantised weights cost real models, against their 16-bit selves.

The text is a chapter of Python's reference manual, and not the licence that other tests read.
Granite recites the licence from memory (0.2 nats a token), and there a few tokens at which recall
tips over make up the mean: k8v4 gives 0.05, in the PyTorch reference as in the kernels.
"""

from pydoc_data.topics import topics

import pytest

from mag.formats import open_checkpoint
from tests.support.logits import loaded, mean_kl
from tests.support.models import GRANITE, SMOLLM, real_model

pytestmark = pytest.mark.weights


def manual_tokens(folder, count):
    tokens = open_checkpoint(folder).tokenizer.encode(topics["execmodel"], special=False)
    assert len(tokens) >= count
    return tokens[:count]


@pytest.mark.parametrize(("hub_id", "count", "limit"), [(SMOLLM, 1024, 0.01), (GRANITE, 320, 0.02)])
def test_k8v4(measured, hub_id, count, limit):
    """Granite is slow, and its KL is no lower over 320 tokens (0.011) than over 1,024 (0.010)."""
    folder = real_model(hub_id)
    tokens = manual_tokens(folder, count)
    with loaded(folder) as model:
        exact, rounded = (model.logits(tokens, kv=kv) for kv in ("f16", "k8v4"))
    assert 0 < measured("KL", mean_kl(exact, rounded)) < limit


def test_quantize(measured):
    folder = real_model(SMOLLM)
    tokens, logits = manual_tokens(folder, 256), {}
    for quantize in ("none", "q8", "q4"):
        with loaded(folder, quantize=quantize) as model:
            logits[quantize] = model.logits(tokens)
    assert 0 < measured("KL of q8", mean_kl(logits["none"], logits["q8"])) < 0.01
    assert 0 < measured("KL of q4", mean_kl(logits["none"], logits["q4"])) < 0.5
