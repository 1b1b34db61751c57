"""Which of a Triton kernel's arguments it reads, and which it writes.

The answer is needed before the launch, when the kernel may not be compiled yet, so it comes from the source text:
each name is traced back to the parameters that it was computed from.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from graphtrack.compat.launches import Launch, kernel_source

_NOT_ADDRESSES = frozenset({"dtype", "type", "shape", "numel"})
_POINTER_KEYWORDS = ("pointer", "desc")
_OPAQUE = frozenset({"inline_asm_elementwise", "extern_elementwise"})
_BUILTINS = frozenset({"range", "min", "max", "int", "float", "len", "print", "isinstance"})


@dataclass(slots=True)
class _Usage:
    """By parameter name. `read` leaves out what the kernel stores before it loads: that is scratch space."""

    parameters: list[str] = field(default_factory=list)
    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    returned: set[str] = field(default_factory=set)


_usages: dict[tuple[str, int], _Usage] = {}


class _Tracer(ast.NodeVisitor):
    """Visiting an expression gives the parameters whose addresses may be in its value."""

    def __init__(self, function: ast.FunctionDef, scope: dict[str, Any], callers: tuple[str, ...]) -> None:
        self.usage = _Usage([arg.arg for arg in (*function.args.args, *function.args.kwonlyargs)])
        self._sources = {name: {name} for name in self.usage.parameters}
        self._scope, self._callers = scope, callers

    def generic_visit(self, node: ast.AST) -> set[str]:
        return set().union(*map(self.visit, ast.iter_child_nodes(node)))

    def visit_Constant(self, node: ast.Constant) -> set[str]:
        return set()

    def visit_Name(self, node: ast.Name) -> set[str]:
        return set(self._sources.get(node.id, ()))

    def visit_Attribute(self, node: ast.Attribute) -> set[str]:
        sources: set[str] = self.visit(node.value)
        return set() if node.attr in _NOT_ADDRESSES else sources

    def visit_Compare(self, node: ast.Compare) -> set[str]:
        self.generic_visit(node)
        return set()

    def _assign(self, targets: list[ast.expr], value: ast.expr | None) -> set[str]:
        sources = self.visit(value) if value else set()
        for name in (node for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)):
            self._sources.setdefault(name.id, set()).update(sources)
        return set()

    def visit_Assign(self, node: ast.Assign) -> set[str]:
        return self._assign(node.targets, node.value)

    def visit_AugAssign(self, node: ast.AugAssign) -> set[str]:
        return self._assign([node.target], node.value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> set[str]:
        return self._assign([node.target], node.value)

    def visit_Return(self, node: ast.Return) -> set[str]:
        self.usage.returned |= self.generic_visit(node)
        return set()

    def visit_For(self, node: ast.For) -> set[str]:
        self._assign([node.target], node.iter)
        return self.visit_While(node)

    def visit_While(self, node: ast.While | ast.For) -> set[str]:
        self.generic_visit(node)
        return self.generic_visit(node)  # again, for what one iteration hands to the next

    def visit_Call(self, node: ast.Call) -> set[str]:
        name = node.func.attr if isinstance(node.func, ast.Attribute) else getattr(node.func, "id", "")
        receiver = self.visit(node.func.value) if isinstance(node.func, ast.Attribute) else set()
        positional = [self.visit(arg) for arg in node.args]
        keywords = {keyword.arg: self.visit(keyword.value) for keyword in node.keywords}
        everything: set[str] = receiver.union(*positional, *keywords.values())
        callee = self._resolve(node.func)
        if (inner := _usage_of(callee, self._callers)) is not None:
            given = dict(zip(inner.parameters, positional, strict=False)) | keywords
            parts = inner.read, inner.written, inner.returned
            read, written, returned = ({s for name in part for s in given.get(name, ())} for part in parts)
            self._note(read, written)
            return returned
        loads, stores = name.startswith(("load", "gather", "atomic_")), name.startswith(("store", "scatter", "atomic_"))
        if loads or stores:
            by_keyword = next((keywords[key] for key in _POINTER_KEYWORDS if key in keywords), everything)
            pointers = receiver or (positional[0] if positional else by_keyword)
            self._note(pointers if loads else set(), pointers if stores else set())
            return set()
        known = receiver or name in _BUILTINS or str(getattr(callee, "__module__", "")).startswith("triton.")
        if not known or name in _OPAQUE:
            self._note(set(), everything)
        return everything

    def _note(self, read: set[str], written: set[str]) -> None:
        self.usage.read |= read - self.usage.written
        self.usage.written |= written

    def _resolve(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(self._resolve(node.value), node.attr, None)
        return self._scope.get(node.id) if isinstance(node, ast.Name) and node.id not in self._sources else None


def _usage_of(kernel: Any, callers: tuple[str, ...] = ()) -> _Usage | None:
    if (source := kernel_source(kernel)) is None or source[0] in callers:
        return None
    text, scope = source
    key = text, id(scope)
    if key in _usages:
        return _usages[key]
    function = next(node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef))
    tracer = _Tracer(function, scope, (*callers, text))
    for statement in function.body:
        tracer.visit(statement)
    _usages[key] = tracer.usage
    return tracer.usage


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)
    # Tensor descriptors and `triton.reinterpret` keep theirs in `base`.
    elif isinstance(tensor := value if isinstance(value, Tensor) else getattr(value, "base", None), Tensor):
        yield tensor


def accesses(launch: Launch) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that a launch is known to read, and those that it may write."""
    reads: list[Tensor] = []
    writes: list[Tensor] = []
    for name, value in launch.arguments:
        if not (tensors := list(_tensors(value))):
            continue
        if launch.generated and name.startswith(("in_ptr", "out_ptr", "in_out_ptr")):
            read, written = name.startswith("in_"), "out_" in name
        else:
            usage = _usage_of(launch.kernel) or _Usage()
            read, written = name in usage.read, name in usage.written or name not in usage.read
        reads += tensors if read else ()
        writes += tensors if written else ()
    return reads, writes
