import hashlib
import json
import signal
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from mag import library
from mag.cli.downloads import pull
from mag.errors import MagError
from mag.library import cache, client, partial_file, repository
from tests.support.convert import write_gguf
from tests.support.disk import disk_full_after
from tests.support.hub import COMMIT
from tests.support.models import tiny_model
from tests.support.processes import PATIENCE, mag, started, wait_for

REPO, MODEL, FILE = "org/m-GGUF", "org/m-GGUF:Q6_K", "m-Q6_K.gguf"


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


@pytest.mark.parametrize("xet", [False, True])
@pytest.mark.parametrize("ending", ["kill", "ctrl+c"])
def test_a_killed_download_is_not_listed_and_resumes(hub, quants, xet, ending):
    whole = hub.repositories[REPO][FILE] = hub.repositories[REPO][FILE] + bytes(200_000)
    hub.stall_at, hub.xet = int(0.6 * len(whole)), xet
    with started("pull", MODEL, stderr=subprocess.PIPE) as process:
        wait_for(lambda: any(p.stat().st_size > len(whole) / 4 for p in partials()))
        with pytest.raises(MagError, match="is being downloaded"):
            library.remove(MODEL)
        if ending == "ctrl+c":
            process.send_signal(signal.SIGINT)
            assert b"Traceback" not in process.communicate(timeout=PATIENCE)[1]
            assert process.returncode == 130
    assert library.installed() == []
    kept, hub.stall_at = partials()[0].stat().st_size, None
    done = mag("pull", MODEL)
    assert done.returncode == 0 and "downloading" in done.stderr
    assert (hub.xet_starts, hub.starts)[not xet] == [0, kept] and not partials()
    assert not (hub.xet_starts and hub.starts)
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
    monkeypatch.setattr(constants, "MAX_HTTP_DOWNLOAD_SIZE", 30_000)
    assert library.resolve(MODEL).path.read_bytes() == (quants / FILE).read_bytes()
    assert hub.starts[:2] == [0, 30_000]


@pytest.mark.parametrize("request_for", ["tree", "HEAD", "GET"])
def test_a_throttled_download_waits_as_long_as_it_is_told(hub, quants, waits, request_for):
    hub.refusals[request_for] += [(429, {"Retry-After": "8"})] * 4
    assert library.resolve(MODEL).path.read_bytes() == (quants / FILE).read_bytes()
    assert len(waits) >= 3 and min(waits) >= 8


def test_an_outage_in_the_middle_is_waited_out(hub, quants, monkeypatch):
    def drop_and_go_down(data):
        hub.refusals["GET"] += [(503, {}), (502, {})]
        return data

    hub.most_bytes, hub.damage = 20_000, drop_and_go_down  # more often than there are pauses
    whole = (quants / FILE).read_bytes()
    assert library.resolve(MODEL).path.read_bytes() == whole
    assert hub.starts == list(range(0, len(whole), 20_000)) and len(hub.starts) > 3


def test_a_refusal_is_not_tried_again(hub, quants):
    hub.refusals["GET"] += [(403, {})] * 2
    with pytest.raises(MagError, match=f"refused to send {FILE}: HTTP 403"):
        library.resolve(MODEL)
    assert len(hub.refusals["GET"]) == 1


def test_shards_come_at_the_same_time(hub, quants):
    def release_them(done, total):
        if len(hub.downloads) == 3:
            hub.carry_on.set()

    hub.stall_at = 1000
    model = library.resolve(f"{REPO}:Q8_0", progress=release_them)
    assert library.installed() == [model] and hub.starts == [0, 0, 0]


