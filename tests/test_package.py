"""What a user installs is what the tests ran."""

import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    files = [p for p in (ROOT / "mag").rglob("[!.]*") if p.is_file() and p.suffix != ".pyc"]
    assert {".c", ".h", ".metal", ".tcss", ".toml", ".json"} <= {path.suffix for path in files}
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == {path.relative_to(ROOT).as_posix() for path in files}


def test_no_test_tool_holds_back_a_release_that_users_would_get():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = {
        canonicalize_name(r.name): r.specifier for r in map(Requirement, project["dependencies"])
    }
    tools = map(Requirement, project["optional-dependencies"]["dev"])
    untested = [
        f"{tool.name} needs {need}"
        for tool in filter(applies, tools)
        for need in filter(applies, map(Requirement, metadata.requires(tool.name) or ()))
        if (ours := allowed.get(canonicalize_name(need.name))) is not None
        and any(limit.operator == "<" and limit.version in ours for limit in need.specifier)
    ]
    assert untested == []


def applies(requirement):
    return requirement.marker is None or requirement.marker.evaluate({"extra": ""})
