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
            _signal.signal(_signal.SIGINT, self)

    def __call__(self, _: int, frame: FrameType | None) -> None:
        self._frames.append(frame)

    def __exit__(self, *_: object) -> None:
        if callable(self._handler):
            _signal.signal(_signal.SIGINT, self._handler)
            self.deliver()

    def deliver(self) -> None:
        if self._frames and self._handler:
            frame, self._frames = self._frames[0], []
            self._handler(_signal.SIGINT, frame)


def allow_interrupt() -> None:
    """Runs a deferred handler now: for a long wait inside a step, which may then be abandoned."""
    handler = _signal.getsignal(_signal.SIGINT)
    if (
        isinstance(handler, DeferredInterrupt)
        and threading.current_thread() is threading.main_thread()
    ):
        handler.deliver()
