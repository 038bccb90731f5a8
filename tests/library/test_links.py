"""What people paste as a MODEL, and revisions."""

import json

import pytest

from mag import library
from mag.errors import MagError
from mag.library import LocalModel, cache, catalog
from mag.library.matching import find_among, is_known
from tests.support import ollama
from tests.support.convert import write_gguf
from tests.support.models import tiny_model
from tests.support.processes import mag

REPO, FILE = "org/m-GGUF", "m-Q6_K.gguf"
PAGE, OTHER = f"https://huggingface.co/{REPO}", "d1" * 20


@pytest.mark.parametrize(
    ("link", "quant"),
    [
        (f"hf.co/{REPO}:Q6_K", "Q6_K"),
        (f"hf.co/{REPO}:latest", "UD-Q4_K_XL"),
        (f"hf.co/{REPO}:{FILE}", "Q6_K"),
        (f"huggingface.co/{REPO}", "UD-Q4_K_XL"),
        (f"HTTPS://www.HuggingFace.co/{REPO}/#usage", "UD-Q4_K_XL"),
        (f" {PAGE}:q8_0\n", "Q8_0"),
        (f"{PAGE}/tree/main", "UD-Q4_K_XL"),
        (f"{PAGE}/tree/main/Q8_0", "Q8_0"),
        (f"{PAGE}/blob/main/README.md", "UD-Q4_K_XL"),
        (f"{PAGE}/blob/main/{FILE}", "Q6_K"),
        (f"{PAGE}/blob/main/Q8_0/m-Q8_0-00002-of-00003.gguf", "Q8_0"),
        (f"{PAGE}/resolve/main/m%2DQ6_K.gguf?download=true", "Q6_K"),
        (f"{PAGE}?show_file_info={FILE}", "Q6_K"),
        (f"hf://{REPO}/{FILE}", "Q6_K"),
    ],
)
def test_a_link_is_pulled_found_matched_and_removed(hub, quants, link, quant):
    model = library.resolve(link)
    assert model.id == f"{REPO}:{quant}" and library.installed() == [model]
    hub.requests.clear()
    assert library.resolve(link) == model and not hub.requests
    stranger = LocalModel("org/other:Q6_K", quants / "other.gguf")
    assert find_among(link, [stranger, model]) == model
    assert library.remove(link)[0] == model.id and not cache.folder_of(REPO).exists()


def test_a_link_to_safetensors_or_to_the_mirror_means_the_repository(tmp_path, hub):
    hub.publish("org/tiny", tiny_model(tmp_path, format="hf"))
    model = library.resolve("https://huggingface.co/org/tiny/blob/main/model.safetensors")
    assert model.id == "org/tiny" and library.resolve(f"{hub.url}/org/tiny/tree/main") == model


def test_a_link_to_one_file_stands_for_no_other(quants):
    other, link = library.resolve(f"{REPO}:Q8_0"), f"{PAGE}/blob/main/{FILE}"
    assert find_among(link, [other]) is None
    for name in (link, f"{PAGE}/blob/main/mmproj-F16.gguf"):
        with pytest.raises(MagError, match="has not downloaded"):
            library.remove(name)
    assert library.resolve(link).path.name == FILE


def test_a_request_that_links_to_a_known_model_names_it():
    assert is_known(f"hf.co/{catalog.entries()['qwen3.6-27b'].repo}:Q6_K_XL")
    assert not is_known("https://example.invalid/a/b") and not is_known("hf.co/org/unheard-of")
    assert find_among("https://[/a/b", []) is None


@pytest.mark.parametrize("revision", ["tree/v2", "tree/refs%2Fpr%2F7", f"commit/{OTHER}"])
def test_a_revision_is_kept_apart_from_the_main_branch(hub, quants, revision):
    theirs = (quants / "m-UD-Q4_K_XL.gguf").read_bytes()
    for branch in ("v2", "refs/pr/7"):
        hub.branches[REPO, branch] = OTHER, {FILE: theirs}
    link, main = f"{PAGE}/{revision}", library.resolve(f"{REPO}:Q6_K")
    assert find_among(link, [main]) is None
    model = library.resolve(link)
    assert model.path.read_bytes() == theirs and find_among(link, [model]) == model
    hub.requests.clear()
    assert (library.resolve(link), library.resolve(main.id)) == (model, main) and not hub.requests
    assert library.remove(link) == (model.id, len(theirs))
    assert library.installed() == [main] and main.path.exists()
    library.remove(main.id)
    assert not cache.folder_of(REPO).exists()


def test_a_link_to_main_never_gets_another_branch(hub, quants):
    hub.branches[REPO, "v2"] = OTHER, {FILE: (quants / "m-UD-Q4_K_XL.gguf").read_bytes()}
    library.resolve(f"{PAGE}/blob/v2/{FILE}")
    path = library.resolve(f"{PAGE}/blob/main/{FILE}").path
    assert path.read_bytes() == (quants / FILE).read_bytes()


