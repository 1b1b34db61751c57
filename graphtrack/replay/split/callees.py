"""Which Python function a call enters, and functions that stand in for it."""

import functools
import operator
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType
from typing import Any

from torch.nn import Module

from graphtrack.compat import nn_modules
from graphtrack.replay.split.rewrite import TABLE

CALL_MODULE = Module.__call__


def instantiate(code: CodeType, like: FunctionType, table: CellType | None = None) -> FunctionType:
    """A function with the globals, the defaults and the cells of `like`."""
    closure = _picker(code.co_freevars, like.__code__.co_freevars)((*(like.__closure__ or ()), table))
    made = FunctionType(code, like.__globals__, None, like.__defaults__, closure)
    made.__kwdefaults__ = like.__kwdefaults__
    return made


@functools.lru_cache(maxsize=1024)
def _picker(wanted: tuple[str, ...], own: tuple[str, ...]) -> Callable[[tuple[Any, ...]], Any]:
    places = [(*own, TABLE).index(name) for name in wanted]
    if not places[1:]:
        return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
    return operator.itemgetter(*places)


def resolve(callee: Any) -> tuple[FunctionType | None, tuple[Any, ...]]:
    """The Python function that a call enters first, past a module's own machinery, and the instance it is given."""
    kind = type(callee)
    if kind is FunctionType:
        return callee, ()
    if kind is MethodType:
        function, instance = callee.__func__, callee.__self__
    elif kind is BuiltinFunctionType or kind is type:
        return None, ()
    else:
        function, instance = kind.__call__, callee
        if function is not CALL_MODULE and function is not _class_attribute(kind, "__call__"):  # a static method, say
            return None, ()
    if function is CALL_MODULE and nn_modules.only_calls_forward(instance):
        return resolve(instance.forward)
    return (function, (instance,)) if type(function) is FunctionType else (None, ())


def _class_attribute(cls: type, name: str) -> object:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
