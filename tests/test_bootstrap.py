"""The installer behind `make run`, with real pip and with indexes that are folders or local."""

import base64
import hashlib
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from bootstrap import CLONE, InstallError, environment, packages, pip_wheel, sources
from tests.support.machines import server_tree, write_tree

RELEASE = packages._torch_release()


@pytest.fixture(autouse=True)
def no_settings(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))


def torch_in(index, *versions):
    """An index in a folder, of wheels with nothing in them."""
    (index / "torch").mkdir(parents=True)
    for version in versions:
        with zipfile.ZipFile(index / f"torch/torch-{version}-py3-none-any.whl", "w") as wheel:
            info = f"torch-{version}.dist-info"
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}"
            )
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            wheel.writestr(f"{info}/RECORD", "")
    names = [path.name for path in (index / "torch").iterdir()]
    (index / "torch/index.html").write_text("".join(f'<a href="{n}">{n}</a>' for n in names))
    return index.as_uri()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a build of torch into a folder, and returns the version that arrived."""
    monkeypatch.setenv("PIP_TARGET", str(tmp_path / "site"))
    monkeypatch.setattr(packages, "_installed_torch", lambda: "")
    monkeypatch.setattr(packages, "_PYPI_BUILD", "cu130")

    def install(build, index=None):
        packages.install_torch(build, index)
        [found] = (tmp_path / "site").glob("torch-*.dist-info")
        return found.stem.removeprefix("torch-")

    return install


@pytest.mark.parametrize(("build", "version"), [("cpu", f"{RELEASE}+cpu"), ("cu130", RELEASE)])
def test_the_users_own_index_comes_first(tmp_path, monkeypatch, install, build, version):
    monkeypatch.setenv("PIP_INDEX_URL", torch_in(tmp_path / "own", RELEASE, f"{RELEASE}+cpu"))
    assert install(build) == version


def test_pytorchs_index_has_the_builds_that_pypi_lacks(tmp_path, monkeypatch, install):
    monkeypatch.setattr(sources, "PYPI", torch_in(tmp_path / "pypi", RELEASE))
    monkeypatch.setenv("PIP_INDEX_URL", sources.PYPI)
    monkeypatch.setattr(packages, "PYTORCH", (tmp_path / "whl").as_uri())
    with pytest.raises(InstallError, match=r"(?s)\+rocm7.2 could not be had.*--torch any"):
        install("rocm7.2")
    torch_in(tmp_path / "whl/rocm7.2", f"{RELEASE}+rocm7.2")
    assert install("rocm7.2") == f"{RELEASE}+rocm7.2"


def test_a_users_index_is_left_only_on_request(tmp_path, monkeypatch, install):
    monkeypatch.setenv("PIP_INDEX_URL", torch_in(tmp_path / "own", RELEASE))
    torch_in(tmp_path / "whl/cpu", f"{RELEASE}+cpu")
    monkeypatch.setattr(packages, "PYTORCH", (tmp_path / "whl").as_uri())
    with pytest.raises(InstallError, match=r"-m bootstrap --torch cpu --torch-index file:"):
        install("cpu")
    assert not (tmp_path / "site").exists()
    assert install("cpu", packages.PYTORCH) == f"{RELEASE}+cpu"


@pytest.mark.parametrize(
    ("installed", "asked", "chosen"),
    [
        ("", None, ["cu126"]),
        ("2.11.0+cpu", None, ["cu126"]),
        (f"{RELEASE}+cpu", None, []),
        (f"{RELEASE}+cpu", "auto", ["cu126"]),
        (RELEASE, "cpu", ["cpu"]),
    ],
)
def test_torch_stays_unless_asked_and_zig_comes_without_a_compiler(
    monkeypatch, installed, asked, chosen
):
    builds, required = [], []
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(packages, "_installed_torch", lambda: installed)
    monkeypatch.setattr(packages, "_fitting_build", lambda: "cu126")
    monkeypatch.setattr(packages, "install_torch", lambda build, _: builds.append(build))
    monkeypatch.setattr(packages, "_require", lambda *words: required.extend(words))
    packages.install(asked, None, dev=True)
    assert builds == chosen and required == ["--editable", f"{CLONE}[dev,zig]"]


@pytest.mark.skipif(sys.platform != "linux", reason="the machine is a sysfs tree")
def test_the_installer_ends_with_the_command_for_a_missing_driver(tmp_path, monkeypatch):
    card = "sys/bus/pci/devices/0000:03:00.0"
    files = {f"{card}/vendor": "0x8086", f"{card}/class": "0x030000", "dev/dri/renderD128": ""}
    root = write_tree(server_tree(tmp_path / "root", 1, 1), files)
    write_tree(root, {f"{card}/drm/renderD128/dev": "226:128"})
    site = {
        "sitecustomize.py": "import pathlib, platform, mag.system.host\n"
        f"mag.system.host.ROOT = pathlib.Path({str(root)!r})\n"
        "platform.freedesktop_os_release = lambda: {'ID': 'pop', 'ID_LIKE': 'ubuntu'}",
        "vulkan.py": "raise OSError('no loader')",
        "slangtorch.py": "",
        "pynvml.py": "raise ImportError",
    }
    monkeypatch.setenv("PYTHONPATH", f"{write_tree(tmp_path / 'site', site)}{os.pathsep}{CLONE}")
    assert packages.unused_gpus() == [
        "For the Intel GPU at 0000:03:00.0, since no Vulkan driver shows it: "
        "run `sudo apt install libvulkan1 mesa-vulkan-drivers`"
    ]


def test_pips_files_and_variables_are_read_as_pip_reads_them(tmp_path, monkeypatch):
    text = "[global]\r\nindex_url = http://a/%20\r\ncert = x\r\n[install]\r\ncert = y\r\n"
    (tmp_path / "pip.conf").write_text(text, encoding="utf-8-sig")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    assert (sources.main_index(), sources.pip_settings()["cert"]) == ("http://a/%20", "y")
    monkeypatch.setenv("PIP_INDEX_URL", "http://b/")
    assert sources.main_index() == "http://b"
    monkeypatch.setenv("PIP_NO_INDEX", "true")
    assert sources.main_index() is None


def test_uvs_indexes_are_used_where_pip_has_none(tmp_path, monkeypatch):
    assert sources.uv_settings_for_pip() == {}
    indexes = ['url = "http://a"\ndefault = true', 'url = "http://b"', 'url = "c"\nexplicit = true']
    (tmp_path / "uv.toml").write_text("".join(f"[[index]]\n{each}\n" for each in indexes))
    expected = {"PIP_INDEX_URL": "http://a", "PIP_EXTRA_INDEX_URL": "http://b"}
    assert sources.uv_settings_for_pip() == expected
    monkeypatch.setenv("UV_DEFAULT_INDEX", "work=http://d/?x=1")
    assert sources.uv_settings_for_pip()["PIP_INDEX_URL"] == "http://d/?x=1"
    monkeypatch.setenv("PIP_INDEX_URL", "http://e")
    assert sources.uv_settings_for_pip() == {}


@pytest.mark.parametrize("name", ["PIP_CONFIG_FILE", "UV_CONFIG_FILE"])
def test_a_broken_file_of_settings_is_named(tmp_path, monkeypatch, name):
    (tmp_path / "broken").write_text("index-url")
    monkeypatch.setenv(name, str(tmp_path / "broken"))
    with pytest.raises(InstallError, match="broken cannot be read"):
        sources.uv_settings_for_pip()


@pytest.fixture
def private_index(tmp_path, monkeypatch):
    """It has a stand-in for pip's wheel, behind a password."""

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}":
                return super().do_GET()
            return self.send_error(401)

    (tmp_path / "simple/pip").mkdir(parents=True)
    (tmp_path / "simple/pip/index.html").write_text(f'<a href="../../{pip_wheel.NAME}#sha256=0">')
    (tmp_path / pip_wheel.NAME).write_bytes(b"wheel")
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"127.0.0.1:{server.server_port}/simple"
        server.shutdown()


