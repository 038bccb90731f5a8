"""A model in Ollama's folder is a manifest, which names its layers by their hashes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mag.errors import MagError
from mag.formats.files import damaged, label, ollama_name, read_object
from mag.formats.versions import FileSet

_KIND = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256:([0-9a-f]{64})")
_LONGEST_TEMPLATE = 1 << 20  # bytes that are looked at


@dataclass(frozen=True)
class Manifest:
    """The blobs of one model, by their kinds: "model", "projector", "params" and so on."""

    path: Path
    layers: Mapping[str, list[Path]] = field(repr=False)

    @classmethod
    def read(cls, path: Path, files: FileSet | None = None) -> Manifest:
        content = read_object(path, files)
        listed = content.get("layers")
        entries = [*listed] if isinstance(listed, list) else []
        if isinstance(config := content.get("config"), dict) and config.get("digest"):
            entries.append(config | {"mediaType": "config"})
        layers: dict[str, list[Path]] = defaultdict(list)
        for entry in entries:
            digest = isinstance(entry, dict) and _DIGEST.fullmatch(str(entry.get("digest")))
            if not digest:
                raise damaged(path, "its manifest has a layer without a SHA-256 digest")
            blob = path.parents[4] / "blobs" / f"sha256-{digest[1]}"
            layers[str(entry.get("mediaType")).removeprefix(_KIND)].append(blob)
        return cls(path, dict(layers))

    @property
    def weights(self) -> list[Path]:
        """One GGUF file, or the shards of a split one. Cloud and MLX models have none."""
        return self.layers.get("model", [])

    def check(self) -> None:
        """Refuse a model that would not run, or not as Ollama runs it."""
        name = label(self.path)
        if not self.weights:
            raise MagError(
                f"{name} has no GGUF weights in Ollama's folder: name another of its tags"
            )
        if not all(blob.exists() for blob in self.weights):
            raise MagError(f"{name} lacks its weights in Ollama's folder: run `ollama pull {name}`")
        if "adapter" in self.layers:
            raise MagError(
                f"{name} has an ADAPTER in its Modelfile, which is not supported: name its base, "
                "and the adapter's own files, in a [models.NAME] table"
            )

    def sampling(self, files: FileSet) -> dict[str, Any]:
        """Its Modelfile's parameters, by the field names of `SamplingOptions`."""
        stated = self._object("params", files)
        return {key.replace("repeat_", "repetition_"): value for key, value in stated.items()}

    def renderer(self, files: FileSet) -> str:
        """The name of the Go code that writes its prompts, if any does."""
        return str(self._object("config", files).get("renderer") or "")

    def go_template(self, files: FileSet) -> str:
        """Nothing for a model without one, which gets a template that passes the prompt on."""
        blobs = [blob for blob in self.layers.get("template", ()) if files.has(blob)]
        text = files.open(blobs[-1]).read(0, _LONGEST_TEMPLATE) if blobs else b""
        return "" if b"".join(text.split()) == b"{{.Prompt}}" else text.decode(errors="replace")

    def _object(self, kind: str, files: FileSet) -> dict[str, Any]:
        return read_object(self.layers[kind][-1], files) if kind in self.layers else {}


def manifests_in(folder: Path) -> list[Manifest]:
    """Those of Ollama's folder that can be read and name GGUF weights."""
    found = []
    with suppress(OSError):
        for path in filter(ollama_name, sorted(folder.glob("manifests/*/*/*/*"))):
            with suppress(MagError, OSError):
                found.append(Manifest.read(path))
    return [manifest for manifest in found if manifest.weights]


def manifest_of(blob: Path) -> Path | None:
    """That of the first model which is these weights and no more."""
    if blob.parent.name != "blobs" or not blob.name.startswith("sha256-"):
        return None
    plain = (each for each in manifests_in(blob.parent.parent) if "adapter" not in each.layers)
    return next((each.path for each in plain if blob in each.weights), None)


@contextmanager
def naming(manifest: Path, blobs: Iterable[Path]) -> Iterator[None]:
    """Has errors about its blobs name the model, since a hash tells nobody which is meant."""
    try:
        yield
    except OSError as error:
        raise MagError(f"cannot read {label(manifest)}: {error.strerror}") from error
    except MagError as error:
        for blob in blobs:
            error.args = (str(error).replace(str(blob), label(manifest)),)
        raise
