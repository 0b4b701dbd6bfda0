"""A request's one way down, which the terminal, the Python API and the server all take.

A front makes a `Task`. The `Responder` turns it into prompt tokens and queues those, and the
`Generation` that it returns fills a `Reply` as it is read.
"""

from runtime.responder.generation import Generation, Piece
from runtime.responder.reply import Block, Reply, block_started_by
from runtime.responder.responder import Responder
from runtime.responder.task import NO_TOOLS, Chat, Messages, Prompt, Task, ToolUse
from runtime.text import AnswerFormat

__all__ = [
    "NO_TOOLS",
    "AnswerFormat",
    "Block",
    "Chat",
    "Generation",
    "Messages",
    "Piece",
    "Prompt",
    "Reply",
    "Responder",
    "Task",
    "ToolUse",
    "block_started_by",
]
