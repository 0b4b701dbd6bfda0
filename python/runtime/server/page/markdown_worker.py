"""Turns Markdown into inert HTML in a worker process, and so imports nothing of ours.

The HTML runs nothing and fetches nothing: tags in the text stay text, and an image is only a link.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from html import escape

import nh3
import pygments
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from math_core import LatexError, LatexToMathML
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

_DISPLAY_MATH = r"\$\$(?P<dollars>(?:(?!\$\$).)+)\$\$|\\\[(?P<brackets>(?:(?!\\\]).)+)\\\]"
_MATH_BLOCK = re.compile(_DISPLAY_MATH, re.DOTALL)
# A price is no formula: no space lies just inside the dollars, and no digit just after them.
_MATH_SPAN = re.compile(
    _DISPLAY_MATH + r"|\\\((?P<parentheses>.+?)\\\)"
    r"|\$(?P<dollar>(?!\s)[^$`\n]+(?<![\s\\]))\$(?!\w)",
    re.DOTALL,
)
_LINE_BREAK = re.compile(r"<br ?/?>")  # the only way to break a line in a table

_TEXT_TAGS = (
    "a blockquote br code em h1 h2 h3 h4 h5 h6 hr input li ol p pre s span strong "
    "table tbody td th thead tr ul"
)
_MATH_TAGS = (
    "math menclose mfrac mi mmultiscripts mn mo mover mpadded mphantom mprescripts mroot mrow "
    "mspace msqrt mstyle msub msubsup msup mtable mtd mtext mtr munder munderover"
)
_MATH_ATTRIBUTES = (
    "accent accentunder depth display displaystyle form height largeop linethickness lspace "
    "mathvariant maxsize minsize movablelimits notation rspace scriptlevel stretchy "
    "style symmetric width"
)
_STYLES = (
    "border border-bottom border-left border-right border-top color font-size justify-items "
    "margin-left padding padding-bottom padding-left padding-right padding-top text-align width"
)
_sanitizer = nh3.Cleaner(
    tags={*_TEXT_TAGS.split(), *_MATH_TAGS.split()},
    attributes={
        **{tag: set(_MATH_ATTRIBUTES.split()) for tag in _MATH_TAGS.split()},
        **{tag: {"class"} for tag in ("code", "span")},
        **{tag: {"style"} for tag in ("td", "th")},
        "a": {"href", "title"},
        "input": {"checked"},
        "ol": {"start"},
    },
    set_tag_attribute_values={
        "a": {"target": "_blank"},
        "input": {"type": "checkbox", "disabled": ""},
    },
    filter_style_properties=set(_STYLES.split()),
    url_schemes={"http", "https", "mailto"},
    url_relative="deny",
)
_latex = LatexToMathML(allow_unreliable_rendering=True, fancy_error=False)


def _push_math(state: StateBlock | StateInline, found: re.Match[str]) -> None:
    token = state.push("math", "", 0)
    token.content, token.markup = found[found.lastgroup or 0], found[0]


def _math_span(state: StateInline, silent: bool) -> bool:
    if not (found := _MATH_SPAN.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        _push_math(state, found)
    state.pos = found.end()
    return True


def _math_block(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Ahead of the other rules, to which a formula's lines look like lists and headings."""
    if not state.src.startswith(("$$", "\\["), state.bMarks[first] + state.tShift[first]):
        return False
    for last in range(first, end):
        text = state.getLines(first, last + 1, state.blkIndent, False).strip()
        if found := _MATH_BLOCK.fullmatch(text):
            if not silent:
                _push_math(state, found)
                state.line = last + 1
            return True
        if state.isEmpty(last):
            break
    return False


def _line_break(state: StateInline, silent: bool) -> bool:
    if not (found := _LINE_BREAK.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("hardbreak", "br", 0)
    state.pos = found.end()
    return True


# A reply is rendered again as it grows, so its finished formulas and code are remembered.
@lru_cache(maxsize=1024)
def _formula(latex: str, markup: str) -> str:
    if "\\tag" in latex and "\\begin" not in latex:
        latex = f"\\begin{{equation}}{latex}\\end{{equation}}"
    try:
        return _latex.convert_with_local_state(latex, displaystyle=markup[:2] in ("$$", "\\["))
    except LatexError:
        return escape(markup)


@lru_cache(maxsize=32)
def _highlight(code: str, language: str, _: str) -> str:
    try:
        lexer = get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return ""
    return pygments.highlight(code, lexer, HtmlFormatter(nowrap=True))


def _render_math(_: object, tokens: Sequence[Token], index: int, *rest: object) -> str:
    return _formula(tokens[index].content, tokens[index].markup)


def _render_image(_: object, tokens: Sequence[Token], index: int, *rest: object) -> str:
    url = str(tokens[index].attrs["src"])
    return f'<a href="{escape(url)}">{escape(tokens[index].content or url)}</a>'


_markdown = MarkdownIt(
    "gfm-like", {"html": False, "breaks": True, "tasklists": True, "highlight": _highlight}
)
assert _markdown.linkify
_markdown.linkify.set({"fuzzy_link": False})  # or setup.py would be a site in Paraguay
_markdown.inline.ruler.before("escape", "math", _math_span)
_markdown.inline.ruler.push("line_break", _line_break)
_markdown.block.ruler.before("fence", "math", _math_block, {"alt": ["paragraph"]})
_markdown.add_render_rule("math", _render_math)
_markdown.add_render_rule("image", _render_image)


def answer(text: str) -> str:
    return _sanitizer.clean(_markdown.render(text))
