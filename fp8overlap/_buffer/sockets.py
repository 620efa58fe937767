"""A socket from every rank to every other: for set-up, for growth, and to notice a death.

On one host the sockets are abstract Unix sockets, which carry file descriptors and leave no file
behind. Across hosts they are TCP. A caller must show the secret that the rank published through
its process group, and on one host be the same user. Nothing listens once all are connected.

Messages go from the rank that dialled to the rank that accepted. Only a rank's last words go the
other way, so one thread can watch for departures while another reads messages. A *notice* is a
message that nobody has to read: each peer's latest is kept, apart from its other messages.
"""

from __future__ import annotations

import contextlib
import hmac
import ipaddress
import json
import os
import secrets
import select
import socket
import struct
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import PeerError
from . import failures
from .deadline import Deadline
from .groups import Group, Record

_LENGTH = struct.Struct("!I")
_HELLO = struct.Struct("!I32s")
_CREDENTIALS = struct.Struct("3i")
_POLL_MS = 50
_CONNECT_S = 5.0
_LOOPBACK = "127.0.0.1"

_open: weakref.WeakSet[Sockets | Lifeline] = weakref.WeakSet()


def _close_in_child() -> None:
    # A forked data loader that kept the sockets would hide its parent's death.
    for each in list(_open):
        each.close()


os.register_at_fork(after_in_child=_close_in_child)


class LastWords(NamedTuple):
    """Why a rank left."""

    #: What the rank did, as in "closed its buffer"; or with ``failed``, the whole error message.
    text: str = failures.DIED
    failed: bool = False
    #: The count of the calls that the rank completed, if its peers can still complete them too.
    completed: int | None = None
    #: For a rank that timed out without knowing on whom: how far it had got itself.
    progress: list[int] | None = None


