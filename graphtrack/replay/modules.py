"""What `capture` returns for a module: the same module, under a subclass whose calls are graphed."""

import copy
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from graphtrack.compat.nn_modules import has_hooks
from graphtrack.errors import GraphtrackError
from graphtrack.replay.methods import ModuleGraphs, current, is_candidate, is_for_a_method
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.options import Options


class GraphedModule:
    """It shares its `__dict__` with the module that it wraps, so the two never differ."""

    __slots__ = ()
    __jit_unused_properties__ = ("graphtrack",)
    _graphed: ModuleGraphs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (call := current.call) is not None:
            call.calls_forward = True
        return self._graphed(*args, **kwargs)

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """`type(module)(...)`, as in slicing a Sequential or `from_pretrained`, makes a plain module."""
        return cls.__bases__[1](*args, **kwargs)

    @property
    def graphtrack(self) -> Any:
        """Has `stats`, `explain` and the rest, even where the module uses those names itself."""
        return self._graphed

    def __getattr__(self, name: str) -> Any:
        try:
            value = super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            if name in ("stats", "liveness", "meta", "explain", "reset"):
                return getattr(self._graphed, name)
            raise
        return value if is_dynamo_compiling() else _as_seen_through(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__":
            raise GraphtrackError("A wrapped module cannot change its class. Parametrize or shard it before wrapping.")
        super().__setattr__(name, value)

    def __copy__(self) -> Any:
        return wrap_module(copy.copy(self._graphed.__wrapped__), self._graphed.options)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return wrap_module, (self._graphed.__wrapped__, self._graphed.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return wrap_module(copy.deepcopy(self._graphed.__wrapped__, memo), self._graphed.options)


def _as_seen_through(wrapper: Any, name: str, value: Any) -> Any:
    """A submodule is given as it is, except on the way to one of its methods, which is to find a wrapper as `self`."""
    if type(value) is types.MethodType:  # of a submodule, to which the class passes unknown names on
        owner = value.__self__
        if _can_delegate_to(owner) and is_candidate(name, getattr(type(owner), name, None)):
            return getattr(wrapper._graphed.delegate(owner, wrap_module), name)
    elif (call := current.call) is not None:
        call.uses_state = True
        if _can_delegate_to(value) and is_for_a_method(value, sys._getframe(2)):
            return wrapper._graphed.delegate(value, wrap_module)
    return value


def _can_delegate_to(value: object) -> bool:
    return isinstance(value, torch.nn.Module) and not isinstance(value, GraphedModule | torch.jit.ScriptModule)


_subclasses: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def _subclass(cls: type[torch.nn.Module]) -> type:
    is_scripted = issubclass(cls, torch.jit.ScriptModule)  # only its instances have a `forward`

    @functools.wraps(torch.nn.Module.forward if is_scripted else cls.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        module = self._graphed.__wrapped__  # calling `forward` by name leaves the hooks out, and the graphs have them
        is_patched = "forward" in vars(module)  # by something that goes on to call this one
        if not (is_patched or has_hooks(module)):
            return GraphedModule.__call__(self, *args, **kwargs)
        return module.forward(*args, **kwargs) if is_scripted else cls.forward(module, *args, **kwargs)

    body: dict[str, Any] = {"__slots__": ("_graphed",), "__module__": cls.__module__, "__doc__": cls.__doc__}
    body["forward"] = forward
    for name in () if is_scripted else dir(cls):
        if is_candidate(name, function := inspect.getattr_static(cls, name, None)):
            body[name] = _method(name, function)
    if "get_compiled_call" in body:
        body["get_compiled_call"] = _get_compiled_call
    return types.new_class(cls.__name__, (GraphedModule, cls), exec_body=lambda namespace: namespace.update(body))


def _method(name: str, function: Any) -> Callable[..., Any]:
    @functools.wraps(function)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = getattr(super(GraphedModule, self), name)  # the class may have been patched since
        return bound(*args, **kwargs) if is_dynamo_compiling() else self._graphed.call_method(name, bound, args, kwargs)

    return method


def _get_compiled_call(self: Any, compile_config: object = None) -> Any:
    """With a static cache transformers' `generate` compiles the model unasked, and would trace through the wrapper."""
    if compile_config is None:
        return self.__call__
    remedy = "Pass `disable_compile=True`, or leave `compile_config` out."
    self._graphed._history.tell("is not graphed", Obstacle("`generate` compiles it with `compile_config`", remedy))
    return super(GraphedModule, self).get_compiled_call(compile_config)  # type: ignore[misc]


def wrap_module(module: torch.nn.Module, options: Options) -> Any:
    if isinstance(module, GraphedModule):
        module = module._graphed.__wrapped__
    cls = type(module)
    subclass = _subclasses.get(cls) or _subclasses.setdefault(cls, _subclass(cls))
    wrapper: Any = object.__new__(subclass)
    object.__setattr__(wrapper, "__dict__", vars(module))
    object.__setattr__(wrapper, "_graphed", ModuleGraphs(module, options))
    return wrapper
