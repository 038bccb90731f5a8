"""Against transformers, for families that between them have nearly every op.

MAG_TEST_VULKAN=all runs all of `tests/parity`.
"""

import pytest

from tests.parity import test_transformers
from tests.parity.conftest import measured  # noqa: F401

CASES = "qwen35moe-2-values-a-key", "gemma4moe", "nemotron_h_moe", "qwen4exp", "glm4moelite"


@pytest.mark.vulkan
@pytest.mark.parametrize("case", CASES)
def test_a_family_matches_transformers(tmp_path, measured, case):  # noqa: F811
    test_transformers.test_random_models_match_in_both_formats(tmp_path, measured, case, "vulkan")
