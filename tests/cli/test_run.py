"""`mag run` neither alters its prompt nor slows down without a word."""

import pytest

from tests.support.processes import mag


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_a_prompt_in_another_encoding_is_refused(encoding, tmp_path):
    (tmp_path / "prompt").write_text("Grüße", encoding)
    with (tmp_path / "prompt").open("rb") as prompt:
        result = mag("run", "model", "-", stdin=prompt)
    assert result.returncode == 1 and "the prompt is not UTF-8" in result.stderr


def test_a_remembered_limit_is_named(model, own_home):
    assert mag("limit", "--compute", 50).returncode == 0
    assert "limited to compute 50%" in mag("run", model, "hi", "--max-tokens", 1).stderr
