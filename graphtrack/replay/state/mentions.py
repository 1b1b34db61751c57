"""What a code object could read and write, and what it does with a truth value, from its bytecode."""

import builtins
import dis
import functools
import itertools
import re
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from graphtrack.observe.bytecode import Instruction, decode
from graphtrack.observe.sites import is_installed, is_library

APPEND = object()  # among a container's keys: it is appended to
Keys = frozenset[object] | None  # the constant keys that a container is used with; None if it is used in any other way

_VARIABLES = {"LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME"}
Chain = tuple[str, ...]  # a variable, and attributes of it in turn

_REFLECTION = {"getattr", "hasattr", "setattr", "delattr", "vars"}
_COMPUTING = ("FORMAT_", "BINARY_", "BUILD_", "CALL_METHOD", "POP_JUMP", "JUMP_IF")
_BY_NAME = ("__dict__", "__setattr__", "__getattribute__", "attrgetter", "methodcaller", "globals")
_ITERATING = ("GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND", "CONTAINS_OP")
_FORMATTING = ("FORMAT_VALUE", "FORMAT_SIMPLE", "CONVERT_VALUE")
_NOISE = {"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL", "KW_NAMES", "RESUME", "NOT_TAKEN"}


@dataclass(slots=True)
class Mentions:
    """The names in one code object."""

    loaded: set[str] = field(default_factory=set)  # attributes read for their value
    called: set[str] = field(default_factory=set)  # attributes that are only called
    stored: set[str] = field(default_factory=set)
    globals: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    keys: dict[str, Keys] = field(default_factory=dict)  # by attribute, global or cell
    local_keys: dict[str, Keys] = field(default_factory=dict)
    naming_variables: list[str] = field(default_factory=list)  # `name` in `getattr(x, name)`
    reflects_on_anything: bool = False  # it computes an attribute of an object that no chain of names leads to
    reflected: list[tuple[str, ...]] = field(default_factory=list)  # `a.b` in `vars(a.b)` or `getattr(a.b, f"w{i}")`
    compared: list[Chain] = field(default_factory=list)  # operands of `==`, `in` and formatting
    touched: list[tuple[Chain | None, str]] = field(default_factory=list)  # `a.b = 1`, `getattr(a, "b", 1)`
    global_names: list[Chain | None] = field(default_factory=list)  # `a.b` in `globals()[a.b]`; None for any
    finds_modules: bool = False  # by name, through `sys.modules` or `import_module`
    owners: set[tuple[str, str]] = field(default_factory=set)  # `(a, b)` for `a.b`, and `("", b)` if it is iterated
    strings: set[str] = field(default_factory=set)  # constants that may name attributes
    stores_items: bool = False
    asks_types: bool = False  # with `type`, `id` or `match`, of what may be a container
    needs_frame: bool = False  # `Names.resolve_reflection` has something to find out


def _instructions(code: CodeType) -> list[Instruction]:
    return [instruction for instruction in decode(code) if instruction.op not in _NOISE]


def merge_keys(table: dict[str, Keys], name: str, keys: Keys) -> None:
    known = table.get(name, frozenset())
    table[name] = None if known is None or keys is None else known | keys


def _keys_used(after: list[Instruction]) -> Keys:
    """How the value on top of the stack is used by the instructions that come next."""
    ops = [instruction.op for instruction in after]
    if ops[:1] == ["LOAD_CONST"] and (
        ops[1:2] in (["BINARY_SUBSCR"], ["STORE_SUBSCR"]) or ops[1:4] == ["COPY", "COPY", "BINARY_SUBSCR"]
    ):
        return frozenset([after[0].argument]) if isinstance(after[0].argument, str) else None
    if ops[:1] == ["LOAD_METHOD"] and after[0].argument == "append":
        return frozenset([APPEND])
    constant_call = ops[1:3] == ["LOAD_CONST", "CALL"] or ops[1:4] == ["LOAD_CONST", "LOAD_CONST", "CALL"]
    if ops[:1] == ["LOAD_METHOD"] and after[0].argument == "get" and constant_call:
        return frozenset([after[1].argument])
    return None


