"""A user's folders as one JSON file, without weights, and wherever they are put back."""

import json
import os
import platform
import sys
from pathlib import Path

from tests.support.models import tiny_model

SAVED = Path(__file__).with_name("0.1.0")
MODEL, KEY = "org/m-GGUF:Q8_0", "the-key"
_ROOT = "@ROOT@"
_WEIGHT_BYTES = 1 << 20  # the record of downloads has the size, whatever the tiny model becomes


def weights(folder):
    content = tiny_model(folder).read_bytes()
    assert len(content) <= _WEIGHT_BYTES
    return content.ljust(_WEIGHT_BYTES, b"\0")


def environment(root):
    """Nothing of the user's own, and agents that only save a file."""
    (programs := root / "bin").mkdir(exist_ok=True)
    for name, script in {
        "pi": 'echo kept > "$PI_CODING_AGENT_DIR/auth.json"',
        "claude": "",
    }.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    return {
        **{"HOME": str(root / "user"), "MAG_HOME": str(root / "mag")},
        **{"HF_HUB_CACHE": str(root / "hub"), "HF_HUB_OFFLINE": "1", "MAG_PORT": "0"},
        "PATH": os.pathsep.join(map(str, (programs, Path(sys.executable).parent, os.defpath))),
    }


def packed(root):
    """All but the cache folder, the log and locks."""
    entries = {}
    for path in sorted(root.rglob("*")):
        name, status = path.relative_to(root).as_posix(), path.lstat()
        if name.startswith(("mag/cache", "bin")) or path.suffix in (".lock", ".log"):
            continue
        if path.is_symlink():
            entry = {"link": str(path.readlink()).replace(str(root), _ROOT)}
        elif path.is_dir():
            continue
        elif status.st_size == _WEIGHT_BYTES:
            entry = {"weights": True}
        else:
            text = path.read_bytes().decode().replace(f" {platform.release()}", "")
            entry = {"text": text.replace(str(root), _ROOT)}
        entries[name] = entry | {"mode": status.st_mode & 0o777, "time": status.st_mtime_ns}
    return entries


def unpack(root, scratch):
    for name, entry in json.loads((SAVED / "home.json").read_bytes()).items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if "link" in entry:
            path.symlink_to(entry["link"].replace(_ROOT, str(root)))
        else:
            text = entry.get("text", "").replace(_ROOT, str(root))
            path.write_bytes(weights(scratch) if "weights" in entry else text.encode())
            path.chmod(entry["mode"])
        os.utime(path, ns=(entry["time"],) * 2, follow_symlinks=False)
    for record in root.rglob("record.json"):  # `connect` writes it after the agent's files
        record.touch()
