"""Real servers on loopback, in this process or in their own, and clients for them."""

import http.client
import json
import re
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from functools import cached_property
from types import SimpleNamespace
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from runtime.server.guard import Access
from runtime.server.listener import listen, url_of
from runtime.server.runner import Runner
from runtime.server.service import Service
from support.waiting import PATIENCE

ASK = [{"role": "user", "content": "Hi"}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ROUTES = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)


def asking(route, text="Hi", limit=None, **fields):
    """A body that asks any route to answer `text`."""
    if route == RESPONSES:
        return {"input": text, "max_output_tokens": limit, **fields}
    if route == COMPLETIONS:
        return {"prompt": f"{text}:", "max_tokens": limit, **fields}
    return {"messages": [{"role": "user", "content": text}], "max_tokens": limit, **fields}


def hermes(calls):
    written = (json.dumps({"name": name, "arguments": given}) for name, given in calls)
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in written)


class Client:
    """The SDKs check every reply against their own types."""

    def __init__(self, url, key="unused"):
        self.url = url
        self._address = urlsplit(url).hostname, urlsplit(url).port
        self._options = {
            "api_key": key,
            "max_retries": 0,
            "timeout": PATIENCE,
            "_strict_response_validation": True,
        }

    @cached_property
    def openai(self):
        import openai

        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{self.url}/v1", http_client=direct, **self._options)

    @cached_property
    def anthropic(self):
        import anthropic

        direct = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(base_url=self.url, http_client=direct, **self._options)

    def send(self, path, body=None, headers=None, method=None):
        """The open connection, with the response unread. A body is JSON data, or raw bytes."""
        connection = http.client.HTTPConnection(*self._address, timeout=PATIENCE)
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def fetch(self, path, body=None, headers=None, method=None):
        with closing(self.send(path, body, headers, method)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        is_json = text and response.headers["content-type"] == "application/json"
        value = json.loads(text) if is_json else None
        return SimpleNamespace(
            status=response.status, headers=response.headers, text=text, json=value
        )

    def connect(self):
        return socket.create_connection(self._address, PATIENCE)

    def metrics(self):
        """By name; the series of one name are added up."""
        totals = {}
        for family in text_string_to_metric_families(self.fetch("/metrics").text):
            for sample in family.samples:
                totals[sample.name] = totals.get(sample.name, 0) + sample.value
        return totals


@contextmanager
def server_thread(access=None):
    """A client, whose `service` has no model yet."""
    service, listener = Service(), listen("127.0.0.1", 0)
    client = Client(url_of(listener))
    client.service = service
    with Runner(service, listener, access or Access()):
        yield client


@contextmanager
def server_process(log, *flags):
    """A client of `python -m runtime.serve`, once that is ready; `process` is the server."""
    command = [sys.executable, "-m", "runtime.serve", "--port", "0", *map(str, flags)]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as process:
        try:
            # A model may have to be fetched first, so only the server's end stops the wait.
            while not (ready := re.search(r"Ready at (\S+)\n", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            client = Client(ready[1])
            client.process = process
            yield client
        finally:
            process.kill()
