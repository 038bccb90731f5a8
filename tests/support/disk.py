"""A disk that fills up."""

import errno
import itertools
import os
from unittest import mock


def disk_full_after(writes):
    """A context in which only so many files can be made durable."""
    count = itertools.count()

    def fsync(descriptor):
        if next(count) >= writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return mock.patch.object(os, "fsync", fsync)