def _note_reflection(mentions: Mentions, name: str, after: list[Instruction]) -> None:
    """Note which attribute a call of `getattr` or its like can mean."""
    operands = after[: next((at for at, i in enumerate(after) if i.op.startswith("CALL")), len(after))]
    length = next((at for at, i in enumerate(operands) if at and i.op != "LOAD_ATTR"), len(operands))
    chain, rest = operands[:length], operands[length:]
    follows = [i.op for i in rest[1:]]
    simple = not any(i.op.startswith(_COMPUTING) for i in rest) and set(follows[1:]) <= {"LOAD_ATTR"}
    simple = simple and follows[:1] not in (["LOAD_ATTR"], ["LOAD_METHOD"])
    if simple and rest and rest[0].op == "LOAD_CONST":
        mentions.touched.append((tuple(i.argument for i in chain), rest[0].argument))
        return  # among the code's strings
    if simple and rest and rest[0].op in ("LOAD_FAST", "LOAD_DEREF"):
        mentions.naming_variables.append(rest[0].argument)
        return
    if chain and chain[0].op in _VARIABLES:
        mentions.reflected.append(tuple(i.argument for i in chain))
    # The object may be `layers[i]` or `get()`, of which the chain is only the start.
    ends_in_chain = bool(rest) and rest[0].op.startswith("LOAD_") and "BINARY_SUBSCR" not in follows[:3]
    is_constant = len(operands) > 1 and any(i.op == "LOAD_CONST" and isinstance(i.argument, str) for i in operands[-2:])
    if not ends_in_chain and is_constant:
        mentions.touched += [(None, i.argument) for i in operands[-2:] if isinstance(i.argument, str)]
    if not ends_in_chain and not is_constant and (rest or name != "vars"):
        mentions.reflects_on_anything = True


def _chain_before(instructions: list[Instruction], at: int) -> tuple[str, ...] | None:
    start = at - 1
    while start > 0 and instructions[start].op == "LOAD_ATTR":
        start -= 1
    return tuple(i.argument for i in instructions[start:at]) if instructions[start].op in _VARIABLES else None


def _chain_from(instructions: list[Instruction], at: int) -> Chain | None:
    if at >= len(instructions) or instructions[at].op not in _VARIABLES:
        return None
    attributes = itertools.takewhile(lambda i: i.op == "LOAD_ATTR", instructions[at + 1 : at + 12])
    return instructions[at].argument, *(i.argument for i in attributes)


def _note_globals(mentions: Mentions, after: list[Instruction]) -> None:
    """Note which global `globals()` is asked for. `after` begins with its call."""
    is_get = [(i.op, i.argument) for i in after[1:2]] == [("LOAD_METHOD", "get")]
    key = after[1 + is_get :]
    chain = _chain_from(key, 0)
    ops = [i.op for i in key[len(chain) if chain else 1 :]]
    is_whole_key = ops[:1] in (["BINARY_SUBSCR"], ["STORE_SUBSCR"], ["DELETE_SUBSCR"])
    is_whole_key = is_whole_key or (is_get and (ops[:1] == ["CALL"] or ops[1:2] == ["CALL"]))
    if is_whole_key and key[0].op == "LOAD_CONST" and isinstance(name := key[0].argument, str):
        mentions.globals.add(name)
        mentions.loaded.add(name)
        mentions.keys[name] = None
    else:
        mentions.global_names.append(chain if is_whole_key else None)


def _may_tell_containers_apart(instructions: list[Instruction], at: int) -> bool:
    """Of a call of `type` or `id`, whose argument begins at `at`."""
    chain = _chain_from(instructions, at) or ()
    call = at + len(chain)
    if [i.op for i in instructions[call : call + 1]] != ["CALL"]:
        return True
    other = _chain_from(instructions, call + 1) or ("",)
    use = next((i.op for i in instructions[call + 1 + bool(other[0]) :] if i.op != "LOAD_ATTR"), "")
    is_no_container = other[0] == "nn" or other[-1] in ("Tensor", "Parameter", "int", "float", "bool", "str")
    is_compared = use in ("IS_OP", "COMPARE_OP") and is_no_container
    return not (chain == ("self",) or is_compared or (use in _FORMATTING and not other[0]))


