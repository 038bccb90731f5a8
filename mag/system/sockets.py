"""A listening socket."""

import socket
import sys
from typing import Any

_BACKLOG = 1024


def listen(address: Any, family: socket.AddressFamily, unread_seconds: int) -> socket.socket:
    """On Linux, a connection goes once its peer has left bytes unread for `unread_seconds`."""
    if sys.platform == "win32":
        listener = socket.socket(family)
        try:  # or another account could bind one of the same addresses, and get the requests
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_EXCLUSIVEADDRUSE, 1)
            listener.bind(address)
            listener.listen(_BACKLOG)
        except BaseException:
            listener.close()
            raise
    else:
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    if sys.platform == "linux":
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * unread_seconds)
    return listener
