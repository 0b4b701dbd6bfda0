"""Messages from each rank to the next, over gloo, and a heartbeat that notices a lost rank.

A message is JSON and arrays. Nothing that arrives is unpickled.
"""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from runtime.backends.pipeline.ranks import Ranks
from runtime.errors import ModelError

Message = dict[str, Any]

PATIENCE = timedelta(seconds=15)  # for a rank that has gone silent; a closed one shows at once
_BEAT_SECONDS = 1
_TIME_TO_JOIN = timedelta(minutes=30)
_FOR_EVER = timedelta(days=36500)  # gloo takes zero to mean the time to join
# gloo deals tags out to its network interfaces. With up to 8, this one lands where tag 0 does.
_UNUSED_TAG = 840


class Ring:
    """Raises ModelError once any rank is lost. For one thread at a time."""

    def __init__(self, ranks: Ranks) -> None:
        if dist.is_initialized():
            raise ModelError(
                "this process already has a torch.distributed group, so it cannot join a pipeline;"
                " to load a model on its own, remove RANK from the environment first"
            )
        try:
            dist.init_process_group("gloo", timeout=_TIME_TO_JOIN)
        except RuntimeError as error:
            raise ModelError(f"the ranks could not connect: {str(error).splitlines()[0]}") from None
        self.on_loss: Callable[[], object] | None = None  # called from another thread
        self._ranks = ranks
        self._next, self._previous = ((ranks.own + step) % ranks.count for step in (1, -1))
        self._group: Any = dist.group.WORLD
        self._unsent: list[list[Any]] = []  # the transfers of each message
        self._lost = False
        self._closing = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._heart.start()

    def check(self) -> None:
        if self._lost:
            raise ModelError("the pipeline has lost a rank; see their output, and restart them all")

    def send(self, message: Message) -> None:
        """Returns at once. The message leaves when the next rank asks for it."""
        arrays = {key: value for key, value in message.items() if isinstance(value, np.ndarray)}
        plain = {key: value for key, value in message.items() if key not in arrays}
        shapes = {key: (array.dtype.str, array.shape) for key, array in arrays.items()}
        header = json.dumps([plain, shapes]).encode()
        header += b" " * (-len(header) % 8)  # keeps the arrays aligned
        parts = [array.ravel().view(np.uint8) for array in arrays.values()]
        body = np.concatenate([np.frombuffer(header, np.uint8), *parts])
        tensors = map(torch.from_numpy, (np.array([len(header), len(body)], np.int64), body))
        with self._connected():
            self._unsent.append([self._group.send([tensor], self._next, 0) for tensor in tensors])

    def flush(self, but: int = 0) -> None:
        """Waits until all messages have left, but so many of the latest."""
        with self._connected():
            while len(self._unsent) > but:
                for transfer in self._unsent.pop(0):
                    transfer.wait(_FOR_EVER)

    def receive(self) -> Message:
        start, size = self._fill(np.empty(2, np.int64)).tolist()
        body = self._fill(np.empty(size, np.uint8))
        plain, shapes = json.loads(body[:start].tobytes())
        message: Message = plain
        for key, (dtype, shape) in shapes.items():
            message[key] = np.frombuffer(body, dtype, int(np.prod(shape)), start).reshape(shape)
            start += message[key].nbytes
        return message

    def gather(self, facts: Message) -> list[Message]:
        """Every rank's facts, by rank. All must call it."""
        known = {str(self._ranks.own): facts}
        for _ in range(self._ranks.count - 1):
            self.send(known)
            known |= self.receive()
            self.flush()
        return [known[str(rank)] for rank in range(self._ranks.count)]

    def close(self) -> None:
        """To ranks that still need this one, it is now lost."""
        self._closing.set()
        self._heart.join()
        self._lost, self._unsent, self._group = True, [], None
        dist.destroy_process_group()

    def _fill(self, array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        with self._connected():
            self._group.recv([torch.from_numpy(array)], self._previous, 0).wait(_FOR_EVER)
        return array

    @contextmanager
    def _connected(self) -> Iterator[None]:
        self.check()
        try:
            yield
        except RuntimeError:
            self._lost = True
        self.check()

    def _beat(self) -> None:
        options = dist.AllreduceOptions()
        with suppress(RuntimeError):
            while not self._closing.wait(_BEAT_SECONDS):
                options.timeout = PATIENCE
                self._group.allreduce([torch.zeros(1)], options).wait()
        if self._closing.is_set():
            return
        self._lost = True
        # When one wait times out, gloo ends all others, and so wakes the thread that is in `_fill`.
        with suppress(RuntimeError):
            wait = self._group.recv([torch.zeros(1)], self._previous, _UNUSED_TAG).wait
            wait(timedelta(milliseconds=1))
        if self.on_loss:
            self.on_loss()
