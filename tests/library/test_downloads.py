import json
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir

from mag import library
from mag.cli.downloads import pull
from mag.errors import MagError
from mag.library import cache, repository, transfer
from tests.support.convert import write_gguf
from tests.support.disk import disk_full_after
from tests.support.models import tiny_model
from tests.support.processes import mag, started, wait_for

REPO, MODEL, FILE = "org/m-GGUF", "org/m-GGUF:Q6_K", "m-Q6_K.gguf"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(transfer, "_PAUSES", (0, 0))


def contents(tmp_path):
    found = (tmp_path / "cache").glob("models--*/**/*")
    return {path: path.read_bytes() for path in found if not path.is_dir()}


def partials():
    return list(cache.folder_of(REPO).glob("blobs/*.incomplete"))


def abandon(model):
    def give_up(done, total):
        if done > 0.2 * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        library.resolve(model, progress=give_up)


def test_a_killed_download_is_not_listed_and_resumes(hub, quants):
    whole = hub.repositories[REPO][FILE]
    hub.stall_at = int(0.6 * len(whole))
    with started("pull", MODEL):
        wait_for(lambda: any(p.stat().st_size > len(whole) / 4 for p in partials()))
        with pytest.raises(MagError, match="is being downloaded"):
            library.remove(MODEL)
    assert library.installed() == []
    kept, hub.stall_at = partials()[0].stat().st_size, None
    done = mag("pull", MODEL)
    assert done.returncode == 0 and "downloading" in done.stderr
    assert hub.starts == [0, kept] and not partials()
    (model,) = library.installed()
    assert done.stdout == f"{model.path}\n" and model.path.read_bytes() == whole
    assert f"removed {MODEL}" in mag("rm", REPO).stdout
    assert not cache.folder_of(REPO).exists()


@pytest.mark.parametrize("writes", range(3))  # the record, the blob, the record again
def test_a_disk_that_fills_up_is_named_and_the_download_carries_on(hub, quants, writes):
    with disk_full_after(writes), pytest.raises(MagError, match=r"No space.*free some.*HF_HUB"):
        library.resolve(MODEL)
    assert library.installed() == []
    assert library.resolve(MODEL).path.read_bytes() == hub.repositories[REPO][FILE]
    assert hub.starts == [0]


def test_a_damaged_record_hides_no_model_and_deletes_none(hub, quants):
    model = library.resolve(MODEL)
    (cache.folder_of(REPO) / "mag-downloads.json").write_text('{"version')
    with pytest.raises(MagError, match=r"mag-downloads\.json is damaged: delete it"):
        library.remove(MODEL)
    assert library.installed() == [model] == [library.resolve(MODEL)]


def test_dropped_connections_are_taken_up_again(hub, quants):
    hub.most_bytes = 20_000
    assert library.resolve(MODEL).path.read_bytes() == (quants / FILE).read_bytes()
    assert hub.starts[:3] == [0, 20_000, 40_000]


def test_a_large_file_comes_in_ranges(hub, quants, monkeypatch):
    monkeypatch.setattr(transfer, "_RANGE_BYTES", 30_000)
    assert library.resolve(MODEL).path.read_bytes() == (quants / FILE).read_bytes()
    assert hub.starts[:2] == [0, 30_000]


def test_a_hub_that_sends_nothing_is_given_up(hub, quants):
    hub.most_bytes = 0
    with pytest.raises(MagError, match=r"broke off .*carries on"):
        library.resolve(MODEL)


@pytest.mark.parametrize("trouble", ["no ranges", "wrong bytes", "too long"])
def test_a_part_that_cannot_be_used_is_fetched_again(hub, quants, trouble):
    abandon(MODEL)
    whole = (quants / FILE).read_bytes()
    part = {"no ranges": whole[:999], "wrong bytes": bytes(999), "too long": whole * 2}[trouble]
    partials()[0].write_bytes(part)
    hub.ranges = trouble != "no ranges"
    assert library.resolve(MODEL).path.read_bytes() == whole


@pytest.mark.parametrize("damage", [lambda data: data[::-1], lambda data: data + b"more"])
def test_a_damaged_file_is_never_put_in_place(hub, quants, damage):
    hub.damage = damage
    with pytest.raises(MagError, match="arrived damaged"):
        library.resolve(MODEL)
    assert library.installed() == [] and not list(cache.folder_of(REPO).glob("blobs/*"))


def test_room_for_all_shards_is_checked_first(hub, quants, monkeypatch):
    free = repository._SPARE_BYTES + sum(p.stat().st_size for p in (quants / "Q8_0").iterdir()) - 1
    monkeypatch.setattr(repository, "describe_disk", lambda _: SimpleNamespace(free_bytes=free))
    with pytest.raises(MagError, match=r"needs 0\.25 GiB of disk.*free"):
        library.resolve(f"{REPO}:Q8_0")
    assert not hub.downloads and not cache.folder_of(REPO).exists()


def test_the_hubs_own_client_finds_what_mag_downloaded(tmp_path, quants):
    path = library.resolve(MODEL).path
    assert hf_hub_download(REPO, FILE, local_files_only=True) == str(path)
    assert not scan_cache_dir(tmp_path / "cache").warnings


def test_a_listed_path_cannot_lead_out_of_the_cache(hub):
    hub.repositories[REPO] = {"../../../m-Q6_K.gguf": b"GGUF"}
    with pytest.raises(MagError, match="has no GGUF files"):
        library.resolve(MODEL)


