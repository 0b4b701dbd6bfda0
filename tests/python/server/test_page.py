"""The chat page, in Chromium."""

import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import Keys

from runtime.server.guard import Access
from support.scripted_model import THINKING, scripted_responder, user_messages
from support.serving import server_thread
from support.waiting import wait_until

MARKUP = "<img src=x onerror=document.title=1><script>document.title=1</script> [a](b) &amp;"


@pytest.fixture(scope="module")
def browser():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("chromedriver is not installed")
    options = webdriver.ChromeOptions()
    for flag in (
        "headless",
        "no-sandbox",
        "disable-dev-shm-usage",
        "disable-gpu",
        "no-proxy-server",
    ):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


class Page:
    def __init__(self, browser, url):
        browser.get(url)
        self.browser = browser

    def __getitem__(self, selector):
        return self.browser.find_element("css selector", selector)

    def texts(self, selector):
        """In one call, since a reply in progress replaces its nodes."""
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.browser.execute_script(script, selector)

    def ask(self, text):
        self.browser.execute_script("arguments[0].value = arguments[1]", self["#input"], text)
        self["#input"].send_keys(Keys.ENTER)
        wait_until(self["#send"].is_displayed)


def test_a_conversation_in_which_all_text_stays_text(serving, browser):
    def echo(prompt):
        return f"<think>{MARKUP}</think>{user_messages(prompt)[-1]}"

    client = serving(echo, template=THINKING)
    page = Page(browser, client.url)
    wait_until(lambda: page.texts("#model") == ["scripted"])
    page.ask(MARKUP)
    assert page.texts(".user, .reasoning, .answer") == [MARKUP] * 3
    assert not page.texts("#log :is(img, script, a)") and browser.title == "hybrid-runtime"
    assert "tokens/s" in page[".speed"].text
    page.ask("Again")
    assert user_messages(client.prompts[-1]) == [MARKUP, "Again"]
    page["#clear"].click()
    page.ask("Anew")
    assert user_messages(client.prompts[-1]) == page.texts(".user") == ["Anew"]

    fetched = browser.execute_script("return performance.getEntriesByType('resource')")
    assert fetched and all(entry["name"].startswith(client.url) for entry in fetched)
    assert browser.get_log("browser") == []


def test_markdown(serving, browser):
    said = (
        "# Plan\n1. **Go** *now*\n   - `a<b`\n2. 2 * 3 * 4\n\n"
        "| x | y |\n|---|--:|\n| 1 | 2 |\n\n```c\n  *p **q**\n```"
    )
    page = Page(browser, serving(said).url)
    page.ask("Hi")
    assert page[".answer"].get_attribute("innerHTML") == (
        '<h3>Plan</h3><ol start="1"><li><p><strong>Go</strong> <em>now</em></p>'
        "<ul><li><p><code>a&lt;b</code></p></li></ul></li><li><p>2 * 3 * 4</p></li></ol>"
        "<table><tr><th>x</th><th>y</th></tr><tr><td>1</td><td>2</td></tr></table>"
        "<pre>  *p **q**</pre>"
    )


def test_a_reply_streams_and_can_be_stopped(serving, gate, browser):
    client = serving(b"abcdefgh")
    client.engine.backend.before_step = gate
    page = Page(browser, client.url)
    page["#input"].send_keys("Hi", Keys.ENTER)
    gate.allow(3)
    wait_until(lambda: page.texts(".answer") == ["abc"])
    page["#stop"].click()
    wait_until(lambda: client.engine.stats().finished == {"cancelled": 1})
    wait_until(page["#send"].is_displayed)
    assert "stopped" in page[".speed"].text


def test_a_refused_message_comes_back_to_be_edited(serving, browser):
    page = Page(browser, serving("Fine.", context=16).url)
    page.ask("Far too many words.")
    assert "context holds 16" in page[".error"].text
    assert page["#input"].get_attribute("value") == "Far too many words."


def test_the_page_asks_for_the_key(browser):
    responder = scripted_responder("Fine.")
    with server_thread(Access(("s3cret",))) as client:
        client.service.open(responder)
        page = Page(browser, client.url)
        wait_until(page["#key"].is_displayed)
        page["#key"].send_keys("s3cret", Keys.ENTER)
        page.ask("Hi")
        assert page.texts(".answer") == ["Fine."]
    responder.engine.close()
