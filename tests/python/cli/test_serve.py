import resource
import socket

import pytest

from runtime.cli import serve
from runtime.cli.keys import key_list, read_keys
from support.serving import server_process
from support.tiny_models import tiny_model


def test_a_busy_port_is_found_before_the_model(command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = command(serve.main, "--port", port, "-m", tmp_path / "absent.gguf")
    assert result.status == 1
    assert result.err == f"error: cannot listen on 127.0.0.1 port {port}: Address already in use\n"


@pytest.mark.parametrize(
    ("flags", "warns"),
    [([], False), (["--host", "0.0.0.0"], True), (["--host", "0.0.0.0", "--api-key", "k"], False)],
)
def test_a_warning_when_exposed_without_a_key(command, tmp_path, flags, warns):
    result = command(serve.main, "--port", 0, "-m", tmp_path / "absent.gguf", *flags)
    assert ("set --api-key" in result.err) == warns
    assert result.status == 1 and "absent.gguf" in result.err.splitlines()[-1]


@pytest.mark.parametrize(
    "flags", [("--api-key", ""), ("--port", "65536"), ("--cors-origins", "a.example"), ("-np", "0")]
)
def test_a_bad_flag_is_named(command, flags):
    result = command(serve.main, *flags)
    assert result.status == 2 and flags[0] in result.err


def test_the_soft_limit_on_descriptors_is_lifted(command, tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard))
    try:
        command(serve.main, "-m", tmp_path / "absent.gguf", "--port", 0)
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (hard, hard)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_come_from_flags_files_and_the_environment(monkeypatch, tmp_path, encoding):
    (tmp_path / "keys").write_text("# the team\n\nthree \nwith,comma", encoding, newline="\r\n")
    (tmp_path / "more").write_text("four\n")
    monkeypatch.setenv("LLAMA_ARG_API_KEY_FILE", str(tmp_path / "more"))
    monkeypatch.setenv("LLAMA_API_KEY", "five, six\n")
    found = read_keys(key_list("one,two"), [tmp_path / "keys"])
    assert found == ("one", "two", "three", "with,comma", "four", "five", "six")


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("LLAMA_API_KEY", "", "LLAMA_API_KEY needs keys"),
        ("LLAMA_API_KEY", "hush hush", "LLAMA_API_KEY needs keys"),
        ("LLAMA_ARG_API_KEY_FILE", "", "names no file"),
        ("LLAMA_ARG_API_KEY_FILE", "absent", "absent: No such file"),
        ("LLAMA_ARG_API_KEY_FILE", "empty", "empty holds no key"),
        ("LLAMA_ARG_API_KEY_FILE", "spaced", "spaced, line 2: a key is"),
    ],
)
def test_a_lost_key_never_opens_the_server(command, monkeypatch, tmp_path, variable, value, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").write_text("# nobody\n")
    (tmp_path / "spaced").write_text("fine\nhush hush\n")
    monkeypatch.setenv(variable, value)
    result = command(serve.main, "--port", 0, "-m", "absent.gguf")
    assert result.status == 1 and cause in result.err
    assert "hush" not in result.err and "Listening" not in result.err


def test_the_server_asks_for_the_keys_that_it_was_given(monkeypatch, tmp_path):
    (tmp_path / "keys").write_text("filed\n")
    monkeypatch.setenv("LLAMA_API_KEY", "moved")
    flags = ("-m", tiny_model("llama").folder, "-t", 1, "--api-key-file", tmp_path / "keys")
    with server_process(tmp_path / "log", *flags) as client:
        for key, status in {"moved": 200, "filed": 200, "other": 401, "": 401}.items():
            assert client.fetch("/v1/models", headers={"x-api-key": key}).status == status
