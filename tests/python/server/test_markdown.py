"""The HTML that the chat page gets for a reply."""

import re

import pytest

from runtime.server.page import routes
from runtime.server.page.markdown_worker import _latex
from runtime.server.page.markdown_worker import answer as to_html


def tags(html):
    return " ".join(re.findall(r"<(\w+)", html))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("## A\n\n> *b* ~~c~~\n\n---", "h2 blockquote p em s hr"),
        ("- [x] done\n  1. inner", "ul li input ol li"),
        ("| a |\n|---|\n| b<br>c |", "table thead tr th tbody tr td br"),
        ("https://example.org, but not setup.py", "p a"),
        ("$a$ and \\(b\\)", "p math mi math mi"),
        ("So:\n\\[\na\n=\n- b\n\\]\nand so on", "p math mi mo mo mi p"),
        ("1. So\n   $$\n   a\n   $$", "ol li math mi"),
        ("From $5 to $6, in $HOME/$USER, or `$a$`", "p code"),
        ("```nothing-known\n$a$ <b>\n```", "pre code"),
        ("$$\\unknown <b>$$ and half of one: \\(a", "p"),
    ],
)
def test_what_models_write(text, expected):
    assert tags(to_html(text)) == expected


@pytest.mark.parametrize(
    "latex",
    [
        r"\boxed{\sum_{i=1}^n \binom{n}{i} \sqrt[3]{x} \underbrace{\overline a}_b}",
        r"\begin{aligned} a &= \left(\dfrac12\right) \\ c &= \mathrm{d}\!x \end{aligned}",
        r"\begin{array}{c|l} \hline 1 & \color{red} 2 \\ \Big( & \text{if } x \end{array}",
    ],
)
def test_the_sanitizer_leaves_a_formula_whole(latex):
    def parts(html):
        return re.findall(r"<\w+|[\w-]+[=:]", html)

    expected = _latex.convert_with_local_state(latex, displaystyle=True)
    assert parts(to_html(f"$${latex}$$")) == parts(expected)


@pytest.mark.parametrize(
    "text",
    [
        "<script>a</script><img src=x onerror=a><iframe src=x></iframe><style>*{}</style>",
        "[a](javascript:b) [a](data:text/html,b) [a](/slots) [a](//host/b) <vbscript:b>",
        "![a](data:image/png;base64,AAAA) ![a](javascript:b)",
        "$\\text{</mtext><img src=x>}$ $\\href{javascript:a}{b}$",
        '```"><img src=x>\n</code><img src=x>\n```',
    ],
)
def test_nothing_runs_or_is_fetched(text):
    html = to_html(text)
    assert set(tags(html).split()) <= {"p", "a", "pre", "code", "math", "mtext"}
    assert not re.search(r"<[^>]*(href|src|on\w+)=", re.sub(r'class="[^"]*"', "", html))


def test_the_route_has_limits_and_outlives_them(server, monkeypatch):
    def render(text):
        return server.fetch("/page/markdown", {"text": text})

    assert render("a" * (routes.MAX_CHARACTERS + 1)).status == 400
    with monkeypatch.context() as patch:
        patch.setattr(routes, "MAX_CPU_SECONDS", 0.01)
        assert "past the limit of 0.01 seconds" in render("*a* " * 100_000).text
    assert render("*a*").json == {"html": "<p><em>a</em></p>\n"}
