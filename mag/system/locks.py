"""A lock that lasts as long as a descriptor is open. For any other, there is `filelock`."""

import sys

if sys.platform == "win32":
    import msvcrt

    def lock(descriptor: int) -> None:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError as error:
            raise BlockingIOError(error.strerror) from error

else:
    import fcntl

    def lock(descriptor: int) -> None:
        """Raises `BlockingIOError` while another holds it."""
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
