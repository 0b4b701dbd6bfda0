"""A whole chat model around the scripted back end, with a real tokenizer and template."""

import re
from functools import cache

from runtime.engine import Engine
from runtime.engine.sampling import model_defaults
from runtime.responder import Responder
from support.scripted_backend import ScriptedBackend
from support.text_models import CHATML, END, chat_model

THINKING = "{# <think> </think> #}" + CHATML
_OPENING = "<|im_start|>assistant\n"

_chat_model = cache(chat_model)


def user_messages(prompt):
    return re.findall(r"<\|im_start\|>user\n(.*?)<\|im_end\|>", prompt, re.DOTALL)


def scripted_responder(reply, *, template=CHATML, **backend_options):
    """The model says `reply`, or `reply(prompt text)`, and then its end token.

    A reply is text, or bytes to be said one token each. A plain prompt ends at its first colon.
    """
    model = _chat_model(template)
    tokenizer = model.tokenizer
    spelled = [tokenizer.token_bytes(token) for token in range(tokenizer.vocab_size)]

    def script(history):
        text = b"".join(spelled[token] for token in history)
        prompt, opening, said = text.rpartition(_OPENING.encode())
        if not opening:
            prompt, opening, said = text.partition(b":")
        whole = reply((prompt + opening).decode()) if callable(reply) else reply
        if isinstance(whole, bytes):
            tokens = [spelled.index(bytes([byte])) for byte in whole]
        else:
            tokens = tokenizer.encode(whole, parse_special=True)
        length = 0
        for token in tokens:
            if length >= len(said):
                return token
            length += len(spelled[token])
        return spelled.index(END.encode())

    options = {"vocab_size": tokenizer.vocab_size, "context": 1024, **backend_options}
    engine = Engine(ScriptedBackend(script, **options))
    return Responder("scripted", engine, tokenizer, model.template, model_defaults({}), {})
