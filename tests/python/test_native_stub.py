"""The type information that ships with the native module says what the module does."""

import ast
import re
import shutil
import subprocess
import sys

import pytest

from runtime import _native

# True of every class or enum that pybind11 makes.
ARTEFACTS = r"metaclass differs|__pybind11_native_enum__|__init__ .* \*args parameter"


@pytest.fixture
def stub(pytestconfig):
    return pytestconfig.rootpath / "python/runtime/_native.pyi"


def test_stubtest_finds_the_same_names(stub, tmp_path):
    # Outside the package, so that mypy reads nothing else.
    for path in (stub, _native.__file__):
        shutil.copy(path, tmp_path)
    command = [sys.executable, "-m", "mypy.stubtest", "--concise", "_native"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    findings = result.stdout.splitlines()
    assert findings, result.stderr
    assert [line for line in findings if not re.search(ARTEFACTS, line)] == []


def counts(arguments, defaults):
    return set(range(arguments - defaults, arguments + 1))


def declared(scope, owner):
    """Each function of the stub, with how many arguments it may be given."""
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            yield from declared(node, getattr(owner, node.name))
        elif isinstance(node, ast.FunctionDef):
            given = node.args.posonlyargs + node.args.args
            yield getattr(owner, node.name), counts(len(given), len(node.args.defaults))


def bound(function):
    for text in re.findall(r"(?m)^(?:\d\. )?\w+\((.*)\) -> ", function.__doc__):
        yield from counts(len(re.findall(r"\w: ", text)), text.count(" = "))


def test_every_call_that_the_stub_allows_has_an_overload(stub):
    """stubtest cannot tell: pybind11 gives signatures in docstrings alone."""
    functions = list(declared(ast.parse(stub.read_text()), _native))
    assert functions
    for function, allowed in functions:
        if not isinstance(function, property):
            assert allowed <= set(bound(function)), function.__doc__