def _machine_identity() -> str:
    """Equal for processes that can reach each other's abstract sockets."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(str(Path("/proc/self/ns/net").stat().st_ino))
    return "/".join(parts)


def _reachable_as() -> tuple[str, list[str]]:
    """The address to listen on, and the names under which other machines may find this one."""
    hostname = socket.gethostname()
    master = os.environ.get("MASTER_ADDR", hostname)
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((master, 9))  # Picks a route; sends nothing.
        address = probe.getsockname()[0]
        if not ipaddress.ip_address(address).is_loopback:
            return address, [address]
        if master != "localhost" and not master.startswith("127."):
            return "", [master, hostname]  # This is the master; only here is its name loopback.
    return "", [hostname]


def _readable(sockets: Sequence[socket.socket], wait_ms: int) -> list[socket.socket]:
    poller = select.poll()
    for each in sockets:
        poller.register(each, select.POLLIN)
    ready = {fd for fd, _ in poller.poll(wait_ms)}
    return [each for each in sockets if each.fileno() in ready]


class Sockets:
    """Connects the ranks. ``records`` then holds what each passed as ``record``.

    ``check`` is called while it waits for the peers to come, and may raise.
    """

    def __init__(
        self, group: Group, record: Record, timeout: float, check: Callable[[], None] = lambda: None
    ) -> None:
        self.rank, self.world, self.timeout = group.rank, group.world, timeout
        self.peers = [rank for rank in range(self.world) if rank != self.rank]
        self.incoming: dict[int, socket.socket] = {}
        self._outgoing: dict[int, socket.socket] = {}
        self._unread: dict[int, Record] = {}
        self._notices: dict[int, Record] = {}
        #: How often this rank has called ``rendezvous.hear_the_same``.
        self.num_facts = 0
        self._last_words: dict[int, LastWords] = {}
        self._last_words_lock = threading.RLock()
        self._left = False
        _open.add(self)
        try:
            self._connect(group, record, check)
        except BaseException:
            self.close()
            raise

    def _connect(self, group: Group, record: Record, check: Callable[[], None]) -> None:
        name, secret = f"fp8overlap-{secrets.token_hex(16)}", secrets.token_hex(16)
        place = {"machine": _machine_identity(), "host": os.environ.get("FP8OVERLAP_HOST_ID", "")}
        with group.reporting():
            listener = socket.create_server(
                f"\0{name}", family=socket.AF_UNIX, backlog=2 * self.world
            )
        with listener:
            group.publish({**record, **place, "socket": name, "secret": secret})
            self.records = group.collect(self.timeout, check)
            self.one_host = len({(each["machine"], each["host"]) for each in self.records}) == 1
            if self.one_host:
                self._dial(lambda peer: _dial_unix(self.records[peer]["socket"]))
                self._accept(listener, secret)
        if not self.one_host:
            one_machine = len({each["machine"] for each in self.records}) == 1
            with group.reporting():
                address, names = (_LOOPBACK, [_LOOPBACK]) if one_machine else _reachable_as()
                listener = socket.create_server((address, 0), backlog=2 * self.world)
            with listener:
                group.publish({"names": names, "port": listener.getsockname()[1]})
                places = group.collect(self.timeout, check)
                self._dial(lambda peer: _dial_tcp(**places[peer]))
                self._accept(listener, secret)
        group.forget()

    def _dial(self, dial: Callable[[int], socket.socket]) -> None:
        missed = []
        for peer in self.peers:
            try:
                self._outgoing[peer] = connection = dial(peer)
                connection.sendall(_HELLO.pack(self.rank, self.records[peer]["secret"].encode()))
            except OSError as error:
                missed.append(f"rank {peer} ({error})")
        if missed:
            raise PeerError(
                f"UserBuffer: {', '.join(missed)} died during set-up, or cannot be reached. "
                "Its own output shows why; across hosts, allow TCP between the ranks."
            )

    def _accept(self, listener: socket.socket, secret: str) -> None:
        deadline = Deadline(self.timeout)
        while missing := [peer for peer in self.peers if peer not in self.incoming]:
            ready = _readable([listener, *(self._outgoing[peer] for peer in missing)], _POLL_MS)
            if listener in ready:
                self._admit(listener.accept()[0], secret)
            elif ready:
                raise self.departure("UserBuffer", self.departed())
            elif deadline.passed():
                raise PeerError(failures.stalled("UserBuffer", missing, self.timeout))

    def _admit(self, connection: socket.socket, secret: str) -> None:
        with contextlib.suppress(OSError, EOFError):
            if self.one_host:
                raw = connection.getsockopt(
                    socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
                )
                if _CREDENTIALS.unpack(raw)[1] != os.geteuid():
                    raise PermissionError
            connection.settimeout(_CONNECT_S)
            peer, shown = _HELLO.unpack(_read(connection, _HELLO.size))
            if hmac.compare_digest(shown, secret.encode()) and peer in self.peers:
                self.incoming[peer] = connection
                return
        connection.close()

    def broadcast(self, message: Record, fd: int | None = None) -> None:
        """Sends without waiting. A peer that is gone is noticed when its answer is due."""
        frame = _frame(message)
        for connection in self._outgoing.values():
            with contextlib.suppress(OSError):
                sent = 0 if fd is None else socket.send_fds(connection, [frame], [fd])
                connection.sendall(frame[sent:])

    def post(self, notice: Record) -> None:
        self.broadcast({"notice": notice})

    def notices(self, call: str) -> dict[int, Record]:
        """The peers' latest notices. One behind a message comes only once that is collected."""
        self.peek(call, wait_ms=0)
        return self._notices

    def peek(self, call: str, wait_ms: int = _POLL_MS) -> dict[int, Record]:
        """Waits a moment, and returns those of the peers' next messages that have come."""
        missing = [peer for peer in self.peers if peer not in self._unread]
        _readable([self.incoming[peer] for peer in missing], wait_ms if missing else 0)
        gone = []
        for peer in missing:
            try:
                while peer not in self._unread and _readable([self.incoming[peer]], 0):
                    message = _read_message(self.incoming[peer])
                    if "notice" in message:
                        self._notices[peer] = message["notice"]
                    else:
                        self._unread[peer] = message
            except (OSError, EOFError):
                gone.append(peer)
        if gone:
            raise self.departure(call, gone)
        return self._unread

    def collect(
        self, call: str, check: Callable[[], None] | None = None, limit_s: float | None = None
    ) -> dict[int, Record]:
        """Each peer's next message. One that came with a descriptor has it under "fd".

        ``check`` is called while waiting, and may raise. ``limit_s`` stands in for the timeout.
        """
        deadline = Deadline(limit_s or self.timeout)
        while len(self.peek(call)) < len(self.peers):
            if check:
                check()
            if deadline.passed():
                missing = [peer for peer in self.peers if peer not in self._unread]
                raise PeerError(failures.stalled(call, missing, self.timeout))
        messages, self._unread = self._unread, {}
        return messages

    def exchange(self, message: Record, call: str, fd: int | None = None) -> dict[int, Record]:
        self.broadcast(message, fd)
        return self.collect(call)

    def leave(self, words: LastWords) -> None:
        """Sends this rank's last words, unless it has. Peers that wait for it raise them."""
        left, self._left = self._left, True
        for peer in () if left else self.peers:
            with contextlib.suppress(OSError):
                self.incoming[peer].sendall(_frame(words._asdict()))
            with contextlib.suppress(OSError):
                self._outgoing[peer].shutdown(socket.SHUT_WR)

    def departed(self, wait_ms: int = 0) -> dict[int, LastWords]:
        """The peers that have left or died. It waits that long for one more."""
        staying = {self._outgoing[p]: p for p in self.peers if p not in self._last_words}
        for connection in _readable(list(staying), wait_ms):
            self._hear(staying[connection])
        return self._last_words.copy()

    def _hear(self, peer: int) -> LastWords:
        with self._last_words_lock:
            if peer not in self._last_words:
                try:
                    self._last_words[peer] = LastWords(**_read_message(self._outgoing[peer]))
                except (OSError, EOFError):
                    self._last_words[peer] = LastWords()
            return self._last_words[peer]

    def departure(self, call: str, peers: Iterable[int]) -> PeerError:
        """The error of a call that needs these peers, which are gone. A first cause goes first."""
        heard = [(peer, self._hear(peer)) for peer in peers]
        peer, words = max(heard, key=lambda pair: (pair[1].failed, pair[1].completed is None))
        return PeerError(words.text if words.failed else f"{call}: rank {peer} {words.text}.")

    def own_address(self) -> str:
        """An IP address at which a peer on another machine has reached this rank, or loopback."""
        machine = self.records[self.rank]["machine"]
        for peer in self.peers:
            if self.records[peer]["machine"] != machine:
                return str(self.incoming[peer].getsockname()[0])
        return _LOOPBACK

    def lifeline(self) -> Lifeline:
        return Lifeline(self.incoming, self._outgoing)

    def close(self) -> None:
        close_descriptors(self._unread)
        for connection in (*self.incoming.values(), *self._outgoing.values()):
            connection.close()
        _open.discard(self)


