"""Checks that the code keeps to the layers that CONTRIBUTING.md describes.

A folder of the core includes only from itself and from those before it in LAYERS, and the planners
neither touch storage nor talk to other ranks. No Python module takes part in an import cycle, not
even through an import within a function.
"""

import ast
import graphlib
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = (
    *("base", "geometry", "store", "communication", "manifest", "formats", "state"),
    *("directory", "transfer", "save", "manager", "load", "tools"),
)
PLANNERS = ("save/plan/", "load/match/", "load/map/")
NOT_FOR_PLANNERS = ("store/", "communication/session.h", "directory/", "transfer/")


def misplaced_includes():
    for file in sorted((ROOT / "core").rglob("*.*")):
        name = str(file.relative_to(ROOT / "core"))
        allowed = ["shardkeep", *LAYERS[: LAYERS.index(name.partition("/")[0]) + 1]]
        for header in re.findall(r'^#include "(.*)"', file.read_text(), re.MULTILINE):
            is_impure = name.startswith(PLANNERS) and header.startswith(NOT_FOR_PLANNERS)
            if is_impure or header.partition("/")[0] not in allowed:
                yield f"core/{name} may not include {header}"


def imports_of(node, modules):
    """The package's modules that this code imports when it runs."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom):
        for alias in node.names:
            submodule = f"{node.module}.{alias.name}"
            yield submodule if submodule in modules else node.module
    for child in ast.iter_child_nodes(node):
        yield from imports_of(child, modules)


def import_cycles():
    modules = {
        ".".join(file.relative_to(ROOT / "python").with_suffix("").parts).removesuffix(
            ".__init__"
        ): file
        for file in (ROOT / "python").rglob("*.py")
    }
    del modules["shardkeep"]  # it imports all, and all import _core from it
    graph = {
        name: set(imports_of(ast.parse(file.read_text()), modules)) & modules.keys()
        for name, file in modules.items()
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield "an import cycle: " + " <- ".join(error.args[1])


if __name__ == "__main__":
    sys.exit("\n".join([*misplaced_includes(), *import_cycles()]) or None)
