"""The imports of one module, read from its syntax."""

import ast
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bulwark._guest.plan import Need

_IMPORTERS = {"import_module", "__import__"}
_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError"}
_NEEDS: tuple[Need, ...] = ("now", "later", "optional")


class Statement(NamedTuple):
    """`module` may start with dots. If `computed`, it is only the package of a name that is made at run time."""

    module: str
    names: list[str]
    line: int
    need: Need
    computed: bool = False


def weaker(first: Need, second: Need) -> Need:
    return max(first, second, key=_NEEDS.index)


def statements(nodes: Iterable[ast.AST], need: Need = "now") -> Iterator[Statement]:
    # With a stack, since a long chain of `+` or `elif` is deeper than Python's recursion.
    stack = [(node, need) for node in nodes][::-1]
    while stack:
        node, need = stack.pop()
        if isinstance(node, ast.Import):
            yield from (Statement(alias.name, [], node.lineno, need) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = [alias.name for alias in node.names]
            yield Statement("." * node.level + (node.module or ""), names, node.lineno, need)
        elif isinstance(node, ast.Call) and last_name(node.func) in _IMPORTERS and node.args:
            yield _called(node.args[0], weaker(need, "later"))
        stack += reversed(list(_children(node, need)))


def last_name(node: ast.AST | None) -> str | None:
    """The `c` of `a.b.c`."""
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


def _children(node: ast.AST, need: Need) -> Iterator[tuple[ast.AST, Need]]:
    if isinstance(node, ast.If) and _never_true(node.test):
        yield from ((child, need) for child in node.orelse)
    elif isinstance(node, ast.Try) and any(_has_fallback(handler, need) for handler in node.handlers):
        yield from ((child, "optional") for child in (*node.body, *node.handlers, *node.orelse))
        yield from ((child, need) for child in node.finalbody)
    elif isinstance(node, ast.With) and any(_suppresses(item.context_expr) for item in node.items):
        yield from ((child, "optional") for child in node.body)
    else:
        may_not_run = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.If | ast.Match)
        yield from ((child, weaker(need, "later") if may_not_run else need) for child in ast.iter_child_nodes(node))


def _never_true(test: ast.expr) -> bool:
    is_main = isinstance(test, ast.Compare) and ast.unparse(test) == "__name__ == '__main__'"
    return is_main or last_name(test) == "TYPE_CHECKING"


def _has_fallback(handler: ast.ExceptHandler, need: Need) -> bool:
    caught = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    names = {last_name(kind) for kind in caught}
    # In a function, `except Exception` is there for the work, not for the import.
    return bool(names & _IMPORT_ERRORS) or (need == "now" and (handler.type is None or "Exception" in names))


def _suppresses(manager: ast.expr) -> bool:
    return (
        isinstance(manager, ast.Call)
        and last_name(manager.func) == "suppress"
        and any(last_name(kind) in _IMPORT_ERRORS for kind in manager.args)
    )


def _called(name: ast.expr, need: Need) -> Statement:
    if isinstance(name, ast.Constant) and isinstance(name.value, str):
        return Statement(name.value, [], name.lineno, need)
    start = name.values[0] if isinstance(name, ast.JoinedStr) and name.values else getattr(name, "left", None)
    prefix = start.value if isinstance(start, ast.Constant) and isinstance(start.value, str) else ""
    package = prefix.rpartition(".")[0] or ("." if prefix.startswith(".") else "")
    return Statement(package, [], name.lineno, need, computed=True)
