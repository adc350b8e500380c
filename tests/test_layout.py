"""What the package imports. import-linter checks the direction of its own imports."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

from helpers import ROOT


def list_imported_modules():
    nodes = [node for source in (ROOT / "countihc").rglob("*.py") for node in ast.walk(ast.parse(source.read_text()))]
    from_imports = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    return from_imports | {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}


def normalize_distribution_name(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def test_libraries_are_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [names for extra, names in project["optional-dependencies"].items() if extra != "dev"]
    declared = {normalize_distribution_name(name) for names in (project["dependencies"], *extras) for name in names}
    modules = {name.split(".")[0] for name in list_imported_modules()} - sys.stdlib_module_names - {"countihc"}
    providers = packages_distributions()
    undeclared = [name for name in modules if not declared & set(map(normalize_distribution_name, providers[name]))]
    assert undeclared == []


def test_no_private_library_modules():
    library_modules = {name for name in list_imported_modules() if not name.startswith("countihc")}
    assert [name for name in library_modules if "._" in name] == []
