"""Reads gpt-oss's replies, which are messages that each name a channel or a recipient.

    <|channel|>analysis<|message|>…<|end|><|start|>assistant<|channel|>final<|message|>…

A call's header holds `to=functions.NAME`, before or after its channel.
"""

import re
from collections.abc import Callable

from runtime.text.messages import TOOL_NAME
from runtime.text.replies.calls import CallReader
from runtime.text.replies.scanner import Scanner, Sink, Step

_START, _CHANNEL, _BODY, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_RECIPIENT = re.compile(rf"\bto=functions\.({TOOL_NAME})")
_REASONING = re.compile(r"<\|channel\|>\s*analysis")


def read_channels(
    scanner: Scanner, calls: CallReader | None, begin: Callable[[bool], Sink], in_answer: bool
) -> Step[None]:
    """`begin(is_reasoning)` gives the sink for a message's text. A cut-off header is dropped."""
    has_header = not in_answer and (
        (yield from scanner.sees(_CHANNEL)) or (yield from scanner.sees("to="))
    )
    while True:
        pieces: list[str] = []
        if has_header and not scanner.take(len((yield from scanner.until([_BODY], pieces.append)))):
            return
        header = "".join(pieces)
        if calls and (recipient := _RECIPIENT.search(header)):
            yield from calls.read_body(recipient[1])
            sink: Sink = pieces.append  # whatever trails the arguments is no text
        else:
            sink = begin(bool(_REASONING.search(header)))
        if not (marker := (yield from scanner.until([_END, _START, _CHANNEL], sink))):
            return
        scanner.take(len(_END) if marker == _END else 0)
        has_header = True
