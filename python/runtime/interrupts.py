"""Keeps signal handlers, which may raise, from running in the middle of bookkeeping."""

# `signal` wraps these same functions in enum lookups that would cost 100 µs of every step.
import _signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable, Collection
from types import FrameType

ALL_SIGNALS: Collection[int] = tuple(_signal.valid_signals())


class DeferredInterrupt:
    """Runs the signals' handlers after the `with` block instead of inside it.

    One that an outer block defers already is left to that.
    """

    def __init__(self, signals: Collection[int] = (_signal.SIGINT,)) -> None:
        self._signals = signals
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._frames: dict[int, FrameType | None] = {}

    def __enter__(self) -> None:
        for number in self._signals if _in_main_thread() else ():
            handler = _signal.getsignal(number)
            if callable(handler) and not isinstance(handler, DeferredInterrupt):
                self._handlers[number] = handler
                _signal.signal(number, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._frames.setdefault(number, frame)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) is self:  # or the handler has named its successor
                _signal.signal(number, handler)
        self.deliver()

    def deliver(self) -> None:
        """Does nothing on a thread that runs no handlers."""
        while self._frames and _in_main_thread():
            number, frame = self._frames.popitem()
            self._handlers[number](number, frame)


def allow_interrupt() -> None:
    """Runs a deferred handler now: for a long wait inside a step, which may then be abandoned."""
    if isinstance(handler := _signal.getsignal(_signal.SIGINT), DeferredInterrupt):
        handler.deliver()


def _in_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
