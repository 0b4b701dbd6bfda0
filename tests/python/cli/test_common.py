import os
import subprocess
import sys

import pytest

from runtime.cli.common import Parser


def command(body):
    lines = ["from runtime.cli.common import run", "import runtime", "def main():", f" {body}"]
    return [sys.executable, "-c", "\n".join([*lines, "run(main)"])]


@pytest.mark.parametrize(
    ("body", "status", "stderr"),
    [
        (
            "raise runtime.ModelError('two\\nlines \\x1b[2J \\xe9')",
            1,
            "error: two lines \\x1b[2J é\n",
        ),
        ("open('/absent/file')", 1, "error: /absent/file: No such file or directory\n"),
        ("raise MemoryError", 1, "error: MemoryError\n"),
        ("raise KeyboardInterrupt", 130, ""),
    ],
)
def test_a_failure_is_at_most_one_line_even_in_a_c_locale(body, status, stderr):
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = subprocess.run(command(body), capture_output=True, env=ascii_only)
    assert (result.returncode, result.stderr.decode()) == (status, stderr)


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(command("print('x')"), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.parametrize("flag", ["--tem", "-sy", "-sm"])
def test_a_flag_is_never_guessed(flag, capsys):
    parser = Parser()
    for name in ("--temp", "-sys", "-s"):
        parser.add_argument(name)
    with pytest.raises(SystemExit, match="2"):
        parser.parse_args([flag, "1"])
    assert capsys.readouterr().err == f"error: unrecognized arguments: {flag} 1 (see --help)\n"
