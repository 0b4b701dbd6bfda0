"""The pieces that a reply is split into. None of them is empty."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Answer:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int  # from 0 in each reply
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A call's pieces join into a JSON object, unless the reply is `unfinished`."""

    index: int
    text: str


Event = Reasoning | Answer | CallStart | CallArguments
