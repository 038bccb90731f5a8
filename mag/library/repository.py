"""A repository on the hub, and the way of its files into the Hugging Face cache."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import quote

from mag import paths
from mag.errors import MagError, cause_of
from mag.formats.files import quoted
from mag.formats.gguf_header import TensorTypeError, read_start
from mag.formats.mmproj import is_mmproj
from mag.hardware import describe_disk
from mag.library import cache, client
from mag.library.ledger import Ledger, is_inside, partial_path
from mag.library.partial_file import PartialFile, RemoteFile, resumable_bytes
from mag.models import check_architecture
from mag.models.drafters import kinds

Progress = Callable[[int, int], None]

_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_SPARE_BYTES = 256 << 20  # that a download leaves free on the disk


class NoRepositoryError(MagError):
    """A repository does not exist, or is private: the hub gives the same answer."""


class NoRevisionError(MagError):
    """A repository lacks a branch, a tag or a commit."""


class _UnsupportedError(MagError):
    """A file's header shows that its model cannot run."""


def _vet(name: str, start: Path) -> None:
    if not name.endswith(".gguf") or is_mmproj(name):
        return
    try:
        architecture = read_start(start).get("general.architecture")
    except TensorTypeError as error:
        problem = f"{name} holds {error.kind} tensors, which are not supported"
        fix = "choose another variant, such as Q4_K_M or Q8_0"
        raise _UnsupportedError(f"{problem}: {fix}") from error
    except MagError:  # a longer header, or damage that the hash will show
        return
    # Later shards do not name it.
    if isinstance(architecture, str) and architecture not in kinds.ARCHITECTURES:
        try:
            check_architecture(architecture, name)
        except MagError as error:
            raise _UnsupportedError(str(error)) from error


