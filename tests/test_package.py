"""What a user installs is what the tests ran, and a reader can find what each class is."""

import ast
import functools
import sys
import tomllib
import zipfile
from collections import defaultdict
from importlib import metadata
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
MODULES = {  # of the dependencies that are not imported under their own names
    "cuda-bindings": {"cuda"},
    "markdown-it-py": {"markdown_it"},
    "nvidia-ml-py": {"pynvml"},
    "pillow": {"PIL"},
    "pydantic": {"pydantic", "pydantic_core"},  # which pins its core to one version
    "ruamel.yaml": {"ruamel"},
    "slangtorch": set(),  # its compiler is run as a program
    "triton-windows": {"triton"},
    "ziglang": set(),  # it is run as a program
}


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    files = [p for p in (ROOT / "mag").rglob("[!.]*") if p.is_file() and p.suffix != ".pyc"]
    assert {".c", ".h", ".metal", ".slang", ".tcss", ".toml", ".cu", ".cuh"} <= {
        path.suffix for path in files
    }
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == {path.relative_to(ROOT).as_posix() for path in files}


def test_no_test_tool_holds_back_a_release_that_users_would_get():
    allowed = {
        canonicalize_name(r.name): r.specifier for r in map(Requirement, PROJECT["dependencies"])
    }
    tools = map(Requirement, PROJECT["optional-dependencies"]["dev"])
    untested = [
        f"{tool.name} needs {need}"
        for tool in filter(applies, tools)
        for need in filter(applies, map(Requirement, metadata.requires(tool.name) or ()))
        if (ours := allowed.get(canonicalize_name(need.name))) is not None
        and any(limit.operator == "<" and limit.version in ours for limit in need.specifier)
    ]
    assert untested == []


def test_the_dependencies_are_exactly_what_the_package_imports():
    lines = *PROJECT["dependencies"], *PROJECT["optional-dependencies"]["cluster"]
    names = [Requirement(line).name for line in lines]
    declared = {module for name in names for module in MODULES.get(name, [name.replace("-", "_")])}
    imported = {name.partition(".")[0] for _, node in nodes() for name in imports_of(node)}
    assert imported - sys.stdlib_module_names - {"mag", "_typeshed"} == declared


def test_every_public_class_has_a_docstring():
    assert [f"{path}: {c.name}" for path, c in public_classes() if not ast.get_docstring(c)] == []


def test_no_public_class_name_is_used_twice():
    places = defaultdict(set)  # in mag/system, one file may define a class for each platform
    for path, node in public_classes():
        places[node.name].add(path)
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_make_check_runs_tests_from_every_folder():
    listed = [ROOT / line.split("::")[0] for line in (ROOT / "tests/fast.txt").read_text().split()]
    assert [path for path in listed if not path.exists()] == []
    folders = {path.parent for path in (ROOT / "tests").glob("*/test_*.py")}
    assert {f for f in folders if not any(path.is_relative_to(f) for path in listed)} == set()


@functools.cache
def nodes():
    """The package's imports, calls and classes, each with its file."""
    return [
        (path.relative_to(ROOT).as_posix(), node)
        for path in (ROOT / "mag").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Import | ast.ImportFrom | ast.Call | ast.ClassDef)
    ]


def public_classes():
    return [(p, n) for p, n in nodes() if isinstance(n, ast.ClassDef) and n.name[0] != "_"]


def imports_of(node):
    match node:
        case ast.Import(names=names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module=name, level=0):
            return [name]
        case ast.Call(func=ast.Attribute(attr="import_module"), args=[ast.Constant(value=name)]):
            return [name]
    return []


def applies(requirement):
    return requirement.marker is None or requirement.marker.evaluate({"extra": ""})
