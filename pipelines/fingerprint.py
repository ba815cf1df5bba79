"""Fingerprints of the code that determines a stage's result. No module is imported to compute one."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cmi.files import digest
from pipelines.provenance import PACKAGES

# The other modules of `pipelines` decide where and when a stage runs, not what it computes.
_FOLLOWED_PACKAGES = ("cmi.", "pipelines.report.")
_IGNORED_MODULES = {"cmi.errors", "cmi.files", "cmi.remote", "cmi.tables", "cmi.config.workflow"}
_DOCUMENTED_NODES = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


class _Module(NamedTuple):
    code_digest: str
    imported_names: frozenset[str]


def compute_fingerprint(module_names: Iterable[str], packages: Sequence[Path] = PACKAGES) -> str:
    """Covers these modules and their transitive imports, apart from comments, docstrings and formatting."""
    digests: dict[str, str] = {}
    pending = set(module_names)
    visited = set(pending)
    while pending:
        name = pending.pop()
        path = _find_source(name, packages)
        if path is None:  # `from package import name` may name a function.
            continue
        module = _parse_module(path.read_bytes())
        templates = [template.read_text() for template in sorted(path.parent.glob(f"{path.stem}.html"))]
        digests[name] = digest([module.code_digest, templates])
        pending |= module.imported_names - visited
        visited |= module.imported_names
    return digest(digests)


def _find_source(module_name: str, packages: Sequence[Path]) -> Path | None:
    """Ray unpacks each package in a directory of its own, so they need not share a parent."""
    package_name, *parts = module_name.split(".")
    bases = [package.joinpath(*parts) for package in packages if package.name == package_name]
    paths = (path for base in bases for path in (base / "__init__.py", base.with_suffix(".py")))
    return next(filter(Path.is_file, paths), None)


@cache
def _parse_module(source: bytes) -> _Module:
    tree, imported_names = ast.parse(source), set[str]()
    for node in _walk_statements(tree):
        if isinstance(node, ast.Import):
            imported_names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported_names |= {str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, _DOCUMENTED_NODES):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    followed = {name for name in imported_names if name.startswith(_FOLLOWED_PACKAGES)} - _IGNORED_MODULES
    # The output of ast.dump differs between Python versions, and a store may move between them.
    return _Module(digest(ast.unparse(tree)), frozenset(followed))


def _walk_statements(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _walk_statements(child)


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
