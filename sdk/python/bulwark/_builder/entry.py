"""What the entry file exports. It cannot be run to find out, since its top level belongs to the trial."""

import ast
from collections.abc import Iterator

from bulwark._builder.imports import last_name
from bulwark._builder.sources import Project
from bulwark._guest.plan import BuildError, Kind

_AGENT_HINT = "put `@bulwark.agent` on one function from the task to the answer, or call that function `run`"
_BASES = {"backend": "bulwark.backend.Backend", "layers": "bulwark.layer.Layer"}


def find(kind: Kind, project: Project) -> str | None:
    """The name of an agent's function. Backends and layers are only checked to have a class."""
    if kind == "agent":
        return _function(project.files[project.entry_file], project.entry_file.name)
    base = _BASES[kind]
    if not any(_derives(tree, base.rpartition(".")[2]) for tree in project.files.values()):
        raise BuildError(
            f"{project.entry_file.name} has no subclass of {base}", "define one; see docs/guides/components/python.md"
        )
    return None


def _function(tree: ast.Module, shown: str) -> str:
    markers = _spellings(tree)
    marked: dict[str, ast.stmt] = {}
    bound: dict[str, ast.stmt] = {}
    for node in _top_level(tree):
        for name, wrappers in _bindings(node):
            bound[name] = node
            if any(ast.unparse(wrapper) in markers for wrapper in wrappers):
                marked[name] = node
    if len(marked) > 1:
        raise BuildError(f"{shown} marks more than one agent: {', '.join(marked)}", _AGENT_HINT)
    name = next(iter(marked), "run")
    if name not in bound:
        raise BuildError(f"{shown} has no entry function", _AGENT_HINT)
    node = bound[name]
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and not _takes_a_task(node, markers):
        raise BuildError(f"{shown}:{node.lineno}: `{name}` must take one argument, the task", _AGENT_HINT)
    return name


def _spellings(tree: ast.Module) -> set[str]:
    spellings = {"bulwark.agent"}
    for node in _top_level(tree):
        if isinstance(node, ast.Import):
            spellings |= {f"{alias.asname}.agent" for alias in node.names if alias.name == "bulwark"}
        elif isinstance(node, ast.ImportFrom) and node.module == "bulwark":
            spellings |= {alias.asname or "agent" for alias in node.names if alias.name in ("agent", "*")}
    return spellings


def _top_level(parent: ast.AST) -> Iterator[ast.stmt]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _top_level(node)
        elif isinstance(node, ast.stmt):
            yield node


def _bindings(node: ast.stmt) -> Iterator[tuple[str, list[ast.expr]]]:
    """Each name that a statement binds, with the decorators or the call that its value went through."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        yield node.name, node.decorator_list
    elif isinstance(node, ast.ImportFrom):
        yield from ((alias.asname or alias.name, []) for alias in node.names)
    elif isinstance(node, ast.Assign | ast.AnnAssign):
        wrappers = [node.value.func] if isinstance(node.value, ast.Call) else []
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        yield from ((target.id, wrappers) for target in targets if isinstance(target, ast.Name))


def _takes_a_task(function: ast.FunctionDef | ast.AsyncFunctionDef, markers: set[str]) -> bool:
    if any(ast.unparse(decorator) not in markers for decorator in function.decorator_list):
        return True  # Another decorator may change the signature.
    parameters = function.args
    positional = len(parameters.posonlyargs) + len(parameters.args)
    has_room = positional > 0 or parameters.vararg is not None
    return has_room and positional - len(parameters.defaults) <= 1 and None not in parameters.kw_defaults


def _derives(tree: ast.Module, base: str) -> bool:
    nodes = list(ast.walk(tree))
    names = {base, *(node.asname or base for node in nodes if isinstance(node, ast.alias) and node.name == base)}
    return any(last_name(parent) in names for node in nodes if isinstance(node, ast.ClassDef) for parent in node.bases)
