"""Rules for the source tree that the import linter cannot state."""

import ast
from collections import defaultdict

from tests.support.helpers import ROOT


def modules(package):
    """The dotted name and the syntax tree of each module of a package."""
    for path in sorted((ROOT / package).rglob("*.py")):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        yield name, ast.parse(path.read_text("utf-8"))


def imported_by(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def may_import(importer, imported):
    package, *parts = imported.split(".")
    if package == "benchmarks":
        return importer == "tests.project.test_benchmarks"
    if package != "tests" or parts[0] == "support":
        return True
    # What only one folder of tests needs, such as a fuzzer or a table of cases, lies in it.
    is_beside = parts[0] == importer.split(".")[1]
    return is_beside and not any(part.startswith(("test_", "conftest")) for part in parts)


def test_tests_share_code_only_through_support():
    forbidden = [
        f"{importer} imports {imported}"
        for importer, tree in modules("tests")
        for imported in imported_by(tree)
        if not may_import(importer, imported)
    ]
    assert forbidden == []


def test_no_public_class_name_has_two_meanings():
    homes = defaultdict(list)
    for module, tree in modules("qtool"):
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(module)
    assert {name: found for name, found in homes.items() if len(found) > 1} == {}
