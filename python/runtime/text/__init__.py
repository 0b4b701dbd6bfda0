"""Between text and tokens: tokenizers, chat templates and the parsing of replies."""

from runtime.text.grammar.constraint import AnswerFormat, Constraint, constrain
from runtime.text.replies.events import Answer, CallArguments, CallStart, Event, Reasoning
from runtime.text.replies.reply import ReplyParser
from runtime.text.replies.streaming import Detokenizer, StopMatcher
from runtime.text.templates.template import ChatTemplate
from runtime.text.tokenizers.tokenizer import Tokenizer

__all__ = [
    "Answer",
    "AnswerFormat",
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
    "constrain",
]
