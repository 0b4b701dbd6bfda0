"""A custom tool's Lark grammar binds its input."""

import itertools
import re

import pytest
from llguidance import LLMatcher

from runtime.server.apis.openai.lark import to_regex
from runtime.server.apis.openai.tools import read_response_tools
from runtime.text.grammar.vocabulary import guidance_tokenizer
from support.text_models import ONE_PER_STYLE, USER, allows, chat_model, real_template

EDITS = r"""
start: "*** Begin" LF edit+ "*** End" LF?  // as agents describe a patch
?edit: "+++ " name LF line+ -> add
     | "--- " name LF
name: /(.+)/
line: ("+" | " ") /(.*)/ LF
%import common.LF
"""
PATCH = '*** Begin\n+++ a/b.xml\n+<parameter>"é\\"</parameter>\n \n--- c\n*** End\n'


@pytest.mark.parametrize(
    "grammar",
    [
        'start: ("a" | "b" ".")+ ["1"] # a comment',
        'start: X~2..3 "b"?\nX: "a".."b" | /\\./',
        'start: "A"i{2} tail*\ntail: "." INT\n%import common.INT',
        'start: "a" (B ".")+\nB: "b" "1"\n%ignore " "',
    ],
)
def test_the_regex_takes_what_llguidance_does(grammar):
    regex, tokenizer = re.compile(to_regex(grammar)), chat_model().tokenizer
    theirs = guidance_tokenizer(tokenizer)
    fresh, taken = LLMatcher(theirs, grammar, log_level=0), 0
    texts = ("".join(t) for size in range(6) for t in itertools.product("ab1. ", repeat=size))
    for text in (text for text in texts if text == text.strip()):
        matcher, tokens = fresh.deep_copy(), theirs.tokenize_str(text)
        valid = matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()
        assert bool(regex.fullmatch(text)) == valid, text
        taken += valid
    assert taken


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('start: "(" start ")" | "a"', "recursive"),
        ("start: absent", "does not define absent"),
        ('start: ("a"', "not valid"),
        (
            "start: r0\n" + "".join(f"r{i}: r{i + 1} r{i + 1}\n" for i in range(40)) + "r40: INT",
            "large",
        ),
    ],
    ids=lambda text: text[:20],
)
def test_a_grammar_that_no_regex_can_stand_for(grammar, cause):
    with pytest.raises(ValueError, match=cause):
        to_regex(grammar)


@pytest.mark.parametrize("name", [*ONE_PER_STYLE, "openai-gpt-oss-120b"])
def test_it_binds_a_call_in_every_style(llama_cpp_dir, name):
    model = real_template(llama_cpp_dir, name, plain_tags=True)
    rule = {"type": "grammar", "syntax": "lark", "definition": EDITS}
    offered = read_response_tools([{"type": "custom", "name": "edit", "format": rule}], [])
    tools, write = [offered["edit"].function], model.template.call_style.write
    assert allows(model, write([("edit", {"input": PATCH})]), tools=tools)
    assert not allows(model, write([("edit", {"input": PATCH.replace("---", "-")})]), tools=tools)
    assert "(?:" not in model.tokenizer.decode(model.template.encode([USER], tools=tools))
