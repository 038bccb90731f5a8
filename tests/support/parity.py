"""How far a tiny random model may be from transformers: its measured rounding, times a margin."""

from tests.support.configs import routes
from tests.support.logits import token_kl

# KL a token over 512 tokens, with weights and `half` values rounded to float16: the worst among a
# family's cases in tests/parity. It is the mean, or with routed experts, the median.
ROUNDING = {
    "llama": 2.0e-6,
    "granite": 4.1e-7,
    "granitemoe": 2.8e-7,
    "qwen2": 1.9e-6,
    "qwen3": 1.7e-6,
    "qwen3moe": 9.1e-7,
    "qwen35": 9.2e-6,
    "qwen35moe": 7.3e-6,
    "smollm3": 5.9e-6,
    "ministral3": 1.6e-6,
    "qwen3next": 1.6e-6,
    "glm4moe": 1.8e-6,
    "minimax_m2": 1.2e-6,
    "gpt_oss": 7.3e-7,
    "qwen4exp": 2.6e-6,
    "qwen4moe": 3.8e-6,
    "qwen4": 4.3e-6,
    "glm4moelite": 2.6e-6,
    "gemma4": 4.7e-6,
    "gemma4unified": 9.1e-7,
    "gemma4moe": 9.2e-7,
    "lfm2": 5.2e-6,
    "lfm2moe": 2.6e-6,
    "nemotron_h": 4.8e-6,
    "nemotron_h_moe": 2.6e-6,
}
MARGIN = 8  # KL grows with the square of an error, so this allows errors under three times as large
# Rounding turns a few ties between experts or an indexer's blocks. Those tokens make up the mean:
# at worst 1.9e-4.
TIES = 4 * 1.9e-4


def share_of_limit(family, expected, actual):
    """Below 1 if the logits agree."""
    kl, limit = token_kl(expected, actual), MARGIN * ROUNDING[family]
    if routes(family) or family == "qwen4":
        return max(float(kl.mean()) / TIES, float(kl.median()) / limit)
    return float(kl.mean()) / limit
