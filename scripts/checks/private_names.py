"""Check that no module uses a private name from outside its own package.

    python scripts/checks/private_names.py

A package is a folder or a module directly under ampkit/ or recipes/. torch's private names may be
used only in ampkit/torch_private.py. The exit status is 1 if any other use is found.
"""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_EXEMPT = "ampkit.torch_private"
# Python documents these, in spite of their underscores.
_DOCUMENTED = {"_asdict", "_exit", "_fields", "_getframe", "_make", "_replace"}


def violations(root: Path) -> list[str]:
    """Return each use of another package's private name, as `file:line: name`."""
    paths = sorted(path for top in ("ampkit", "recipes") for path in (root / top).rglob("*.py"))
    trees = {path.relative_to(root): ast.parse(path.read_bytes()) for path in paths}
    defined: dict[str, set[str]] = defaultdict(set)
    for path, tree in trees.items():
        defined[_package(path)].update(_definitions(tree))
    return [
        f"{path}:{line}: {name}"
        for path, tree in trees.items()
        if _package(path) != _EXEMPT
        for line, name in _foreign_uses(tree, _package(path), defined[_package(path)])
    ]


def _package(path: Path) -> str:
    top, name = path.with_suffix("").parts[:2]
    return f"ampkit.{name}" if top == "ampkit" else f"ampkit.recipes.{name}"


def _is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__") and name not in _DOCUMENTED


def _definitions(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            owner = ast.unparse(node.value)
            if owner in ("self", "cls", "ctx"):
                yield node.attr


def _foreign_uses(tree: ast.Module, package: str, defined: set[str]) -> Iterator[tuple[int, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and _is_private(node.attr):
            if node.attr not in defined:
                yield node.lineno, node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                if any(map(_is_private, name.split("."))) and not name.startswith(f"{package}."):
                    yield node.lineno, name


if __name__ == "__main__":
    found = violations(ROOT)
    print("\n".join(found) or "No private name is used outside its package.")
    sys.exit(bool(found))
