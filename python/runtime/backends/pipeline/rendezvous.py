"""How ranks find each other. Each calls rank 0, which tells it where the next one listens.

Ports are open only until the ring has formed. A caller without the secret is dropped, and holds
nobody up.
"""

import logging
import os
import secrets
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress
from datetime import timedelta
from ipaddress import ip_address
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from runtime.backends.pipeline.link import Link, Message
from runtime.backends.pipeline.ranks import Ranks
from runtime.errors import ModelError

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_SECONDS_TO_JOIN = 30 * 60
_SECONDS_TO_ANSWER = 15
_SECONDS_BETWEEN_TRIES = 0.2
_PORT_KEY = "hybrid-runtime/port"


def join(ranks: Ranks) -> tuple[Link, Link]:
    """The links from the previous rank and to the next one."""
    try:
        with ExitStack() as cleanup:
            store = _launchers_store(ranks)
            port = 0 if ranks.own or store else ranks.port
            listener = cleanup.enter_context(closing(_Listener(ranks, port)))
            if ranks.own:
                place = _report(ranks, listener.port, store)
            else:
                if store:
                    store.set(_PORT_KEY, str(listener.port))
                place = _assign_places(ranks, listener)
            return _link_up(ranks, listener, place)
    except (OSError, RuntimeError) as error:  # the latter is torch's
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise ModelError(f"the ranks could not connect: {cause}") from None


class _Listener:
    """Takes each caller's first message in a thread of its own."""

    def __init__(self, ranks: Ranks, port: int) -> None:
        if ranks.on_loopback:
            family = socket.AF_INET6 if ":" in ranks.address else socket.AF_INET
            self._socket = socket.create_server((ranks.address, port), family=family)
        else:
            dual = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if dual else socket.AF_INET
            self._socket = socket.create_server(("", port), family=family, dualstack_ipv6=dual)
        self.port: int = self._socket.getsockname()[1]
        self._secret = ranks.secret
        self._callers: SimpleQueue[tuple[Link, Message]] = SimpleQueue()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._accept, name="rendezvous", daemon=True)
        self._thread.start()

    def next_caller(self, deadline: float, awaited: object) -> tuple[Link, Message]:
        try:
            return self._callers.get(timeout=max(0, deadline - time.monotonic()))
        except Empty:
            raise TimeoutError(f"rank {awaited} did not call") from None

    def close(self) -> None:
        self._closing.set()
        self._socket.shutdown(socket.SHUT_RDWR)  # ends `accept`
        self._thread.join()
        self._socket.close()

    def _accept(self) -> None:
        while not self._closing.is_set():
            try:
                caller = self._socket.accept()
                threading.Thread(target=self._greet, args=caller, daemon=True).start()
            except (OSError, RuntimeError):  # out of descriptors or threads, until callers time out
                self._closing.wait(_SECONDS_BETWEEN_TRIES)

    def _greet(self, connection: socket.socket, address: tuple[str, int]) -> None:
        try:
            connection.settimeout(_SECONDS_TO_ANSWER)
            link = Link(connection, self._secret, calling=False)
            self._callers.put((link, link.receive()))
        except OSError as error:
            connection.close()
            logging.getLogger("runtime").warning("warning: refused %s: %s", address[0], error)


def _launchers_store(ranks: Ranks) -> "Store | None":
    """torchrun's own store has MASTER_PORT, so rank 0 takes any port and posts it there."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    return TCPStore(ranks.address, ranks.port, timeout=timedelta(seconds=_SECONDS_TO_JOIN))


def _first_port(ranks: Ranks, store: "Store | None") -> int:
    """Anyone can write to the store, but a wrong port only leads to a failed greeting."""
    if store is None:
        return ranks.port
    posted = store.get(_PORT_KEY)
    return int(posted) % 65536 if posted.isdigit() else 0


def _report(ranks: Ranks, own_port: int, store: "Store | None") -> Message:
    deadline = time.monotonic() + _SECONDS_TO_JOIN
    while True:
        port = _first_port(ranks, store)
        try:
            connection = socket.create_connection((ranks.address, port), _SECONDS_TO_ANSWER)
            break
        except OSError:  # rank 0 has yet to start
            if time.monotonic() > deadline:
                raise
            time.sleep(_SECONDS_BETWEEN_TRIES)
    try:
        link = Link(connection, ranks.secret, calling=True)
    except OSError as error:
        raise ModelError(
            f"{ranks.address} port {port} did not admit rank {ranks.own} ({error});"
            " all ranks need the same version and the same RUNTIME_PIPELINE_KEY"
        ) from None
    with closing(link):
        host = connection.getsockname()[0]
        # On rank 0's host, others find a rank as they find rank 0.
        host = None if ip_address(host).is_loopback else host
        link.send({"rank": ranks.own, "count": ranks.count, "host": host, "port": own_port})
        connection.settimeout(_SECONDS_TO_JOIN)
        place = link.receive()
    if "refusal" in place:
        raise ModelError(place["refusal"])
    return place


def _assign_places(ranks: Ranks, listener: _Listener) -> Message:
    """Waits for every rank. A place is the run's name and where the next rank listens."""
    deadline, run = time.monotonic() + _SECONDS_TO_JOIN, secrets.token_hex(16)
    places: dict[int, Message] = {0: {"run": run, "host": None, "port": listener.port}}
    links: dict[int, Link] = {}
    with ExitStack() as cleanup:
        while missing := set(range(ranks.count)) - set(places):
            link, report = listener.next_caller(deadline, min(missing))
            cleanup.callback(link.close)
            rank = report["rank"]
            if report.get("count") != ranks.count:
                _refuse(link, f"rank 0 has a WORLD_SIZE of {ranks.count}, and rank {rank} another")
                continue
            if rank in links:  # most likely it has been started again
                _refuse(links[rank], f"another process has joined as rank {rank}")
            links[rank] = link
            places[rank] = {"run": run, "host": report["host"], "port": report["port"]}
        for rank, link in links.items():
            link.send(places[(rank + 1) % ranks.count])
    return places[1]


def _refuse(link: Link, reason: str) -> None:
    with suppress(OSError):
        link.send({"refusal": reason})


def _link_up(ranks: Ranks, listener: _Listener, place: Message) -> tuple[Link, Link]:
    address = (place["host"] or ranks.address, place["port"])
    with ExitStack() as on_failure:
        connection = socket.create_connection(address, _SECONDS_TO_ANSWER)
        outgoing = on_failure.enter_context(closing(Link(connection, ranks.secret, calling=True)))
        outgoing.send({"run": place["run"], "rank": ranks.own})
        previous, deadline = (ranks.own - 1) % ranks.count, time.monotonic() + _SECONDS_TO_ANSWER
        while True:
            incoming, greeting = listener.next_caller(deadline, previous)
            # Not a call that was meant for another rank, or for another run with this secret.
            if greeting == {"run": place["run"], "rank": previous}:
                on_failure.pop_all()
                return incoming, outgoing
            incoming.close()
