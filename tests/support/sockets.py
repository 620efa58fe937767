"""What this process has open, as /proc tells it."""

import contextlib
import os
import socket


def open_files():
    targets = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            targets[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return targets


def listening_sockets():
    """Each as (address, port). A Unix socket's port is None."""
    found = set()
    for fd, target in open_files().items():
        if target.startswith("socket:"):
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as each:
                if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    name = each.getsockname()
                    found.add(name[:2] if isinstance(name, tuple) else (name, None))
    return found
