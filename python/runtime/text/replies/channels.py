"""Reads gpt-oss's replies, which are messages that each name a channel or a recipient.

    <|channel|>analysis<|message|>…<|end|><|start|>assistant<|channel|>final<|message|>…

A call's header holds `to=functions.NAME`, before or after its channel, whichever that is.
"""

import re
from collections.abc import Callable

from runtime.text.messages import TOOL_NAME
from runtime.text.replies.finder import CallFinder
from runtime.text.replies.scanner import Scanner, Sink, Step
from runtime.text.tools import Tools

_START, _CHANNEL, _BODY, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_RECIPIENT = re.compile(
    rf"(?:to\s*=\s*\"?(?:functions\s+)?|\b(?=functions\.))(?!(?:assistant|user|all)\b)({TOOL_NAME})"
)
_REASONING = re.compile(r"<\|channel\|>\s*analysis")
_HEADER_WORDS = ("<|", "assistant", "analysis", "comment", "final", "to=", "functions.")
_LABELS = re.compile(r"(?:\s|<\|\w+\|>|assistant|analysis|commentary|final)*")


def read_channels(
    scanner: Scanner, finder: CallFinder | None, begin: Callable[[bool], Sink], in_answer: bool
) -> Step[None]:
    """`begin(is_reasoning)` gives the sink for a message's text. A cut-off header is dropped."""
    has_header = not in_answer and (yield from scanner.sees(_CHANNEL, _START, "to="))
    while True:
        header = (yield from _header(scanner, finder)) if has_header else ""
        has_body = not has_header or (yield from scanner.exactly(_BODY))
        if not (has_body or scanner.text) and scanner.cut_off:
            return
        recipients = _RECIPIENT.findall(header)
        sink = _on_demand(begin, bool(_REASONING.search(header)) and not recipients)
        if finder and (name := _called(recipients, finder.tools)):
            yield from finder.read_body(name, sink)
        elif not has_body:  # the text has run into the header
            sink(_LABELS.sub("", header, count=1))
        elif not has_header:
            sink = begin(False)
        if not (marker := (yield from _body(scanner, sink))):
            return
        scanner.take(len(_END) if marker == _END else 0)
        has_header = True


def _body(scanner: Scanner, sink: Sink) -> Step[str]:
    """Reads up to the marker that ends a message. One that leads to no header is text."""
    while marker := (yield from scanner.until([_END, _START, _CHANNEL], sink)):
        start = scanner.mark()
        scanner.take(len(marker))
        scanner.starved = False
        leads_on = (yield from scanner.sees(*_HEADER_WORDS)) or scanner.starved
        scanner.rewind(start)
        if leads_on:
            break
        sink(scanner.take(len(marker)))
    return marker


def _header(scanner: Scanner, finder: CallFinder | None) -> Step[str]:
    """Reads up to the body, which may lack its marker."""
    start = scanner.mark()
    while (marker := (yield from scanner.until([_BODY, _END, "{", "to="]))) == "to=":
        scanner.take(len(marker))
        if finder:
            finder.announce(scanner.text)
    return scanner.since(start)


def _called(recipients: list[str], tools: Tools) -> str:
    """A tool on offer, however it is addressed; or else any name under `functions.`."""
    unknown = (r.removeprefix("functions.") for r in recipients if r.startswith("functions."))
    return next(filter(None, (*map(tools.find, recipients), *unknown)), "")


def _on_demand(begin: Callable[[bool], Sink], is_reasoning: bool) -> Sink:
    """A message begins with its first text, so that one with none leaves no gap."""
    sinks: list[Sink] = []

    def sink(text: str) -> None:
        if text and not sinks:
            sinks.append(begin(is_reasoning))
        if sinks:
            sinks[0](text)

    return sink
