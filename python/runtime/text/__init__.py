"""Between text and tokens: tokenizers, chat templates and the parsing of replies."""

from runtime.text.constraint import Constraint
from runtime.text.events import Answer, CallArguments, CallStart, Event, Reasoning
from runtime.text.reply import ReplyParser
from runtime.text.streaming import Detokenizer, StopMatcher
from runtime.text.template import ChatTemplate
from runtime.text.tokenizer import Tokenizer

__all__ = [
    "Answer",
    "CallArguments",
    "CallStart",
    "ChatTemplate",
    "Constraint",
    "Detokenizer",
    "Event",
    "Reasoning",
    "ReplyParser",
    "StopMatcher",
    "Tokenizer",
]
