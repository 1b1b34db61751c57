"""A wrapped module's methods other than `forward`: which of them get graphs, and which lead to a `forward` that has."""

import dataclasses
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Mapping
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from graphtrack.compat.modes import dispatch_depth
from graphtrack.observe.bytecode import decode
from graphtrack.observe.sites import is_library
from graphtrack.replay.history import Stats
from graphtrack.replay.options import Options
from graphtrack.replay.wrapper import Graphed, rewrap, subject_of

_PLAIN_CALLS = 2  # that have to compute before a method is watched; many are called once, to set things up


@dataclasses.dataclass(slots=True)
class MethodCall:
    """What a call has done with its `self`, where that is the wrapper."""

    uses_state: bool = False  # a submodule, a parameter or a buffer
    calls_forward: bool = False


class _CurrentCall(threading.local):
    call: MethodCall | None = None  # the outermost that computes


current = _CurrentCall()


def is_candidate(name: str, function: object) -> bool:
    """Whether it is a public method of the program's, or of a package's, that does its work when it is called."""
    if type(function) is not FunctionType or name.startswith("_") or hasattr(torch.nn.Module, name):
        return False
    inner = inspect.unwrap(function)
    is_lazy = inspect.isgeneratorfunction(inner) or inspect.iscoroutinefunction(inner)
    return not (is_lazy or is_library(getattr(inner, "__code__", function.__code__).co_filename))


def is_for_a_method(child: torch.nn.Module, frame: FrameType) -> bool:
    """Whether `frame` loads `child` only to get one of its methods, as in `self.base_model.generate(...)`."""
    if (name := _next_attributes(frame.f_code).get(frame.f_lasti)) is None:
        return False
    found = getattr(type(child), name, None) or getattr(getattr(child, name, None), "__func__", None)
    return is_candidate(name, found)


@functools.lru_cache(maxsize=256)
def _next_attributes(code: CodeType) -> dict[int, str]:
    pairs = itertools.pairwise(found for found in decode(code) if found.op != "EXTENDED_ARG")
    return {found.offset: then.argument for found, then in pairs if then.op in ("LOAD_ATTR", "LOAD_METHOD")}


def _has_tensor(value: Any, depth: int = 3) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return True
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return depth > 0 and any(_has_tensor(item, depth - 1) for item in itertools.islice(items, 16))


@dataclasses.dataclass(slots=True)
class _Method:
    function: Callable[..., Any]
    computing_calls: int = 0
    returns_tensors: bool = False
    calls_forward: bool = False  # so that has the graphs, as in the loop of `generate`
    graphed: Graphed | None = None


class ModuleGraphs(Graphed):
    """The graphs of a module's calls. It also answers for those of its methods, and of the submodules they lead to."""

    def __init__(self, module: torch.nn.Module, options: Options) -> None:
        super().__init__(subject_of(module, options), options)
        self._methods: dict[str, _Method] = {}
        self._delegates: dict[int, Any] = {}  # wrapped submodules, by their `id`

    def options_of_others(self) -> Options:
        """`shared` and `buckets` name arguments of `forward`, and `strict` vouches only for that."""
        return dataclasses.replace(self.options, shared=frozenset(), buckets=None, strict=False)

    def delegate(self, child: torch.nn.Module, wrap: Callable[[torch.nn.Module, Options], Any]) -> Any:
        if id(child) not in self._delegates:
            present = set(map(id, self.__wrapped__.modules()))
            self._delegates = {key: kept for key, kept in self._delegates.items() if key in present}
            self._delegates[id(child)] = wrap(child, self.options_of_others())
        return self._delegates[id(child)]

    def call_method(self, name: str, bound: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`bound` has the wrapped module as its `self`. Graphs are made of the same function on the plain one."""
        outer, function = current.call, getattr(bound, "__func__", None)
        if function is None or dispatch_depth() or (outer is not None and outer.calls_forward):
            return bound(*args, **kwargs)
        if (method := self._methods.get(name)) is None or method.function is not function:
            method = self._methods[name] = _Method(function)
        if method.graphed is not None:
            result = method.graphed(*args, **kwargs)
            return bound.__self__ if result is self.__wrapped__ else result
        if not (method.returns_tensors or _has_tensor((*args, *kwargs.values()))):
            result = bound(*args, **kwargs)
            method.returns_tensors = type(result) is torch.Tensor
            return result
        call = MethodCall()
        try:
            current.call = call
            result = bound(*args, **kwargs)
        finally:
            current.call = outer
        method.calls_forward |= call.calls_forward
        if outer is not None:
            outer.uses_state |= call.uses_state
            outer.calls_forward |= call.calls_forward
        elif call.uses_state and not method.calls_forward:
            method.computing_calls += 1
            if method.computing_calls >= _PLAIN_CALLS:
                method.graphed = rewrap(MethodType(function, self.__wrapped__), self.options_of_others())
        return result

    def _others(self) -> list[Graphed]:
        methods = [method.graphed for method in list(self._methods.values()) if method.graphed is not None]
        return methods + [child.graphtrack for child in list(self._delegates.values())]

    @property
    def stats(self) -> Stats:
        every = [super().stats, *(other.stats for other in self._others())]
        return Stats(*map(sum, zip(*map(dataclasses.astuple, every), strict=True)))

    def explain(self, *, full: bool = False) -> str:
        others = [other.explain(full=full) for other in self._others() if other.stats.calls]
        return "\n\n".join(others if others and not super().stats.calls else [super().explain(full=full), *others])

    def reset(self) -> None:
        super().reset()
        for other in self._others():
            other.reset()
