import resource
import socket

import pytest

from runtime.cli import serve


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
