"""A stored file with a few odd values is used, passed over or refused in one line."""

import json
import shutil

import pytest
from hypothesis import given

from mag.errors import MagError
from tests.support.models import edit_json
from tests.support.mutation import RANDOMS, mutate, seeded
from tests.upgrade.homes import MODEL
from tests.upgrade.test_from_0_1_0 import mag

USES = {
    "mag/data/bench/*": [
        ("bench", "--history"),
        ("bench", "--history", "--json", "--export", "runs.md"),
    ],
    "mag/state/connections/pi/record.json": [("disconnect", "pi")],
    "mag/config/limits.json": [("limit",), ("limit", "--power", "off")],
    "hub/*/mag-downloads.json": [("rm", MODEL)],
    "user/tunings.json": [("tune", "--import", "../user/tunings.json", "--export", "again.json")],
}


@pytest.mark.parametrize("change", [{"started": 1e308}, {"rows": [{"decode_tok_s": 10**400}]}])
def test_a_run_that_cannot_be_shown_is_passed_over(root, caplog, change):
    edit_json(path := min(root.glob("mag/data/bench/*")), **change)
    assert mag("bench", "--history").count(MODEL) == 2
    assert f"{path} was passed over" in caplog.text


def test_a_columns_title_stays_text(root):
    columns = json.loads((path := min(root.glob("mag/data/bench/*"))).read_bytes())["columns"]
    edit_json(path, columns=[columns[0] | {"title": "[/]\x1b[2J\udfff"}, *columns[1:]])
    assert "[/]␛[2J\ufffd" in mag("bench", "--history")


@pytest.mark.parametrize("change", [{"folders": 7}, {"backup": "a"}, {"entries": [[[], 1]]}])
def test_a_damaged_record_changes_none_of_the_agents_files(root, change):
    path, settings = (
        root / "mag/state/connections/pi/record.json",
        root / "user/.pi/agent/models.json",
    )
    (first, second), before = json.loads(path.read_bytes())["changes"], settings.read_bytes()
    edit_json(path, changes=[first, second | change])
    with pytest.raises(MagError, match="is damaged"):
        mag("disconnect", "pi")
    assert settings.read_bytes() == before


@pytest.mark.parametrize("pattern", USES)
@seeded(10)
@given(random=RANDOMS)
def test_a_changed_file(root, tmp_path, monkeypatch, pattern, random):
    if (sound := tmp_path / "sound").exists():
        shutil.rmtree(root)
        shutil.copytree(sound, root, symlinks=True)
    else:
        shutil.copytree(root, sound, symlinks=True)
    (root / "here").mkdir()
    monkeypatch.chdir(root / "here")  # for the paths that become relative
    path = random.choice(sorted(root.glob(pattern)))
    text = json.dumps(mutate(json.loads(path.read_bytes()), random, most=2))
    path.write_text(text if random.random() < 0.95 else "[" * 5000)
    for command in USES[pattern]:
        try:
            mag(*command)
        except MagError as error:
            assert str(error).isprintable() and len(str(error)) < 1000
        except OSError as error:  # the command line names the file and the cause
            assert error.filename
