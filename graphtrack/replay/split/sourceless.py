"""A function with no usable source cannot be cut, but what it calls by name can be handed to a call site."""

import functools
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

from graphtrack.observe.bytecode import Instruction, decode
from graphtrack.observe.sites import is_library, is_torch
from graphtrack.replay.split.definitions import SUSPENDS, calls_eval, codes_in

Route = Callable[[Any], Any]
_LOADS = {"LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "LOAD_ATTR", "LOAD_METHOD"}
_PREPARING = {"PUSH_NULL", "PRECALL", "KW_NAMES", "EXTENDED_ARG"}


def may_be_graphed(code: CodeType) -> bool:
    """Whether a call of it could run ops."""
    return not code.co_flags & SUSPENDS and (is_torch(code.co_filename) or not is_library(code.co_filename))


class _NameUses:
    """The names in a function, and in those inside it, that only ever serve one purpose."""

    def __init__(self, code: CodeType) -> None:
        found = [[i for i in decode(inner) if i.op not in _PREPARING] for inner in codes_in(code)]
        loads = [(own, at) for own in found for at, each in enumerate(own) if each.op in _LOADS]
        stored = {i.argument for own in found for i in own if i.op.startswith(("STORE_", "DELETE_"))}

        def always(test: Callable[[list[Instruction], int], bool], *, attributes: bool) -> set[str]:
            named = [(own, at) for own, at in loads if (own[at].op in ("LOAD_ATTR", "LOAD_METHOD")) == attributes]
            return {own[at].argument for own, at in named} - {
                own[at].argument for own, at in named if not test(own, at)
            }

        def feeds_calls(own: list[Instruction], at: int) -> bool:
            ops = [each.op for each in own[at + 1 : at + 4]]
            return ops == ["GET_ITER", "FOR_ITER", "STORE_FAST"] and own[at + 3].argument in called

        called = always(_is_called, attributes=False)
        owners = always(lambda own, at: own[at + 1].op in ("LOAD_ATTR", "LOAD_METHOD"), attributes=False)
        self.routed = (called | owners) - stored
        self.methods, self.layers = always(_is_called, attributes=True), always(feeds_calls, attributes=True)
        self.writes_globals = any(
            i.op in ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME") for own in found for i in own
        )
        # Through these, or through a closure, a stand-in could get out.
        self.can_reroute = {"globals", "locals", "vars", "exec", "f_locals"}.isdisjoint(code.co_names)
        self.can_reroute &= not calls_eval(code)
        self.can_reroute &= all(inner.co_name.endswith("comp>") for inner in list(codes_in(code))[1:])
        self.routed -= {"__class__", *code.co_varnames[:1]} if "super" in code.co_names else set()


def _is_called(own: list[Instruction], at: int) -> bool:
    """The next instruction whose expression begins at the same place is what takes the value."""
    load = own[at]
    start = next(each.start for each in reversed(own[: at + 1]) if each.op not in ("LOAD_ATTR", "LOAD_METHOD"))
    taker = next((each for each in own[at + 1 :] if each.start == start), None)
    return load.op == "LOAD_METHOD" or (start is not None and taker is not None and taker.op.startswith("CALL"))


_uses = functools.lru_cache(maxsize=256)(_NameUses)


class _Rerouter:
    """Stands in for a variable that is only called, or only has its attributes read."""

    def __init__(self, read: Callable[[], Any], uses: _NameUses, route: Route) -> None:
        object.__setattr__(self, "state", (read, uses, route))

    @property
    def __call__(self) -> Any:
        """A method would put its frame between the caller and the callee, where `stacklevel` counts it."""
        read, _, route = object.__getattribute__(self, "state")
        return route(read())

    def __getattribute__(self, name: str) -> Any:
        read, uses, route = object.__getattribute__(self, "state")
        value = getattr(read(), name)
        return route(value) if name in uses.methods else map(route, value) if name in uses.layers else value


class _Globals(dict[str, Any]):
    """Looks each name up in the real ones."""

    def __init__(self, namespace: dict[str, Any], uses: _NameUses, route: Route) -> None:
        super().__init__({name: namespace[name] for name in ("__builtins__", "__name__") if name in namespace})
        self["__warningregistry__"] = namespace.setdefault("__warningregistry__", {})  # of those shown only once
        self._namespace, self._uses, self._route = namespace, uses, route

    def __missing__(self, name: str) -> Any:
        value = self._namespace[name]
        return _Rerouter(lambda: value, self._uses, self._route) if name in self._uses.routed else value


def rerouted(function: FunctionType, route: Route) -> Callable[..., Any]:
    """The same code, in which each callee that it finds by a name goes through `route`."""
    code, uses, namespace = function.__code__, _uses(function.__code__), function.__globals__
    if not uses.can_reroute:
        return function
    closure = list(function.__closure__ or ())
    for at, name in enumerate(code.co_freevars):
        if name in uses.routed:
            closure[at] = CellType(_Rerouter(functools.partial(getattr, closure[at], "cell_contents"), uses, route))
    own = namespace if uses.writes_globals else _Globals(namespace, uses, route)
    made = FunctionType(code, own, None, function.__defaults__, tuple(closure))
    made.__kwdefaults__ = function.__kwdefaults__

    def call(*args: Any, **kwargs: Any) -> Any:
        given = list(args)
        for at, name in enumerate(code.co_varnames[: min(code.co_argcount, len(args))]):
            if name in uses.routed:
                given[at] = _Rerouter(functools.partial(args.__getitem__, at), uses, route)
        return made(*given, **kwargs)

    return call
