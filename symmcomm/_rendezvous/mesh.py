"""A Unix socket between every two ranks. It carries votes and descriptors, and then signals death."""

import contextlib
import errno
import hmac
import json
import os
import secrets
import select
import socket
import struct
import time
import weakref
from collections.abc import Sequence

from .._errors import name_ranks
from .votes import Ballot, absence

_LARGEST_MESSAGE = 1 << 17
UNREACHABLE = "socket is unreachable (another host, or another network namespace?)"
_CONNECT_S = 10.0


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def _proof(secret: str, rank: int) -> bytes:
    """The name that `rank` binds before it connects. No stranger can guess it, or take it while held."""
    return b"\0symmcomm-" + hmac.new(secret.encode(), b"%d" % rank, "sha256").hexdigest().encode()


class Mesh:
    """Each rank connects to the ranks below it.

    A connection's own name shows the secret, so a stranger is dropped on sight and never waited for.
    """

    def __init__(self, rank: int, world: int) -> None:
        self.rank, self.world = rank, world
        self.peers: dict[int, socket.socket] = {}
        self.descriptors: dict[int, int] = {}  # received in the last exchange, by rank
        self._listener: socket.socket | None = None
        self._expected: dict[bytes, int] = {}
        _meshes.add(self)

    def listen(self) -> dict[str, str]:
        """Returns the invitation that goes through the store. The name is abstract, so it leaves no file."""
        name, secret = f"\0symmcomm-{secrets.token_hex(16)}", secrets.token_hex(32)
        self._expected = {_proof(secret, rank): rank for rank in range(self.rank + 1, self.world)}
        self._listener = _new_socket()
        self._listener.bind(name)
        self._listener.listen(socket.SOMAXCONN)
        return {"name": name, "secret": secret}

    def connect(self, invitations: Sequence[dict[str, str]]) -> None:
        for rank, invitation in enumerate(invitations[: self.rank]):
            with contextlib.ExitStack() as undo:
                peer = undo.enter_context(_new_socket())
                peer.bind(_proof(invitation["secret"], self.rank))
                name, deadline = invitation["name"], time.monotonic() + _CONNECT_S
                while (code := peer.connect_ex(name)) == errno.EAGAIN and time.monotonic() < deadline:
                    self.admit()
                    time.sleep(0.001)
                if code:
                    raise OSError(f"rank {rank}'s {UNREACHABLE}")
                if not _same_user(peer):
                    raise OSError(f"rank {rank} runs as another user")
                self.peers[rank] = peer
                undo.pop_all()

    def admit(self) -> None:
        """Takes in the connections that are waiting, and keeps those that show the secret."""
        for _ in range(socket.SOMAXCONN + 1):  # a whole backlog, but not an endless flood
            if not self._listener:
                return
            try:
                connection, name = self._listener.accept()
            except OSError:
                return
            if name in self._expected and _same_user(connection):
                connection.setblocking(False)
                self.peers[self._expected.pop(name)] = connection
            else:
                connection.close()

    def attend(self) -> list[int]:
        """What a rank does while it waits for the store. Returns the peers that have hung up."""
        self.admit()
        poller, ranks = select.poll(), {peer.fileno(): rank for rank, peer in self.peers.items()}
        for number in ranks:
            poller.register(number, select.POLLRDHUP)
        return sorted(ranks[number] for number, _ in poller.poll(0))

    def finish_admitting(self) -> None:
        """Called once every rank has connected."""
        self.admit()
        self._stop_listening()
        if self._expected:
            raise OSError(f"no connection came from {name_ranks(self._expected.values())}")

    def _stop_listening(self) -> None:
        if self._listener:
            self._listener.close()
        self._listener = None

    def exchange(
        self, step: str, ballot: Ballot, timeout: float, descriptor: int | None = None
    ) -> list[Ballot]:
        """Sends `ballot`, and any `descriptor`, to every peer, and returns every rank's ballot."""
        self._close_descriptors()
        ballots = {self.rank: json.loads(message := json.dumps(ballot))}
        if descriptor is not None:
            self.descriptors[self.rank] = descriptor
        unsent, deadline = set(self.peers), time.monotonic() + timeout
        while unsent or len(ballots) < self.world:
            unsent = {rank for rank in unsent if not self._send(rank, message, descriptor)}
            awaited = {peer.fileno(): rank for rank, peer in self.peers.items() if rank not in ballots}
            poller = select.poll()
            for number in awaited:
                poller.register(number, select.POLLIN)
            for number, _ in poller.poll(1 if unsent else 100):
                ballots[awaited[number]] = self._receive(step, awaited[number])
            absent = [rank for rank in range(self.world) if rank not in ballots]
            if (absent or unsent) and time.monotonic() > deadline:
                raise self._abandon(step, absent or sorted(unsent), timeout)
        return [ballots[rank] for rank in range(self.world)]

    def _send(self, rank: int, message: str, descriptor: int | None = None) -> bool:
        """False if it should be tried again. A dead peer shows when it is read from."""
        descriptors = [] if descriptor is None else [descriptor]
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", number)) for number in descriptors]
        try:
            self.peers[rank].sendmsg([message.encode()], rights, socket.MSG_NOSIGNAL)
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.ETOOMANYREFS)
        return True

    def _receive(self, step: str, rank: int) -> Ballot:
        message = b""
        rights: list[tuple[int, int, bytes]] = []
        for _ in range(2):  # a peer that closed with our message unread gives a reset ahead of its last words
            with contextlib.suppress(ConnectionResetError):
                message, rights, _, _ = self.peers[rank].recvmsg(
                    _LARGEST_MESSAGE, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC
                )
                break
        for _, _, data in rights:
            (self.descriptors[rank],) = struct.unpack("i", data)
        if not message:
            raise self._abandon(step, [rank], None)
        ballot: Ballot = json.loads(message)
        if "abandoned" in ballot:
            raise self._abandon(*ballot["abandoned"])
        return ballot

    def _abandon(self, step: str, absent: list[int], waited: float | None) -> Exception:
        """Tells every peer why this rank gives up, so that none takes it for the culprit."""
        for rank in self.peers:
            self._send(rank, json.dumps({"abandoned": [step, absent, waited]}))
        return absence(step, absent, self.world, waited)

    def _close_descriptors(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.popitem()[1])

    def close(self) -> None:
        self._stop_listening()
        self._close_descriptors()
        for peer in self.peers.values():
            peer.close()


_meshes: "weakref.WeakSet[Mesh]" = weakref.WeakSet()


def _close_inherited() -> None:
    """Another thread may fork during set-up, and a child that kept the sockets would hide a death."""
    for mesh in list(_meshes):
        mesh.close()


os.register_at_fork(after_in_child=_close_inherited)