def _note_uses(found: Mentions, instructions: list[Instruction], at: int) -> None:
    """What only the program's own code is asked about."""
    op, name, _, start = instructions[at]
    before = instructions[at - 1]
    if op == "LOAD_ATTR":
        found.owners.add((before.argument if before.op in (*_VARIABLES, "LOAD_ATTR") else "?", name))
        if instructions[at + 1].op in _ITERATING:
            found.owners.add(("", name))
        found.finds_modules |= name == "modules" and before.argument == "sys"
    elif op in ("STORE_ATTR", "DELETE_ATTR") and (chain := _chain_before(instructions, at)) != ("self",):
        found.touched.append((chain, name))
    elif op == "STORE_SUBSCR" or op == "STORE_SLICE":
        found.stores_items = True
    elif op in _FORMATTING or op == "CONTAINS_OP" or (op == "COMPARE_OP" and name in ("==", "!=")):
        if before.op != "LOAD_CONST":
            left = (n for n in range(max(at - 24, 0), at) if instructions[n].start == start and op not in _FORMATTING)
            chains = _chain_before(instructions, at), _chain_from(instructions, next(left, len(instructions)))
            found.compared += filter(None, chains)
    elif op in ("MATCH_SEQUENCE", "MATCH_MAPPING"):
        found.asks_types = True
    elif op in ("LOAD_GLOBAL", "LOAD_NAME") and name in ("type", "id"):
        found.asks_types |= _may_tell_containers_apart(instructions, at + 1)
    elif op in ("LOAD_GLOBAL", "LOAD_NAME") and name == "globals":
        _note_globals(found, instructions[at + 1 : at + 16])
    elif op in ("LOAD_GLOBAL", "LOAD_NAME") and name == "dir":
        found.reflected += filter(None, [_chain_from(instructions, at + 1)])
    elif op in ("LOAD_GLOBAL", "LOAD_NAME") and name in ("str", "repr", "format"):
        found.compared += filter(None, [_chain_from(instructions, at + 1)])


def attributes_in(template: str) -> set[str]:
    """Those that `str.format` would read.

    >>> sorted(attributes_in("{0.run.tags[set].name}: {loss:.3f}"))
    ['name', 'run', 'tags']
    """
    return {name for field in re.findall(r"\{([^{}:!]*)", template) for name in re.findall(r"\.(\w+)", field)}


def _note_own_code(found: Mentions, code: CodeType, instructions: list[Instruction]) -> None:
    for at in range(1, len(instructions)):
        _note_uses(found, instructions, at)
    if instructions[0].op in ("LOAD_GLOBAL", "LOAD_NAME"):
        _note_uses(found, instructions, 0)
    if "format" in code.co_names:
        templates = " ".join(c for c in code.co_consts if isinstance(c, str))
        for name in attributes_in(templates):
            found.loaded.add(name)
            found.keys[name] = None
    found.finds_modules |= not {"import_module", "__import__"}.isdisjoint(code.co_names)
    if found.finds_modules:
        found.imports |= {c for c in code.co_consts if isinstance(c, str)}
    if not {"__setattr__", "__getattribute__", "__delattr__"}.isdisjoint(code.co_names):
        found.naming_variables += code.co_varnames


def mentions_of(code: CodeType) -> Mentions:
    return _mentions(code, code.co_filename)  # code in two files can compare equal


@functools.lru_cache(maxsize=8192)
def _mentions(code: CodeType, file: str) -> Mentions:
    instructions, found = _instructions(code), Mentions()
    for at, (op, name, _, _) in enumerate(instructions):
        if op in ("LOAD_ATTR", "IMPORT_FROM", "LOAD_SUPER_ATTR"):
            found.loaded.add(name)
        elif op == "LOAD_METHOD":
            found.called.add(name)
        elif op in ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"):
            found.stored.add(name)
            if op == "DELETE_ATTR" and not is_library(file):  # which raises unless there is one
                found.loaded.add(name)
        elif op == "MATCH_CLASS":
            found.reflects_on_anything = True
        elif op == "IMPORT_NAME":
            found.imports.add(name)
        if op in _VARIABLES or op in ("LOAD_ATTR", "IMPORT_FROM"):
            keys = _keys_used(instructions[at + 1 : at + 5])
            merge_keys(found.local_keys if op == "LOAD_FAST" else found.keys, name, keys)
            contains = instructions[at + 1].op == "CONTAINS_OP"
            # `nn.Module` passes its `__dict__` around, but only to look up the one name that it was given.
            is_whole = name == "__dict__" and keys is None and not contains and not is_library(file)
            if is_whole and (chain := _chain_before(instructions, at)):
                found.reflected.append(chain)
        if op in ("LOAD_GLOBAL", "LOAD_NAME"):
            found.globals.add(name)
            if name in _REFLECTION:
                before = instructions[at - 1]
                is_loaded = before.op in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
                found.reflects_on_anything |= is_loaded and before.argument in ("reduce", "map", "partial")
                _note_reflection(found, name, instructions[at + 1 : at + 40])
    if not {*_REFLECTION, *_BY_NAME}.isdisjoint(code.co_names):
        found.strings = {c for c in code.co_consts if isinstance(c, str) and c.isidentifier()}
        found.loaded |= found.strings
        found.keys |= dict.fromkeys(found.strings)
    if not {"__reduce_ex__", "__reduce__", "__getstate__"}.isdisjoint((*code.co_names, *found.strings)):
        found.reflected += [(name,) for name in code.co_varnames[: min(code.co_argcount, 1)]]  # as `copy.copy` does
    if not is_library(file):
        _note_own_code(found, code, instructions)
    if is_library(file) or is_installed(file):  # asking each of their frames would be slow
        found.touched, found.compared = [], []
    found.needs_frame = any(
        (
            found.naming_variables,
            found.reflected,
            found.touched,
            found.compared,
            found.global_names,
            found.finds_modules,
        )
    )
    return found