def test_weights_appear_only_after_the_files_that_go_with_them(tmp_path, hub, monkeypatch):
    def fail_the_template(file):
        if file.remote.name == "tokenizer_config.json":
            wait_for(weights_are_in.is_set)
            raise MagError("no luck")
        complete(file)
        if file.remote.name == "model.safetensors":
            weights_are_in.set()

    hub.publish("org/tiny", tiny_model(tmp_path, format="hf"))
    complete, weights_are_in = client._complete, threading.Event()
    with monkeypatch.context() as patch, pytest.raises(MagError, match="no luck"):
        patch.setattr(client, "_complete", fail_the_template)
        library.resolve("org/tiny")
    assert library.installed() == []
    library.resolve("org/tiny")
    assert hub.downloads.count("model.safetensors") == 1


@pytest.mark.parametrize("xet", [False, True])
def test_a_silent_download_can_be_given_up_and_then_writes_no_more(hub, quants, xet):
    hub.stall_at, hub.xet = 40_000, xet
    abandon(MODEL)
    assert library.remove(MODEL)[1] > 0
    hub.carry_on.set()
    wait_for(lambda: all(thread.name != "mag-file" for thread in threading.enumerate()))
    assert not cache.folder_of(REPO).exists()


def test_http_takes_over_where_xet_fails(hub, quants):
    hub.xet = hub.xet_broken = True
    assert library.resolve(MODEL).path.read_bytes() == (quants / FILE).read_bytes()
    assert "/xet/token" in hub.requests and hub.starts == [0]


def test_xet_can_be_turned_off(hub, quants, monkeypatch):
    hub.xet = True
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    library.resolve(MODEL)
    assert "/xet/token" not in hub.requests


@pytest.mark.parametrize("then", ["pull", "rm"])
def test_an_unfinished_download_of_the_first_release_is_taken_over(hub, quants, then):
    whole, folder = hub.repositories[REPO][FILE], cache.folder_of(REPO)
    blob = f"blobs/{hashlib.sha256(whole).hexdigest()}"
    (folder / "blobs").mkdir(parents=True)
    (folder / f"{blob}.mag.incomplete").write_bytes(whole[:12_345])
    record = {"version": 1, "models": {MODEL: {f"snapshots/{COMMIT}/{FILE}": blob}}, "made": {}}
    (folder / "mag-downloads.json").write_text(json.dumps(record))
    if then == "pull":
        assert library.resolve(MODEL).path.read_bytes() == whole and hub.starts == [12_345]
    assert library.remove(MODEL) == (MODEL, len(whole) if then == "pull" else 12_345)
    assert not folder.exists()


@pytest.mark.parametrize("links", [True, False])
def test_files_with_the_same_bytes_are_fetched_once(tmp_path, hub, monkeypatch, links):
    def refuse(*_):
        raise OSError(22, "A required privilege is not held by the client")

    hub.publish("org/tiny", tiny_model(tmp_path, format="hf"))
    twins = ("preprocessor_config.json", "processor_config.json")
    hub.repositories["org/tiny"] |= dict.fromkeys(twins, b"{}")
    if not links:
        monkeypatch.setattr(Path, "symlink_to", refuse)
    folder = library.resolve("org/tiny").path
    assert [(folder / name).read_bytes() for name in twins] == [b"{}", b"{}"]
    assert sum(name in twins for name in hub.downloads) == 1
    library.remove("org/tiny")
    assert not cache.folder_of("org/tiny").exists()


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


@pytest.mark.parametrize("damage", [lambda data: data[::-1], lambda data: b"more" + data])
@pytest.mark.parametrize("xet", [False, True])
def test_a_damaged_file_is_never_put_in_place(hub, quants, damage, xet):
    hub.damage, hub.xet = damage, xet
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


@pytest.mark.parametrize("start", ["../../../", "..\\..\\..\\", "/", "C:"])
def test_a_listed_path_cannot_lead_out_of_the_cache(hub, start):
    hub.repositories[REPO] = {f"{start}m-Q6_K.gguf": b"GGUF"}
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
    monkeypatch.setattr(partial_file, "_HEADER_BYTES", 1000)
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
    pull(model="org/v-GGUF")
    assert encoder.exists()
