"""Real Ray, with an empty home and a clean environment, on a network that has no way out."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.models import tiny_model

ROOT = Path(__file__).parents[2]
PATH = "/usr/bin:/bin:/usr/sbin:/sbin"
APART = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--kill-child", "--mount-proc"]

pytestmark = [
    pytest.mark.timeout(1800),
    pytest.mark.skipif(os.environ.get("MAG_TEST_CLUSTER") != "1", reason="set MAG_TEST_CLUSTER=1"),
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs mag-engine[cluster]"),
]


@pytest.mark.parametrize("run", ["local", "two_boxes"])
def test_a_cluster_keeps_its_promises(run, tmp_path, own_home):
    tools = all(shutil.which(tool, path=PATH) for tool in ("unshare", "nsenter", "ip"))
    if not tools or subprocess.run([*APART, "true"], env={"PATH": PATH}).returncode:
        pytest.skip("needs Linux's namespaces, and iproute2")
    (home := tmp_path / "home").mkdir()
    variables = {"HOME": home, "MAG_HOME": own_home, "PATH": PATH, "PYTHONPATH": ROOT}
    script = [sys.executable, "-m", "tests.support.cluster_runs", run, tiny_model(tmp_path)]
    reaper = ["sh", "-c", '"$@"; exit', "init"]  # the first process inherits the killed ones
    with tempfile.TemporaryDirectory() as short:  # a socket's path must be
        variables |= {"TMPDIR": short, "LANG": "C.UTF-8"}
        assert subprocess.run([*APART, *reaper, *script], env=variables, cwd=home).returncode == 0