def test_pip_is_fetched_from_a_private_index_and_checked(private_index, tmp_path, monkeypatch):
    (folder := tmp_path / "fetched").mkdir()
    monkeypatch.setenv("PIP_INDEX_URL", f"http://me:wrong@{private_index}")
    with pytest.raises(OSError, match=r"^127.0.0.1: Unauthorized$"):
        pip_wheel.fetch(folder)
    monkeypatch.setenv("PIP_INDEX_URL", f"http://me:p%40ss@{private_index}")
    with pytest.raises(OSError, match="another checksum"):
        pip_wheel.fetch(folder)
    assert not [*folder.iterdir()]
    monkeypatch.setattr(pip_wheel, "SHA256", hashlib.sha256(b"wheel").hexdigest())
    assert Path(pip_wheel.fetch(folder)[1]).parent.read_bytes() == b"wheel"


def test_a_python_without_ensurepip_names_its_package_if_no_pip_can_be_had(monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setattr(environment, "find_spec", lambda name: None)
    monkeypatch.setattr(environment, "_succeeds", lambda *command: False)
    with pytest.raises(InstallError, match=r"sudo apt install python3\.\d+-venv"):
        environment.add_pip()


def test_an_environment_is_made_once_and_a_dead_one_is_not_deleted(tmp_path):
    python = environment.create(tmp_path / ".venv")
    prefix = subprocess.check_output([python, "-c", "import sys; print(sys.prefix)"], text=True)
    assert Path(prefix.strip()).samefile(tmp_path / ".venv")
    assert environment.create(tmp_path / ".venv") == python
    python.unlink()
    with pytest.raises(InstallError, match=r"rm -r \.venv"):
        environment.create(tmp_path / ".venv")


def test_a_python_that_is_too_old_has_uv_get_another(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(environment, "_is_new_enough", lambda python: False)
    monkeypatch.setattr(subprocess, "run", lambda command, check: commands.append(command))
    environment.create(tmp_path / ".venv")
    assert commands == [["uv", "venv", "--python", "3.12", tmp_path / ".venv"]]
