"""Keeps Ctrl-C from landing in the middle of the engine's bookkeeping."""

# `signal` wraps these same functions in enum lookups that would cost 100 µs of every step.
import _signal  # type: ignore[import-not-found]
import threading
from types import FrameType


class DeferredInterrupt:
    """Runs the SIGINT handler after the `with` block instead of inside it."""

    def __enter__(self) -> None:
        self._frames: list[FrameType | None] = []
        in_main_thread = threading.get_ident() == threading.main_thread().ident
        self._handler = _signal.getsignal(_signal.SIGINT) if in_main_thread else None
        if callable(self._handler):
            frames = self._frames
            _signal.signal(_signal.SIGINT, lambda _, frame: frames.append(frame))

    def __exit__(self, *_: object) -> None:
        if callable(self._handler):
            _signal.signal(_signal.SIGINT, self._handler)
            if self._frames:
                self._handler(_signal.SIGINT, self._frames[0])
