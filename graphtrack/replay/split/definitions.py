"""The syntax tree of a function, if the source on disk is still what it was compiled from."""

import __future__

import ast
import contextlib
import copy
import functools
import inspect
import linecache
import re
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from graphtrack.memory.collector import uncollected
from graphtrack.observe.bytecode import decode

Position = tuple[int, int]  # a line and a column
SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_originals: dict[int, tuple[CodeType, weakref.ref[CodeType]]] = {}  # by `id`: code in two files can be equal
_UNHEARD = "<graphtrack rereading>"  # the file that the compiler's warnings are about
_READ_THE_FRAME = {"locals", "exec", "_getframe", "currentframe", "breakpoint", "set_trace"}
_VARIABLE_FIELDS: dict[type, str] = {
    ast.Name: "id", ast.arg: "arg", ast.ExceptHandler: "name", ast.MatchAs: "name", ast.MatchStar: "name",
    ast.MatchMapping: "rest",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Definition:
    """`node` has no decorators, defaults or docstring, and spells out private names and `super()`."""

    code: CodeType
    node: ast.FunctionDef
    class_name: str
    rebindable: frozenset[str]  # the variables that some `nonlocal` beside it names

    def compile(self, node: ast.FunctionDef, free: tuple[str, ...] = ()) -> CodeType:
        """The code of `node`, which passes for this function in tracebacks."""
        # The class is there for private names. Any mention of `super` would take its cell.
        outer = f"def outer({', '.join(free)}): {'pass' if '__class__' in free else 'global __class__'}"
        module = parse(f"class {self.class_name}:\n {outer}")
        module.body[0].body[0].body.append(node)  # type: ignore[attr-defined]
        code = _compiled(ast.fix_missing_locations(module), self.code.co_filename, _flags(self.code))
        code = next(inner for inner in codes_in(code) if inner.co_name == node.name)
        code = _renamed(code, code.co_qualname, self.code.co_qualname).replace(co_name=self.code.co_name)
        for inner in list(codes_in(code))[1:]:
            place = inner.co_name, inner.co_firstlineno
            twins = [own for own in codes_in(self.code) if (own.co_name, own.co_firstlineno) == place]
            if len(twins) == 1:
                _originals[id(inner)] = twins[0], weakref.ref(inner, functools.partial(_originals.pop, id(inner)))
        return code


def original_of(code: CodeType) -> CodeType:
    """A function that a driver or a part defines is the one that the original would have defined."""
    return _originals.get(id(code), (code,))[0]


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def position_of(code: CodeType, offset: int) -> Position:
    """A column of -1 stands for the whole line."""
    line, _, column, _ = _positions(code)[offset // 2]
    return line or code.co_firstlineno, -1 if column is None else column


@functools.lru_cache(maxsize=256)
def _positions(code: CodeType) -> list[tuple[int | None, ...]]:
    return list(code.co_positions())


def _renamed(code: CodeType, old: str, new: str) -> CodeType:
    constants = (
        _renamed(c, old, new) if isinstance(c, CodeType) else c.replace(old, new) if isinstance(c, str) else c
        for c in code.co_consts
    )
    return code.replace(co_qualname=code.co_qualname.replace(old, new), co_consts=tuple(constants))


def _flags(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


def _compiled(module: ast.Module, file: str, flags: int) -> CodeType:
    return _moved(_compile_quietly(module, flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), file)


def _moved(code: CodeType, file: str) -> CodeType:
    constants = tuple(_moved(c, file) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_filename=file, co_consts=constants)


def _compile_quietly(source: str | ast.Module, flags: int) -> Any:
    """Its warnings were issued at the import. `catch_warnings` would hide other threads', and repeat earlier ones."""
    filters: Any = getattr(warnings, "_get_filters", lambda: warnings.filters)()  # from Python 3.14, the context's
    filters.insert(0, ignoring := ("ignore", None, Warning, re.compile(_UNHEARD), 0))
    try:
        with uncollected():  # on Python 3.11, parsing fails if a finalizer lets another thread parse
            return compile(source, _UNHEARD, "exec", flags, dont_inherit=True)
    finally:
        with contextlib.suppress(ValueError):  # another thread has reset them
            filters.remove(ignoring)


def parse(text: str) -> ast.Module:
    """`ast.parse`, for any thread."""
    return _compile_quietly(text, ast.PyCF_ONLY_AST)  # type: ignore[no-any-return]


_parsed = functools.lru_cache(maxsize=32)(parse)


def calls_eval(code: CodeType) -> bool:
    """The builtin, and not a module's method."""
    named = (each for each in decode(code) if each.argument == "eval") if "eval" in code.co_names else ()
    return any(each.op not in ("LOAD_ATTR", "LOAD_METHOD") or "builtins" in code.co_names for each in named)


def definition_of(code: CodeType) -> Definition | None:
    """None if it has no usable source."""
    if code.co_flags & SUSPENDS or not _READ_THE_FRAME.isdisjoint(code.co_names) or calls_eval(code):
        return None
    if (top := _statement_around(code)) is None:
        linecache.checkcache(code.co_filename)  # it may have been edited and imported again
        if (top := _statement_around(code)) is None:
            return None
    found = [(node, owner) for node, owner in _functions(top, "_") if _defines(node, code)]
    if not found:
        return None
    function, owner = found[-1]
    node = _normalized(copy.deepcopy(function), owner, in_class="__class__" in code.co_freevars)
    if any(_lists_variables(inner) or _binds_by_another_name(inner, owner) for inner in _same_class(node)):
        return None
    nonlocals = (name for inner in ast.walk(top) if isinstance(inner, ast.Nonlocal) for name in inner.names)
    return Definition(code, node, owner, frozenset(_mangled(name, owner) for name in nonlocals))


def _statement_around(code: CodeType) -> ast.stmt | None:
    """The one at the top level of its file."""
    try:
        module = _parsed("".join(linecache.getlines(code.co_filename)))
        top = next((node for node in module.body if code.co_firstlineno <= (node.end_lineno or 0)), None)
        return top if top is not None and _compiles_to(module, top, code) else None
    except (SyntaxError, ValueError, RecursionError):
        return None


def _compiles_to(module: ast.Module, top: ast.stmt, code: CodeType) -> bool:
    """Imports change how method calls are compiled, and a notebook compiles each statement without them."""
    imports = [node for node in module.body if not isinstance(node, ast.FunctionDef | ast.ClassDef) or node is top]
    units = (_compiled(ast.Module(body, []), code.co_filename, _flags(code)) for body in (imports, [top]))
    twins = (inner for unit in units for inner in codes_in(unit) if inner.co_firstlineno == code.co_firstlineno)
    return any(twin.replace(co_name=code.co_name) == code for twin in twins)  # torch renames its decorators' code


def _functions(node: ast.AST, owner: str) -> Iterator[tuple[ast.FunctionDef | ast.Lambda, str]]:
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        yield node, owner
    for child in ast.iter_child_nodes(node):
        yield from _functions(child, node.name if isinstance(node, ast.ClassDef) else owner)


def _defines(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = node.decorator_list[0] if node.decorator_list else node
        return code.co_name != "<lambda>" and first.lineno == code.co_firstlineno
    body = node.body.lineno, node.body.end_lineno, node.body.col_offset, node.body.end_col_offset
    return code.co_name == "<lambda>" and node.lineno == code.co_firstlineno and body in _positions(code)


def _lists_variables(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and not node.args and getattr(node.func, "id", "") in ("vars", "dir")


def _mangled(name: str, owner: str) -> str:
    is_private = name.startswith("__") and not name.endswith("__") and owner.strip("_")
    return f"_{owner.lstrip('_')}{name}" if is_private else name


def _same_class(node: ast.AST) -> Iterator[ast.AST]:
    """All the nodes whose private names are mangled alike."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, ast.ClassDef) and isinstance(child, ast.stmt)):
            yield from _same_class(child)


def _binds_by_another_name(node: ast.AST, owner: str) -> bool:
    """The variable of a private function, class or module is mangled, and its own name is not."""
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.alias):
        return False
    name = getattr(node, "asname", None) or node.name.partition(".")[0]
    return _mangled(name, owner) != name


def _normalized(found: ast.FunctionDef | ast.Lambda, owner: str, *, in_class: bool) -> ast.FunctionDef:
    node: Any = ast.copy_location(parse("def _graphtrack_function(): pass").body[0], found)
    if isinstance(found, ast.Lambda):
        node.body = [ast.copy_location(ast.Return(found.body), found.body)]
    else:
        node.body = found.body[ast.get_docstring(found) is not None :]
    node.args = arguments = found.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    for inner in _same_class(node):
        if isinstance(inner, ast.Global | ast.Nonlocal):
            inner.names = [_mangled(name, owner) for name in inner.names]
        elif (field := _VARIABLE_FIELDS.get(type(inner))) and (name := getattr(inner, field)):
            setattr(inner, field, _mangled(name, owner))
    if in_class and (positional := arguments.posonlyargs + arguments.args):
        _spell_out_super(node, positional[0].arg)
    return node  # type: ignore[no-any-return]


def _spell_out_super(node: ast.AST, instance: str) -> None:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Call) and getattr(child.func, "id", "") == "super" and not child.args:
            child.args = [ast.copy_location(ast.Name(name, ast.Load()), child) for name in ("__class__", instance)]
        elif not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef):
            _spell_out_super(child, instance)
