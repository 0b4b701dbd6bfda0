"""Between text and tokens: tokenizers, chat templates and the parsing of replies."""

from runtime.text.streaming import Detokenizer, StopMatcher
from runtime.text.template import ChatTemplate
from runtime.text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "Detokenizer", "StopMatcher", "Tokenizer"]
