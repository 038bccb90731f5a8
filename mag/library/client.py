"""Files' bytes, from Hugging Face's own clients: over Xet if the hub offers it, or else HTTP.

`hf_hub_download` starts a killed download again, checks no hash, and gives up after an outage of
five seconds. So mag calls the layer below it, which can carry on into a file of mag's own.
"""

from __future__ import annotations

import functools
import importlib.util
import logging
import queue
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import TYPE_CHECKING, Any, cast

from mag.errors import MagError, cause_of
from mag.library.partial_file import OverlongError, PartialFile, WriteError

if TYPE_CHECKING:
    from huggingface_hub.utils._xet import XetFileData

log = logging.getLogger(__name__)

_AT_ONCE = 4  # files. Xet fetches each over many connections, into a buffer of its own
_PAUSES = (1, 2, 4, 8, 15, *[30] * 8)  # seconds before each further try, while none brings a byte
_CHUNK_BYTES = 64 << 10  # the client's 10 MiB would be the step of progress, and lost at each drop
_SILENT_SECONDS = 30  # at least. A mirror may fetch a file before it answers
_TICK_SECONDS = 0.1
_THREAD = "mag-file"


class DamagedDownloadError(MagError):
    """A file is not what the hub says that it is."""


def fill(files: Sequence[PartialFile]) -> Generator[int, None, None]:
    """Fetch the files in parallel. At each tick, yields how many at the front are whole.

    The first failure is raised here. Closing the iterator gives up at once, and keeps the bytes.
    """
    _set_up()
    results = [Future[None]() for _ in files]
    waiting = queue.SimpleQueue[tuple[PartialFile, Future[None]] | None]()
    for job in (*zip(files, results, strict=True), *[None] * _AT_ONCE):
        waiting.put(job)

    def work() -> None:
        for file, result in iter(waiting.get, None):
            try:
                _complete(file)
                result.set_result(None)
            except Exception as error:
                result.set_exception(error.cause if isinstance(error, WriteError) else error)

    try:
        for _ in files[:_AT_ONCE]:  # daemons, so that ^C need not wait for a silent server
            threading.Thread(target=work, name=_THREAD, daemon=True).start()
        whole = 0
        while whole < len(files):
            ended = wait(results, _TICK_SECONDS, FIRST_EXCEPTION).done
            for result in ended:
                result.result()
            whole = next((i for i, each in enumerate(results) if each not in ended), len(files))
            yield whole
    finally:
        for file in files:
            file.close()


def _complete(file: PartialFile) -> None:
    """An earlier attempt's bytes may be the wrong ones, so a resumed file gets a second try."""
    file.open()
    for _ in range(2 if file.done else 1):
        try:
            _persist(file)
            if file.is_intact():
                return file.close()
        except OverlongError:
            pass
        file.truncate()
    name = file.remote.name
    raise DamagedDownloadError(f"{name} arrived damaged, with the wrong size or hash: try again")


def _persist(file: PartialFile) -> None:
    """Waits out what outlasts the clients' own retries. After a failure of Xet, it uses HTTP."""
    from huggingface_hub import errors

    name, pauses, furthest = file.remote.name, iter(_PAUSES), file.done
    xet = file.remote.xet if _has_xet() else None
    while file.done < file.remote.size and not file.closed.is_set():
        try:
            if xet:
                _over_xet(file, xet)
            else:
                _over_http(file)
        except (WriteError, OverlongError):
            raise
        except Exception as error:  # the clients' errors share no base class
            cause = cause_of(error)
            if isinstance(error, errors.HfHubHTTPError):
                cause = f"HTTP {(status := error.response.status_code)}"
                if status < 500 and status not in (408, 429):
                    raise MagError(f"the hub refused to send {name}: {cause}") from error
            log.warning("the download of %s broke off (%s)", name, cause)
            if file.done > furthest:
                pauses, furthest = iter(_PAUSES), file.done
            if (pause := next(pauses, None)) is None:
                fix = "try again, and it carries on from there"
                raise MagError(f"the download of {name} broke off ({cause}): {fix}") from error
            file.closed.wait(pause)
        xet = None


def _over_http(file: PartialFile) -> None:
    """The client obeys Retry-After, and keeps the token from a host that it is redirected to."""
    from huggingface_hub import constants, file_download, utils

    headers = _credentials() | {"Accept-Encoding": "identity"}
    end = min(file.remote.size, file.done + constants.MAX_HTTP_DOWNLOAD_SIZE)
    if file.remote.size > constants.MAX_HTTP_DOWNLOAD_SIZE:
        headers["Range"] = f"bytes=0-{end - 1}"  # the client moves its start
    file_download.http_get(
        file.remote.url,
        cast(Any, file),
        resume_size=file.done,
        headers=headers,
        expected_size=end,
        tqdm_class=cast(Any, utils.silent_tqdm),  # type: ignore[attr-defined]
    )


def _over_xet(file: PartialFile, xet: XetFileData) -> None:
    """As a stream, which can start anywhere and be given up. The hub's `xet_get` can do neither."""
    from hf_xet import XetFileInfo  # type: ignore[import-untyped]

    with _xet_session().new_download_stream_group(
        token_refresh_url=xet.refresh_route, token_refresh_headers=_credentials()
    ) as group:
        for chunk in group.download_stream(XetFileInfo(xet.file_hash, file.remote.size), file.done):
            file.write(chunk)


def _credentials() -> dict[str, str]:
    from huggingface_hub import utils

    return utils.build_hf_headers()  # type: ignore[attr-defined]


def _has_xet() -> bool:
    from huggingface_hub import constants

    return not constants.HF_HUB_DISABLE_XET and importlib.util.find_spec("hf_xet") is not None


@functools.cache
def _xet_session() -> Any:
    from hf_xet import XetConfig, XetSession

    return XetSession(config=XetConfig().with_config("telemetry.enabled", False))


@functools.cache
def _set_up() -> None:
    """The client's notes on its retries still reach mag's log, but no longer cross the bar."""
    from huggingface_hub import constants, utils

    constants.DOWNLOAD_CHUNK_SIZE = _CHUNK_BYTES
    constants.HF_HUB_DOWNLOAD_TIMEOUT = max(constants.HF_HUB_DOWNLOAD_TIMEOUT, _SILENT_SECONDS)
    for handler in utils.logging.get_logger().handlers:
        handler.addFilter(lambda record: record.threadName != _THREAD)
