"""What docs/architecture.md says of the folders and of the public names."""

import ast
import inspect
from importlib.util import resolve_name
from pathlib import Path

import pytest

import ebbtide
import ebbtide_actors
from ebbtide.formats import FORMATS

# Each may import only those to its left.
ORDER = {
    ebbtide_actors: "model ports kernel messages telemetry budget cache_planner transcript compactor",
    ebbtide: "extras providers formats tokens stores recall assembler supervisor conversation runtime "
    "standalone __init__ gateway integrations replay cli __main__",
}


def modules(package):
    root = Path(package.__file__).parent
    for path in sorted(root.rglob("*.py")):
        yield path.relative_to(root).with_suffix("").parts, ast.parse(path.read_text(encoding="utf-8"))


def imports(package, parts, tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name(
                "." * node.level + (node.module or ""), ".".join([package.__name__, *parts[:-1]])
            )
            yield from (f"{base}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", ORDER, ids=lambda package: package.__name__)
def test_imports_between_folders_go_one_way(package):
    rank, backwards = {name: place for place, name in enumerate(ORDER[package].split())}, []
    for parts, tree in modules(package):
        for name in imports(package, parts, tree):
            top, folder, *_ = (*name.split("."), "__init__")
            if top == package.__name__ and rank.get(folder, rank.get("__init__")) > rank[parts[0]]:
                backwards.append(("/".join(parts), name))
    assert backwards == []


@pytest.mark.parametrize("package", ORDER, ids=lambda package: package.__name__)
def test_a_package_root_has_at_most_six_modules(package):
    assert 0 < sum(len(parts) == 1 for parts, _ in modules(package)) <= 6


def test_the_actors_never_import_the_runtime():
    imported = {
        name.partition(".")[0]
        for module in modules(ebbtide_actors)
        for name in imports(ebbtide_actors, *module)
    }
    assert "anyio" in imported
    assert not imported & {"ebbtide", "sqlite3", "psycopg", "tiktoken"}


def test_nothing_outside_the_formats_branches_on_a_formats_name():
    branches = [
        ("/".join(parts), node.lineno)
        for package in ORDER
        for parts, tree in modules(package)
        for node in ast.walk(tree)
        if parts[0] != "formats" and isinstance(node, ast.Compare) and "format" in ast.unparse(node)
        if any(isinstance(leaf, ast.Constant) and leaf.value in FORMATS for leaf in ast.walk(node))
    ]
    assert branches == []


@pytest.mark.parametrize("name", ebbtide.__all__)
def test_a_public_name_shows_under_the_package_and_documents_its_arguments(name):
    item = getattr(ebbtide, name)
    assert item.__module__ == "ebbtide" and item.__doc__
    for key, member in vars(item).items():
        if key == "__init__" and name in ("Runtime", "ContextManager", "ProgressiveCompressor"):
            text = item.__doc__
        elif not key.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
            assert (text := member.__doc__), key
        else:
            continue
        arguments = inspect.signature(member).parameters if callable(member) else ()
        assert [a for a in arguments if a != "self" and f"{a}:" not in text and f"`{a}`" not in text] == [], (
            key
        )
