"""Where later conversations will part from this one, which recurrent layers must know ahead."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from runtime.engine.cache.pages import common_length
from runtime.responder.task import Chat

_OTHER_QUESTION = {"role": "user", "content": "\N{PILCROW SIGN}"}
_OTHER_ANSWER = {"role": "assistant", "content": "\N{PILCROW SIGN}"}

_MAX_REMEMBERED = 16


class TurnFinder:
    """Remembers the last branches' tokens: they stay the same through a loop of tool calls."""

    def __init__(self) -> None:
        self._recent: dict[str, list[int]] = {}  # replaced and never changed, as threads share it

    def find(
        self, chat: Chat, tokens: list[int], encode: Callable[[Chat], list[int]]
    ) -> Iterator[int]:
        """How much of `tokens` another first question keeps, an edit of the last, and a new one.

        The last matters most: many templates drop all reasoning since a question after another.
        """
        messages = list(chat.messages)
        if not (asked := [index for index, one in enumerate(messages) if one["role"] == "user"]):
            return
        starts = [messages[:index] for index in sorted({asked[0], asked[-1]})]
        for start in (*starts, [*messages[: asked[-1] + 1], _OTHER_ANSWER]):
            with suppress(ValueError):  # the template may refuse what it was never asked for
                other = replace(chat, messages=[*start, _OTHER_QUESTION], continue_last=False)
                branch = self._recent.get(key := repr(other)) or encode(other)
                older = [entry for entry in self._recent.items() if entry[0] != key]
                self._recent = dict([*older, (key, branch)][-_MAX_REMEMBERED:])
                yield common_length(tokens, branch)