class Repository:
    """A Hugging Face repository, at one commit.

    The first file that is asked about fixes the commit for all the others.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        from huggingface_hub import HfApi
        from huggingface_hub.hf_api import RepoFile

        self.name, self._folder = name, cache.folder_of(name)
        self._revision = self._asked = revision or "main"
        self._reach()
        with self._explained():
            tree = HfApi().list_repo_tree(name, recursive=True, revision=revision)
            self.sizes: Mapping[str, int] = {
                f.path: f.size for f in tree if isinstance(f, RepoFile) and is_inside(f.path)
            }

    def _reach(self) -> None:
        """Without a network, the client's listing tries for half a minute, and has no timeout."""
        from huggingface_hub import constants, errors, get_session

        url = f"{constants.ENDPOINT}/api/models/{self.name}/tree/{quote(self._revision, '')}"
        try:
            get_session().head(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except errors.OfflineModeIsEnabled as error:
            fix = "unset HF_HUB_OFFLINE, or choose a model that is here"
            raise MagError(f"cannot download {self.name}: mag is offline; {fix}") from error
        except Exception as error:  # the client's errors share no base class
            raise MagError(
                f"cannot download {self.name}: the hub cannot be reached ({cause_of(error)}); "
                "check the network and HF_ENDPOINT, or choose a model that is here"
            ) from error

    def require(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.sizes:
                raise MagError(f"{self.name} lacks {name}, without which the model cannot run")

    def download(
        self,
        model: str,
        names: Sequence[str],
        progress: Progress = lambda done, total: None,
        *,
        shared: bool = False,
    ) -> list[Path]:
        """The first report gives what is here already, and comes before anything is written.

        `shared` files may have come with another model, and then stay for as long as either does.
        """
        self.require(names)
        remotes = [self._describe(name) for name in dict.fromkeys(names)]
        total, here = sum(r.size for r in remotes), {r: self._bytes_here(r) for r in remotes}
        self._check_room(model, total - sum(here.values()))

        def report() -> None:
            progress(sum(here.values()), total)

        report()
        missing = [r for r in remotes if not self._file(r).exists()]
        claimed = remotes if shared else missing
        if claimed or (self._asked != "main" and self._lacks_branch()):
            with self._writing(), Ledger.held(self._folder, report) as ledger:
                if claimed:
                    ledger.intend(model, {self._file(r): self._blob(r) for r in claimed})
                self._store(ledger, missing, here, report)
                self._name_branch(ledger)
        return [self._file(remote) for remote in remotes]

    def _describe(self, name: str) -> RemoteFile:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        with self._explained():
            url = hf_hub_url(self.name, name, revision=self._revision)
            found = get_hf_file_metadata(url, retry_on_errors=True)
        commit, digest = found.commit_hash or "", found.etag or ""
        if not (_HASH.fullmatch(commit) and _HASH.fullmatch(digest)):
            raise MagError(f"the hub gave no hash for {quoted(name)}: check HF_ENDPOINT")
        self._revision = commit
        url = hf_hub_url(self.name, name, revision=commit)
        return RemoteFile(name, url, self.sizes[name], digest, found.xet_file_data)

    def _file(self, remote: RemoteFile) -> Path:
        return self._folder / "snapshots" / self._revision / remote.name

    def _blob(self, remote: RemoteFile) -> Path:
        return self._folder / "blobs" / remote.hash

    def _bytes_here(self, remote: RemoteFile) -> int:
        if self._file(remote).exists() or self._blob(remote).exists():
            return remote.size
        return resumable_bytes(remote, partial_path(self._blob(remote)))

    def _check_room(self, model: str, needed: int) -> None:
        disk = describe_disk(self._folder)
        if needed and disk and needed + _SPARE_BYTES > disk.free_bytes:
            raise MagError(
                f"{model} needs {(needed + _SPARE_BYTES) / 2**30:.2f} GiB of disk, and "
                f"{self._folder.parent} has {disk.free_bytes / 2**30:.2f} GiB free: "
                "make room with `mag rm`, or set HF_HUB_CACHE to a folder on another disk"
            )

    def _store(
        self,
        ledger: Ledger,
        remotes: Sequence[RemoteFile],
        here: dict[RemoteFile, int],
        report: Callable[[], None],
    ) -> None:
        """Files arrive in any order, and appear in the snapshot in the order given."""
        due = [r for r in remotes if not self._file(r).exists()]  # another mag may have had them
        partials = {
            r.hash: PartialFile(r, partial_path(self._blob(r)), partial(_vet, r.name))
            for r in due
            if not self._blob(r).exists()
        }
        files = list(partials.values())
        try:
            with closing(client.fill(files)) as ticks:
                for whole in ticks:
                    here |= {r: partials[r.hash].done for r in due if r.hash in partials}
                    report()
                    unfinished = {file.remote.hash for file in files[whole:]}
                    while due and due[0].hash not in unfinished:
                        self._place(ledger, due[0], due[1:], fetched=due[0].hash in partials)
                        del due[0]
        except (_UnsupportedError, client.DamagedDownloadError) as error:
            for file in files:
                if isinstance(error, _UnsupportedError) or not file.done:
                    file.path.unlink(missing_ok=True)
            raise
        for remote in due:
            self._place(ledger, remote, (), fetched=False)

    def _place(
        self, ledger: Ledger, remote: RemoteFile, later: Sequence[RemoteFile], *, fetched: bool
    ) -> None:
        file, blob = self._file(remote), self._blob(remote)
        if fetched and (whole := partial_path(blob)).exists():
            ledger.place(whole, blob)
        try:
            (draft := self._draft()).symlink_to(os.path.relpath(blob, file.parent))
        except OSError:  # without links, as on Windows, the snapshot holds the file itself
            spare = fetched and all(other.hash != remote.hash for other in later)
            draft = blob if spare else Path(shutil.copyfile(blob, self._draft()))
        ledger.place(draft, file)

    def _draft(self) -> Path:
        (path := partial_path(self._folder / "draft")).unlink(missing_ok=True)
        return path

    def _lacks_branch(self) -> bool:
        named = not _HASH.fullmatch(self._asked)
        return named and not (self._folder / "refs" / self._asked).exists()

    def _name_branch(self, ledger: Ledger) -> None:
        """For offline use. One that exists may be another program's, and is not moved."""
        if self._lacks_branch():
            (draft := self._draft()).write_text(self._revision, "utf-8")
            ledger.place(draft, self._folder / "refs" / self._asked)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fix = "or set HF_HUB_CACHE to another folder"
            raise MagError(
                f"cannot write to {self._folder}: {paths.trouble(error)}, {fix}"
            ) from error

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError as error:
            fix = "accept its terms on huggingface.co and run `hf auth login`"
            raise MagError(f"{self.name} is gated: {fix}") from error
        except errors.RevisionNotFoundError as error:
            problem = f"{self.name} has no revision {self._asked}"
            raise NoRevisionError(f"{problem}: name it without one, for its main branch") from error
        except errors.RepositoryNotFoundError as error:
            fix = "check the name, and run `hf auth login` if it is private"
            problem = f"Hugging Face has no repository {self.name}"
            raise NoRepositoryError(f"{problem}: {fix}") from error
        except Exception as error:  # the client's errors share no base class
            if isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 403:
                fix = "check that your token may read it, and that HF_ENDPOINT or a proxy offers it"
                raise MagError(f"the hub refuses access to {self.name}: {fix}") from error
            raise MagError(f"cannot download {self.name}: {cause_of(error)}") from error