def test_removing_one_variant_leaves_the_others(quants):
    kept, gone = library.resolve(MODEL), library.resolve(f"{REPO}:Q8_0")
    with pytest.raises(MagError, match="several"):
        library.remove(REPO)
    size = sum(path.stat().st_size for path in (quants / "Q8_0").iterdir())
    assert library.remove(f"{REPO}:q8_0") == (gone.id, size)
    assert library.installed() == [kept] and not gone.path.parent.exists()


def test_an_unfinished_download_can_be_removed(quants):
    abandon(MODEL)
    assert library.remove(MODEL)[1] > 0 and not cache.folder_of(REPO).exists()


def test_what_another_program_downloaded_stays(tmp_path, hub, quants):
    hub.publish("org/tiny", tiny_model(tmp_path, format="hf"))
    for repo, name in ((REPO, FILE), ("org/tiny", "config.json"), ("org/tiny", "tokenizer.json")):
        hf_hub_download(repo, name)
    before = contents(tmp_path)
    library.resolve(MODEL)
    with pytest.raises(MagError, match="mag did not download"):
        library.remove(MODEL)
    for name in (f"{REPO}:Q8_0", "org/tiny"):
        library.remove(library.resolve(name).id)
    assert contents(tmp_path) == before


def test_a_blob_stays_if_another_snapshot_links_to_it(quants):
    path = library.resolve(MODEL).path
    (other := path.parent.with_name("d1" * 20)).mkdir()
    (other / FILE).symlink_to(path.readlink())
    library.remove(MODEL)
    assert not path.exists() and (other / FILE).read_bytes() == (quants / FILE).read_bytes()


def test_a_file_that_was_replaced_since_stays(quants):
    path = library.resolve(MODEL).path
    path.unlink()
    path.write_bytes(b"someone's own")
    library.remove(MODEL)
    assert path.read_bytes() == b"someone's own"


def test_paths_are_never_removed(tmp_path, quants):
    for name in (quants / FILE, quants, "", ".."):
        with pytest.raises(MagError, match="only its own downloads"):
            library.remove(str(name))
    library.resolve(MODEL)
    record = cache.folder_of(REPO) / "mag-downloads.json"
    status, outside = (quants / FILE).stat(), f"../../quants/{FILE}"
    made = {outside: [status.st_size, status.st_mtime_ns]}
    record.write_text(json.dumps({"version": 1, "models": {MODEL: {outside: "b"}}, "made": made}))
    with pytest.raises(MagError, match="is damaged"):
        library.remove(MODEL)
    assert (quants / FILE).exists()


def test_a_mistyped_name_gets_a_suggestion(quants):
    library.resolve(MODEL)
    with pytest.raises(MagError, match=rf"no repository org/n-GGUF.*did you mean {REPO}\?"):
        library.resolve("org/n-GGUF")
    with pytest.raises(MagError, match=rf"no model 'm-guf': did you mean {REPO}\?"):
        library.resolve("m-guf")
    with pytest.raises(MagError, match=rf"did you mean {MODEL}\?"):
        library.remove(f"{REPO}:Q6K")


@pytest.mark.parametrize(
    ("architecture", "kind", "cause"),
    [("llama", "TQ2_0", "holds TQ2_0 tensors"), ("rwkv7", "Q8_0", "architecture 'rwkv7'")],
)
def test_a_gguf_that_cannot_run_is_refused_from_its_start(
    tmp_path, hub, monkeypatch, architecture, kind, cause
):
    monkeypatch.setattr(repository, "_HEADER_BYTES", 1000)
    tensor = "t", np.zeros((400, 66 * 17), np.uint8), kind
    file = write_gguf(tmp_path / FILE, {"general.architecture": architecture}, [tensor])
    hub.repositories[REPO], hub.most_bytes = {FILE: file.read_bytes()}, 2000
    with pytest.raises(MagError, match=cause):
        library.resolve(MODEL)
    assert hub.starts == [0] and not partials()


@pytest.fixture
def seeing(tmp_path, hub):
    folder = tmp_path / "seeing"
    for seed, quant in enumerate(("Q4_K_M", "Q6_K")):
        tiny_model(folder, "qwen35", seed=seed).rename(folder / f"v-{quant}.gguf")
    for kind in ("F16", "F32"):
        write_gguf(folder / f"mmproj-{kind}.gguf", {"general.architecture": "clip", "is": kind})
    hub.publish("org/v-GGUF", folder)


@pytest.mark.usefixtures("seeing")
def test_a_vision_encoder_comes_with_a_model_and_goes_with_its_last_variant():
    folder = library.resolve("org/v-GGUF:Q4_K_M").path.parent
    library.resolve("org/v-GGUF:Q6_K")
    library.remove("org/v-GGUF:Q4_K_M")
    assert sorted(path.name for path in folder.iterdir()) == ["mmproj-F16.gguf", "v-Q6_K.gguf"]
    assert (folder / "mmproj-F16.gguf").exists()
    library.remove("org/v-GGUF:Q6_K")
    assert not folder.exists()


@pytest.mark.usefixtures("seeing")
def test_pulling_again_fetches_a_vision_encoder_that_is_missing():
    encoder = library.resolve("org/v-GGUF").path.with_name("mmproj-F16.gguf")
    encoder.unlink()
    pull("org/v-GGUF")
    assert encoder.exists()