@pytest.mark.parametrize(
    ("link", "cause"),
    [
        ("https://example.invalid/org/m/resolve/main/m.gguf", "not from 'example.invalid'"),
        ("https://huggingface.co.example.invalid/org/m", "only from Hugging Face"),
        ("https://huggingface.co@example.invalid/org/m", "not from 'example.invalid'"),
        ("ollama.com/library/qwen3", "not from 'ollama.com'"),
        ("file:///models/m.gguf", "starts with file://"),
        ("hf.co/org", "not a link to a model"),
        ("https://me:secret@huggingface.co/datasets/org/m?token=secret", "not a link to a model"),
        ("https://huggingface.co/collections/org/m", "not a link to a model"),
        (f"{PAGE}/tree/..%2F..%2Fx", "not a link to a model"),
        (f"{PAGE}/blob/main/../../mtp-x.gguf", "not a link to a model"),
        (f"{PAGE}/blob/main/\x1b[2J.gguf", "not a link to a model"),
        (f"{PAGE}/blob/main/{'x' * 3000}", "not a link to a model"),
    ],
    ids=lambda value: ascii(value[:50]),
)
def test_any_other_link_is_refused_without_a_request(link, cause, monkeypatch):
    monkeypatch.setattr(library, "fetch", lambda *_: pytest.fail("it downloads"))
    for command in (library.resolve, library.remove):
        with pytest.raises(MagError, match=cause) as refusal:
            command(link)
        assert "secret" not in str(refusal.value) and str(refusal.value).isprintable()


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("blob/main/absent.gguf", "no GGUF model at 'absent.gguf': it has UD-Q4_K_XL, Q6_K, Q8_0"),
        ("blob/main/mmproj-F16.gguf", "is a vision encoder, which comes with its model"),
        ("tree/gone", "has no revision gone: name it without one"),
    ],
)
def test_a_link_that_leads_to_no_model_says_why(hub, quants, ending, cause):
    hub.vanished.add("gone")
    with pytest.raises(MagError, match=cause):
        library.resolve(f"{PAGE}/{ending}")
    assert not hub.downloads


def test_ollamas_copy_spares_a_download_but_gives_way_to_one(tmp_path, hub, quants, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "ollama"))
    (manifest := store / "manifests/hf.co" / REPO / "Q6_K").parent.mkdir(parents=True)
    ollama.keep(store, "m:latest", quants / FILE).rename(manifest)
    assert library.resolve(f"hf.co/{REPO}:Q6_K").path == manifest and not hub.requests
    assert library.resolve(f"{REPO}:Q6_K") == library.resolve(f"hf.co/{REPO}:Q6_K")


def mend(error):
    return str(error.value).split("`mag pull ")[1].partition("`")[0]


def test_a_vanished_pin_fetches_nothing_and_gives_a_command_that_works(tmp_path, hub):
    entry = catalog.entries()["qwen3.6-27b"]
    files = (*entry.file_names("UD-Q4_K_XL"), "Qwen3.6-27B-Q4_K_M.gguf")
    hub.repositories[entry.repo] = dict.fromkeys(files, tiny_model(tmp_path).read_bytes())
    hub.vanished.add(entry.revision)
    with pytest.raises(MagError, match="no longer has the revision") as error:
        library.resolve(entry.id)
    assert not hub.downloads
    model = library.resolve(mend(error))
    assert model.path.name == files[0] and library.resolve(entry.id, download=False) == model


def test_so_does_a_drafters(tmp_path, hub):
    drafter = catalog.CatalogDrafter("mtp", REPO, "MTP/mtp-m-Q8_0.gguf", OTHER)
    data = write_gguf(tmp_path / "d.gguf", {"general.architecture": "dflash"}).read_bytes()
    hub.repositories[REPO], hub.vanished = {drafter.file: data}, {OTHER}
    with pytest.raises(MagError, match="no longer has the revision") as error:
        library.resolve_drafter(drafter)
    path = library.resolve(mend(error)).path
    assert library.resolve_drafter(drafter, download=False) == path
    assert library.remove(mend(error))[1] == len(data)


def test_an_adapter_is_no_model(hub):
    config = json.dumps({"peft_type": "LORA", "base_model_name_or_path": "org/base"}).encode()
    hub.repositories["org/lora"] = {"adapter_config.json": config, "adapter_model.safetensors": b""}
    with pytest.raises(MagError, match=r"is a LoRA adapter.*`adapter`.*docs/serving\.md"):
        library.resolve("org/lora")


def test_the_commands_take_a_link(hub, quants):
    link = f"{PAGE}/resolve/main/{FILE}?download=true"
    pulled = mag("pull", link)
    assert pulled.stdout.endswith(f"{FILE}\n") and f"downloading {FILE}:" in pulled.stderr
    assert f"removed {REPO}:Q6_K" in mag("rm", link).stdout
