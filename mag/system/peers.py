"""Asks the operating system which account is at the other end of a local connection."""

import contextlib
import errno
import ipaddress
import os
import socket
import struct
import sys

import psutil

from mag.system import accounts
from mag.system.accounts import Uid

Address = tuple[str, int]

# From linux/netlink.h, sock_diag.h and inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLMSG_ERROR, _NLM_F_REQUEST = 4, 20, 2, 1
_AF_NETLINK = 16
_ALL_STATES = _NO_COOKIE = 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")  # nlmsghdr: length, type, flags, sequence, port
_REQUEST = struct.Struct("=BBxxI36sIII")  # inet_diag_req_v2, with the two ends as bytes
_ENDS = struct.Struct("!HH16s16s")  # ports, then addresses; the socket's own come first
_ANSWER = struct.Struct("=4x36s12x12xII")  # of inet_diag_msg: the two ends, uid, inode


def peer_uid(client: Address, server: Address) -> Uid | None:
    """The account that holds the client's socket, or `None` where that cannot be told."""
    try:
        if not (ipaddress.ip_address(client[0]).is_loopback or client[0] == server[0]):
            return None
    except ValueError:
        return None
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a sandbox may lack sock_diag
            return _by_sock_diag(client, server)
    return _by_process(client, server)


def _by_sock_diag(client: Address, server: Address) -> int | None:
    ours, theirs = ipaddress.ip_address(server[0]), ipaddress.ip_address(client[0])
    family = socket.AF_INET if theirs.version == 4 else socket.AF_INET6
    ends = _ENDS.pack(client[1], server[1], theirs.packed, ours.packed)
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ALL_STATES, ends, 0, *[_NO_COOKIE] * 2)
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(_AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(header + request)
        answer = kernel.recv(4096)
    if _HEADER.unpack_from(answer)[1] == _NLMSG_ERROR:
        code = -struct.unpack_from("=i", answer, _HEADER.size)[0]
        if code == errno.ENOENT:
            return None
        raise OSError(code, os.strerror(code))
    found, uid, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    # Where the connection has gone, the kernel answers with a listener on the client's port, or
    # with what is left of a closed socket, which has no inode and claims to be root's.
    return int(uid) if inode and _ENDS.unpack(found)[:2] == (client[1], server[1]) else None


if sys.platform == "win32":

    def _by_process(client: Address, server: Address) -> Uid | None:
        """The table of connections names the process that made each. 0 is none."""
        with contextlib.suppress(OSError, psutil.Error):
            for link in psutil.net_connections("tcp"):
                if (link.laddr, link.raddr) == (client, server) and link.pid:
                    return accounts.uid_of(link.pid)
        return None

else:

    def _by_process(client: Address, server: Address) -> Uid | None:
        """Only this account's own processes show their connections."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.uids().effective == accounts.own_uid() and any(
                    (link.laddr, link.raddr) == (client, server)
                    for link in process.net_connections("tcp")
                ):
                    return accounts.own_uid()
        return None
