"""The rules of the source tree that import-linter's contracts cannot state."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import runtime
from runtime.families import FAMILIES

ROOT = Path(runtime.__file__).parent


def test_only_families_know_an_architecture_s_name():
    """Tokenizers and call styles share some of the names, so `text` may not ask for one at all."""
    names = {*FAMILIES, *(name for family in FAMILIES.values() for name in family.model_types)}
    found = []
    for path in ROOT.rglob("*.py"):
        if (package := path.relative_to(ROOT).parts[0]) == "families":
            continue
        banned = {"architecture", "general.architecture", "model_type"}
        for node in ast.walk(ast.parse(path.read_text())):
            word = node.value if isinstance(node, ast.Constant) else getattr(node, "attr", None)
            if word in (banned if package == "text" else names):
                found.append(f"{path}:{node.lineno}: {word}")
    assert not found


def test_no_module_imports_itself_through_others():
    """Imports inside functions count, as do those for types and those of a package's own root."""
    graph = grimp.build_graph("runtime", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # raises an error that lists a circle
    assert order.index("runtime._native") < order.index("runtime.llm")
