"""Fetching one model of a repository into the Hugging Face cache."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mag.errors import MagError
from mag.formats.hf_checkpoint import INDEX, check_unquantised, read_config, weight_files
from mag.library.local import LocalModel
from mag.library.variants import choose, variants
from mag.models import check_architecture

Progress = Callable[[int, int], None]

_SMALL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.json",
)


def fetch(repo: str, quant: str | None, progress: Progress) -> LocalModel:
    """Safetensors if the repository has them and no quant is named, and otherwise GGUF."""
    hub = _Repository(repo, progress)
    if quant is None and hub.sizes.keys() & {"model.safetensors", INDEX}:
        return LocalModel(repo, _safetensors(hub))
    offered = variants(hub.sizes)
    if variant := choose(offered, quant):
        return LocalModel(f"{repo}:{variant.quant}", hub.download(variant.files)[0])
    if offered:
        raise MagError(f"{repo} has no {quant}: it has {', '.join(v.quant for v in offered)}")
    if quant:
        raise MagError(f"{repo} has no GGUF files: leave out `:{quant}`, and see --quantize")
    raise MagError(f"{repo} has no model in GGUF or safetensors form")


def _safetensors(hub: _Repository) -> Path:
    """A model that cannot run is refused before its weights are fetched.

    The weights come last, so a snapshot that has them also has every optional file.
    """
    folder = hub.file("config.json").parent
    config = read_config(folder)
    check_architecture(config.text("model_type"), hub.name)
    check_unquantised(config)
    if "model.safetensors" not in hub.sizes:
        hub.file(INDEX)
    hub.require(["tokenizer.json"])
    small = [name for name in _SMALL_FILES if name in hub.sizes]
    hub.download([*small, *(path.name for path in weight_files(folder))])
    return folder


class _Repository:
    def __init__(self, name: str, progress: Progress) -> None:
        from huggingface_hub import HfApi
        from huggingface_hub.hf_api import RepoFile

        self.name = name
        self._progress = progress
        self._given_up: Exception | None = None
        with self._explained():
            tree = HfApi().list_repo_tree(name, recursive=True)
            self.sizes: Mapping[str, int] = {
                f.path: f.size for f in tree if isinstance(f, RepoFile)
            }

    def require(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.sizes:
                raise MagError(f"{self.name} lacks {name}, without which the model cannot run")

    def download(self, names: Sequence[str]) -> list[Path]:
        self.require(names)
        done, total, paths = 0, sum(self.sizes[name] for name in names), []
        self._progress(done, total)
        for name in names:
            paths.append(self.file(name, lambda n, at=done: self._progress(at + n, total)))
            done += self.sizes[name]
            self._progress(done, total)
        return paths

    def file(self, name: str, report: Callable[..., None] = lambda done: None) -> Path:
        from huggingface_hub import hf_hub_download

        def advance(done: int) -> None:
            try:
                report(min(done, self.sizes[name]))
            except Exception as error:
                self._given_up = error
                raise

        self.require([name])
        with self._explained():
            return Path(hf_hub_download(self.name, name, tqdm_class=_silent_bar(advance)))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError as error:
            mend = "accept its terms on huggingface.co and run `hf auth login`"
            raise MagError(f"{self.name} is gated: {mend}") from error
        except errors.RepositoryNotFoundError as error:
            mend = "check the name, and run `hf auth login` if it is private"
            raise MagError(f"Hugging Face has no repository {self.name}: {mend}") from error
        except Exception as error:  # the client's HTTP and Xet layers share no base class
            if self._given_up:
                raise self._given_up from None
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise MagError(f"cannot download {self.name}: {cause}") from error


def _silent_bar(advance: Callable[[int], None]) -> Any:
    """The client reports progress only through a class like tqdm."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            super().__init__(total=options.get("total"), file=io.StringIO(), disable=True)
            self.n = options.get("initial", 0)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            advance(int(self.n))

    return Bar