class Lifeline:
    """Keeps connections open beyond their buffer, to tell a rank that left it from one that died.

    Only the peers' lifelines, or their processes' ends, hang up on the sockets that a rank dialled.
    """

    def __init__(
        self, incoming: dict[int, socket.socket], outgoing: dict[int, socket.socket]
    ) -> None:
        self._held = [each.dup() for each in incoming.values()]
        self._watched = {peer: each.dup() for peer, each in outgoing.items()}
        _open.add(self)

    def hung_up(self) -> set[int]:
        poller = select.poll()
        for each in self._watched.values():
            poller.register(each, select.POLLRDHUP)
        ready = {fd for fd, _ in poller.poll(0)}
        return {peer for peer, each in self._watched.items() if each.fileno() in ready}

    def close(self) -> None:
        for connection in (*self._held, *self._watched.values()):
            connection.close()
        _open.discard(self)


def close_descriptors(messages: dict[int, Record]) -> None:
    for message in messages.values():
        if "fd" in message:
            os.close(message.pop("fd"))


def _frame(message: Record) -> bytes:
    body = json.dumps(message).encode()
    return _LENGTH.pack(len(body)) + body


def _dial_unix(name: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(f"\0{name}")
        connection.settimeout(_CONNECT_S)
    except OSError:
        connection.close()
        raise
    return connection


def _dial_tcp(names: list[str], port: int) -> socket.socket:
    try:
        connection = socket.create_connection((names[0], port), _CONNECT_S)
    except OSError:
        if len(names) == 1:
            raise
        return _dial_tcp(names[1:], port)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _read(connection: socket.socket, num_bytes: int, start: bytes = b"") -> bytes:
    data = start
    while len(data) < num_bytes:
        if not (chunk := connection.recv(num_bytes - len(data))):
            raise EOFError
        data += chunk
    return data


def _read_message(connection: socket.socket) -> Record:
    start, fds, _, _ = socket.recv_fds(connection, _LENGTH.size, 1)
    (length,) = _LENGTH.unpack(_read(connection, _LENGTH.size, start))
    message: dict[str, Any] = json.loads(_read(connection, length))
    if fds:
        os.set_inheritable(fds[0], False)
        message["fd"] = fds[0]
    return message