def _global(frame: FrameType, name: str) -> Any:
    return frame.f_globals.get(name, getattr(builtins, name, None))


def _global_call(frame: FrameType) -> tuple[Any, int] | None:
    """If `frame` is calling a global by its name: that object, and the offset of the call."""
    found = decode(frame.f_code)
    at = max(at for at, i in enumerate(found) if i.offset <= frame.f_lasti)
    call = found[at + (found[at].op == "PRECALL")]
    if call.op != "CALL" or call.start is None:
        return None
    # The name begins where the call does, and so would an attribute of it, an item or another call.
    heads = [i for i in found[:at] if i.start == call.start and i.op not in _NOISE]
    return (_global(frame, heads[0].argument), call.offset) if [i.op for i in heads] == ["LOAD_GLOBAL"] else None


def _tester(frame: FrameType) -> tuple[FrameType, int] | None:
    """The frame that goes on to use the truth value which `frame` is taking, and the position of that use.

    It follows `bool(x)`, also out of a helper that returns it.
    """
    instructions = _instructions(frame.f_code)
    if (call := _global_call(frame)) is None:
        return next(((frame, at) for at, i in enumerate(instructions) if i.offset == frame.f_lasti), None)
    is_direct = call[0] is bool
    while is_direct:
        at = next(at for at, i in enumerate(instructions) if i.offset > call[1])
        if instructions[at].op != "RETURN_VALUE":
            return frame, at
        if frame.f_back is None or (call := _global_call(frame.f_back)) is None:
            break
        is_direct, frame = getattr(call[0], "__code__", None) is frame.f_code, frame.f_back
        instructions = _instructions(frame.f_code)
    return None


def raising_branch(reader: FrameType) -> tuple[FrameType, bool, type[Exception]] | None:
    """If `reader` takes a truth value only to raise: the frame that would, the value that raises, and the error."""
    if (tester := _tester(reader)) is None:
        return None
    frame, at = tester
    instructions = _instructions(frame.f_code)
    at += instructions[at].op == "TO_BOOL"
    jump = instructions[at]
    if not (jump.op.startswith("POP_JUMP") and jump.op.endswith(("_TRUE", "_FALSE"))):
        return None
    jumps_on = jump.op.endswith("_TRUE")
    taken = [i for i in instructions if i.offset >= jump.argument]
    for truth, branch in ((jumps_on, taken), (not jumps_on, instructions[at + 1 :])):
        error: type[Exception] | None = None
        for op, name, offset, _ in branch:
            if op == "RAISE_VARARGS" and not catches(frame.f_code, offset):
                return frame, truth, error or RuntimeError
            if "JUMP" in op or op.startswith(("RETURN", "RAISE", "FOR_ITER", "YIELD", "STORE_", "POP_TOP")):
                break
            if op == "LOAD_ASSERTION_ERROR" or (op == "LOAD_COMMON_CONSTANT" and error is None):
                error = AssertionError
            elif op == "LOAD_GLOBAL" and error is None:
                value = _global(frame, name)
                error = value if isinstance(value, type) and issubclass(value, Exception) else None
    return None


def catches(code: CodeType, offset: int) -> bool:
    """Whether the instruction at `offset` is inside a `try`, as opposed to a `with` or nothing."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    instructions, seen = _instructions(code), set()
    while (entry := next((e for e in entries if e.start <= offset < e.end), None)) and entry.target not in seen:
        seen.add(offset := entry.target)
        handler = [i.op for i in instructions if i.offset >= offset][:2]
        if handler[0] == "PUSH_EXC_INFO" and handler[1] != "WITH_EXCEPT_START":
            return True
    return False
