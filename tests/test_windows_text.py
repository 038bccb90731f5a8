"""Text as Windows saves it gives the same result as clean UTF-8, or a message with the cause."""

import json

import pytest

from mag.engine.governor import limits
from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.server.access import keys
from tests.support.models import tiny_model

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]


def save_again(path, encoding):
    path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))


@pytest.fixture
def keys_file(tmp_path):
    with keys.editing(path := tmp_path / "keys.json") as entries:
        entries.append(keys.Entry.new("Zoë", keys.new_key()))
    return path


@pytest.mark.parametrize("encoding", UNICODE)
def test_keys_are_the_same(keys_file, encoding):
    before = keys.read_entries(keys_file)
    save_again(keys_file, encoding)
    assert keys.read_entries(keys_file) == before


def test_keys_in_a_legacy_code_page_are_not_called_damaged(keys_file):
    save_again(keys_file, "cp1252")
    with pytest.raises(keys.KeysError, match=r"keys\.json is not UTF-8 text: save it as UTF-8"):
        keys.read_entries(keys_file)


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_limits_are_the_same(tmp_path, encoding):
    limits.remember(path := tmp_path / "limits.json", {"compute": 50})
    before = limits.recall(path)
    save_again(path, encoding)
    assert limits.recall(path) == before != limits.recall(tmp_path / "absent.json")


@pytest.fixture
def folder(tmp_path):
    folder = tiny_model(tmp_path, format="hf")
    (folder / "chat_template.jinja").write_bytes("Grüße\n{{ messages }}".encode())
    return folder


@pytest.mark.parametrize("encoding", UNICODE)
def test_a_models_json_is_the_same(folder, encoding):
    def facts():
        checkpoint = open_checkpoint(folder)
        return checkpoint.tokenizer.encode(
            "Grüße", special=False
        ), checkpoint.tokenizer.chat_template

    before = facts()
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_bytes()), indent=1), "utf-8")
        save_again(path, encoding)
    save_again(folder / "chat_template.jinja", "utf-8-sig")
    assert facts() == before


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_template_in_another_encoding_is_refused(folder, encoding):
    save_again(folder / "chat_template.jinja", encoding)
    with pytest.raises(MagError, match=r"chat_template\.jinja is not UTF-8"):
        open_checkpoint(folder).tokenizer.encode("a", special=False)
