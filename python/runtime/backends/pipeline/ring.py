"""Messages from each rank to the next, and a heartbeat that notices a lost rank.

A rank that loses either neighbour hangs up on both, so the news goes round at once.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from runtime.backends.pipeline.link import Message
from runtime.backends.pipeline.ranks import Ranks
from runtime.backends.pipeline.rendezvous import join
from runtime.errors import ModelError

PATIENCE = 15.0  # seconds, for a rank that has gone silent; a closed one shows at once
_BEAT_SECONDS = 1


class Ring:
    """Raises ModelError once any rank is lost. For one thread at a time."""

    def __init__(self, ranks: Ranks) -> None:
        self.on_loss: Callable[[], object] | None = None  # called from another thread
        self._ranks = ranks
        self._incoming, self._outgoing = join(ranks)
        self._outgoing.connection.settimeout(None)  # the rank after a silent one reports it
        self._arrived: SimpleQueue[Message | None] = SimpleQueue()  # None follows the last
        self._lost = threading.Event()
        self._cause = "this rank has left"
        self._threads = [
            threading.Thread(target=work, name=name, daemon=True)
            for work, name in ((self._listen, "ring"), (self._beat, "heartbeat"))
        ]
        for thread in self._threads:
            thread.start()

    def check(self) -> None:
        if self._lost.is_set():
            raise self._loss()

    def send(self, message: Message) -> None:
        """Waits only for the network: the next rank takes a message in even while it computes."""
        try:
            self._outgoing.send(message)
        except OSError as error:
            self._hang_up(f"to the next rank: {error}")
            raise self._loss() from None

    def receive(self) -> Message:
        if (message := self._arrived.get()) is None:
            self._arrived.put(None)
            raise self._loss()
        return message

    def gather(self, facts: Message) -> list[Message]:
        """Every rank's facts, by rank. All must call it."""
        known = {str(self._ranks.own): facts}
        for _ in range(self._ranks.count - 1):
            self.send(known)
            known |= self.receive()
        return [known[str(rank)] for rank in range(self._ranks.count)]

    def close(self) -> None:
        """To ranks that still need this one, it is now lost."""
        self.on_loss = None
        self._hang_up(self._cause)
        for thread in self._threads:
            thread.join()
        self._incoming.close()
        self._outgoing.close()

    def _loss(self) -> ModelError:
        return ModelError(
            f"the pipeline has lost a rank ({self._cause}); see their output, and restart them all"
        )

    def _hang_up(self, cause: str) -> None:
        if not self._lost.is_set():
            self._cause = cause
        self._lost.set()
        self._incoming.shut_down()
        self._outgoing.shut_down()

    def _listen(self) -> None:
        try:
            while True:
                self._incoming.connection.settimeout(PATIENCE)
                if message := self._incoming.receive():  # a heartbeat is empty
                    self._arrived.put(message)
        except (OSError, MemoryError) as error:
            self._hang_up(f"from the previous rank: {error}")
        self._arrived.put(None)
        if on_loss := self.on_loss:
            on_loss()

    def _beat(self) -> None:
        with suppress(ModelError):
            while not self._lost.wait(_BEAT_SECONDS):
                self.send({})
