"""A guard as data, and the code that checks each kind."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct

from graphtrack.observe.source import Expr, Source, Variable, commas
from graphtrack.replay.guards.fast_check import Nesting, StateCheck, WatchedRegion
from graphtrack.replay.state.lookups import ARGS, KWARGS

MISS = object()  # what a generated function returns for a call that is not its own
Run = Callable[[tuple[Any, ...], dict[str, Any]], Any]

# By kind. `{0}` is a guard's first argument, and `{rest}` all the others. "arity" and "state" are in `write_guards`.
CONDITIONS = {
    "keywords": "[*{0}] == {1}",
    "empty": "not {0}",
    "true": "{0}",
    "holds": "{0}({rest})",
    "setting": "{0}() == {1}",
    "same": "{0} is {1}",
    "identity": "{0} is {1}()",
    "builtin": "{0} is {1} or {1} == {0}",
    "id": "id({0}) == {1}",
    "value": "{0} is {1} or {2}({0}, {1})",
    "values": "all(map({2}, {0}, {1})) or {3}({0}, {1})",
    "empty dicts": "[*map(type, {0})] == {1} and not any({0})",
    "contents": "{2}({0}) == {1}",
    "type": "type({0}) is {1}",
    "length": "type({0}) is {1} and len({0}) == {2}",
    "equal": "type({0}) is {1} and {0} == {2}",
    "members": "type({0}) is {1} and len({0}) == len({2}) and (all(map({3}, {0}, {2})) or {4}([*{0}], {2}))",
    "keys": "type({0}) is {1} and [*{0}] == {2}",
    "key ids": "type({0}) is {1} and [*map(id, {0})] == {2}",
    "absent keys": "type({0}) is {1} and {0}.keys().isdisjoint({2})",
    "present keys": "type({0}) is {1} and {2}.intersection({0}) == {3}",
    "array layout": "type({0}) is {1} and ({0}.shape, {0}.strides, {0}.dtype) == {2}",
    "addresses": "({rest}) == {0}",
    "distance": "{0} - {1} == {2}",
    "distinct": "len({{*map(id, ({rest}))}}) == {0}",
    "disjoint": "{{*map(id, {0})}}.isdisjoint(map(id, {1}))",
}


class Guard(Struct, frozen=True):
    """One condition for a replay. Its arguments are lookups, and what they are compared with."""

    kind: str
    args: tuple[Any, ...]


class RegionGuards(Struct, frozen=True):
    """An argument of a "state" guard: the exact check of one region, and what the fast check watches in its place."""

    guards: tuple[Guard, ...]
    containers: tuple[Variable, ...]
    groups: tuple[Variable, ...]  # tuples of more containers
    places: tuple[Nesting, ...]  # of each container
    values: tuple[Variable, ...]


def write_guards(source: Source, guards: Iterable[Guard]) -> None:
    for guard in guards:
        if guard.kind == "arity":
            source.unpack(*guard.args)
        elif guard.kind == "state":
            source.require(f"{source.constant(StateCheck([*map(_watched, guard.args)]).holds)}()")
        else:
            names = [*map(source.value, guard.args)]
            source.require(CONDITIONS[guard.kind].format(*names, rest=commas(names[1:])))


def _watched(region: RegionGuards) -> WatchedRegion:
    containers = Expr("tuple", region.containers)
    containers = Expr("chain", (containers, *region.groups)) if region.groups else containers
    found = Expr("tuple", (containers, Expr("tuple", region.values)))
    return WatchedRegion(_function(Source("check_region"), region.guards, found), region.places)


def guarded(name: str, guards: Iterable[Guard], result: Any) -> Run:
    """A function of a call's arguments that gives `result` if the guards hold, and otherwise `MISS`."""
    return _function(Source(name, MISS, args=ARGS, kwargs=KWARGS), guards, result)


def _function(source: Source, guards: Iterable[Guard], result: Any) -> Callable[..., Any]:
    write_guards(source, guards)
    source.body.append(f"return {source.value(result)}")
    return source.build()
