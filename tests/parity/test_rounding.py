"""What quantised KV and quantised weights cost real models, against their 16-bit selves."""

from pydoc_data.topics import topics

import pytest

from mag.bench.quality import tokens_of
from mag.formats import open_checkpoint
from mag.kernels.ir.weights import DEFAULT_KV
from tests.support.logits import loaded, mean_kl, token_kl
from tests.support.models import GRANITE, SMOLLM, real_model

pytestmark = pytest.mark.weights


def manual_tokens(folder, count):
    tokens = open_checkpoint(folder).tokenizer.encode(topics["execmodel"], special=False)
    assert len(tokens) >= count
    return tokens[:count]


def kv_costs(hub_id, kind, count, kv):
    folder = real_model(hub_id)
    tokens = tokens_of(open_checkpoint(folder).tokenizer, kind, count)
    with loaded(folder) as model:
        return token_kl(*(model.logits(tokens, kv=each) for each in ("f16", kv)))


@pytest.mark.parametrize(
    ("kv", "kind", "limit"), [(DEFAULT_KV, "tools", 0.001), ("k8v4", "prose", 0.01)]
)
def test_kv_types(measured, kv, kind, limit):
    assert 0 < measured("KL", float(kv_costs(SMOLLM, kind, 384, kv).mean())) < limit


def test_the_default_kv_type_on_a_text_that_is_recited(measured):
    """The median, since rounding even to float16 tips Granite's recall over at a few tokens."""
    costs = kv_costs(GRANITE, "legal", 128, DEFAULT_KV)
    assert 0 < measured("median KL", float(costs.median())) < 0.002


def test_quantize(measured):
    folder = real_model(SMOLLM)
    tokens, logits = manual_tokens(folder, 256), {}
    for quantize in ("none", "q8", "q4"):
        with loaded(folder, quantize=quantize) as model:
            logits[quantize] = model.logits(tokens)
    assert 0 < measured("KL of q8", mean_kl(logits["none"], logits["q8"])) < 0.01
    assert 0 < measured("KL of q4", mean_kl(logits["none"], logits["q4"])) < 0.5
