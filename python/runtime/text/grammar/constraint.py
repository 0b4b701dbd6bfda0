"""Holds a reply to a JSON schema, a regex or a tool call, through `llguidance`."""

import json
import re
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from runtime.text.grammar.lark import Grammar
from runtime.text.messages import Json, plain_data, tool_schemas
from runtime.text.styles import CHANNEL_CALL
from runtime.text.templates.template import ChatTemplate, Opening
from runtime.text.tokenizers.tokenizer import Tokenizer, require_unicode

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_CHARACTERS = 1 << 18  # in one schema or regex; `plain_data` limits a schema's depth


class Constraint:
    """The state of one reply. An end token is allowed only where the reply is complete.

    The answer must fit `schema` or `regex`, and may instead be calls of `tools`. With `force`,
    it must be calls: of any tools for True, or one call of the tool so named. Reasoning before it
    is free. For a plain completion, `template` is None.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate | None = None,
        prompt_tokens: Sequence[int] = (),
        *,
        schema: Mapping[str, Any] | None = None,
        regex: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        force: bool | str = False,
        parallel: bool = True,
    ) -> None:
        from llguidance import LLMatcher

        grammar = Grammar(tokenizer._vocabulary.controls)
        answers = [] if force else [_answer(grammar, schema, regex)]
        if template and template.thinking and template.opening(prompt_tokens) is Opening.AT_START:
            answers = [grammar.answer(template.thinking, answer) for answer in answers]
        style = template.call_style if template and tools else None
        schemas = _allowed_tools(tools, force)
        if style:
            several = parallel and not isinstance(force, str) and style is not CHANNEL_CALL
            answers.append(grammar.calls(style, schemas, several))
        elif force:
            raise ValueError("this model writes tool calls in a style that cannot be forced")
        source = grammar.source(
            f"{_lead(grammar, template, prompt_tokens)} ({' | '.join(answers)})"
        )
        require_unicode(source)

        self._tokenizer = tokenizer  # the matcher calls back into it
        self._matcher = LLMatcher(_guidance_tokenizer(tokenizer), source, log_level=0)
        self._mask = self._next_mask()

    def restrict(self, logits: NDArray[np.float32]) -> None:
        """Sets the logits of the tokens that cannot come next to minus infinity."""
        bits = np.frombuffer(self._mask, np.uint8)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        logits[allowed == 0] = -np.inf

    def accept(self, token: int) -> None:
        """Raises ValueError for a forbidden token, or if the grammar proves too complex."""
        self._matcher.consume_token(token)
        self._mask = self._next_mask()

    def _next_mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise ValueError(f"cannot constrain the reply: {_summary(self._matcher.get_error())}")
        return mask


def _summary(error: str) -> str:
    """Without the excerpt of our grammar and the state of the parser."""
    lines = error.partition("<state>")[0].splitlines()
    kept = (line.strip() for line in lines if "|" not in line[:8] and line.strip(" ^"))
    return re.sub(r"^at \d+\(\d+\): ", "", " ".join(kept))[:300]


def _bounded(text: str, what: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{what} is past the limit of {MAX_CHARACTERS} characters")


def _answer(grammar: Grammar, schema: Mapping[str, Any] | None, regex: str | None) -> str:
    if isinstance(regex, str) and schema is None:
        _bounded(regex, "the regex")
        return grammar.regex(regex)
    if isinstance(schema, Mapping) and regex is None:
        plain = plain_data(schema, "the JSON schema")
        _bounded(json.dumps(plain), "the JSON schema")
        return grammar.json_answer(plain)
    raise ValueError("give either a JSON schema, as an object, or a regex, as a string")


def _allowed_tools(tools: Sequence[Mapping[str, Any]] | None, force: bool | str) -> dict[str, Json]:
    schemas = tool_schemas(tools)
    if force and not schemas:
        raise ValueError("a tool call is required, but there are no tools")
    if isinstance(force, str):
        if force not in schemas:
            raise ValueError(f"the required tool {force!r} is not among the tools")
        schemas = {force: schemas[force]}
    _bounded(json.dumps(schemas), "the JSON schema of the tools")
    return schemas


def _lead(grammar: Grammar, template: ChatTemplate | None, prompt_tokens: Sequence[int]) -> str:
    """What may come before the answer."""
    if not template or not template.thinking:
        return ""
    opening = template.opening(prompt_tokens)
    if opening is Opening.AFTER_REASONING:
        return grammar.space()
    return grammar.reasoning(template.thinking, opened=opening is Opening.IN_REASONING)


class _Tokens:
    """A tokenizer in the shape that llguidance asks for. It must not keep ours alive."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer: Tokenizer = weakref.proxy(tokenizer)
        spelled = [tokenizer.token_bytes(token) for token in range(tokenizer.vocab_size)]
        special = {token for token, data in enumerate(spelled) if not data}
        special |= {*tokenizer._vocabulary.controls.values(), *tokenizer.stop_tokens}
        self._bytes = {d[0]: t for t, d in enumerate(spelled) if len(d) == 1 and t not in special}
        self.tokens = [data or b"<padding>" for data in spelled]
        self.special_token_ids = sorted(special)
        self.eos_token_id = min(tokenizer.stop_tokens)

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell exactly `data`, for text that the grammar leaves no choice about."""
        tokenizer = self._tokenizer
        tokens = []
        for index, part in enumerate(tokenizer._plain_marker.split(data.decode())):
            tokens += (
                [tokenizer._vocabulary.markers[part]] if index % 2 else tokenizer._bpe.encode(part)
            )
        if b"".join(map(tokenizer.token_bytes, tokens)) == data:
            return tokens
        return [self._bytes[byte] for byte in data if byte in self._bytes]


_built: "weakref.WeakKeyDictionary[Tokenizer, LLTokenizer]" = weakref.WeakKeyDictionary()
_building = threading.Lock()


def _guidance_tokenizer(tokenizer: Tokenizer) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    if not tokenizer.stop_tokens:
        raise ValueError("the model has no end token, so its replies cannot be constrained")
    with _building:
        if tokenizer not in _built:
            wrapper = TokenizerWrapper(_Tokens(tokenizer))
            _built[tokenizer] = LLTokenizer(wrapper, eos_token=sorted(tokenizer.stop_tokens))
        return _built[tokenizer]
