"""A package is used through what it exports."""

import ast
from importlib import import_module
from pathlib import Path

import gradcheck

ROOT = Path(gradcheck.__file__).parent


def bypasses(source, own):
    """What some code of the package `own` takes from another that does not list it."""
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.ImportFrom) or not node.module.startswith("gradcheck."):
            continue
        for alias in node.names:
            steps = [*node.module.split(".")[1:], alias.name]
            for depth in range(1, len(steps)):
                if steps[0] != own and ROOT.joinpath(*steps[:depth]).is_dir():
                    package = import_module(".".join(["gradcheck", *steps[:depth]]))
                    if steps[depth] not in getattr(package, "__all__", ()):
                        yield ".".join(steps)


def test_no_package_reaches_past_the_exports_of_another():
    modules = [path for path in ROOT.rglob("*.py") if path != ROOT / "__init__.py"]
    found = {
        f"{path.relative_to(ROOT)}: {name}"
        for path in modules
        for name in bypasses(path.read_bytes(), path.relative_to(ROOT).parts[0])
    }
    assert not found


def test_an_inner_module_is_only_for_its_own_package():
    source = "from gradcheck.graph.files import load_model"
    assert list(bypasses(source, "check")) == ["graph.files.load_model"]
    assert not list(bypasses(source, "graph"))
