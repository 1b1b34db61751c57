"""What `capture` returns for a module: the same module, under a subclass whose calls are graphed."""

import copy
import functools
import types
import weakref
from typing import Any

import torch

from graphtrack.compat.nn_modules import has_hooks
from graphtrack.errors import GraphtrackError
from graphtrack.replay.options import Options
from graphtrack.replay.wrapper import Graphed, rewrap


class GraphedModule:
    """It shares its `__dict__` with the module that it wraps, so the two never differ."""

    __slots__ = ()
    __jit_unused_properties__ = ("graphtrack",)
    _graphed: Graphed

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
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
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            if name in ("stats", "liveness", "meta", "explain", "reset"):
                return getattr(self._graphed, name)
            raise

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


_subclasses: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def _subclass(cls: type[torch.nn.Module]) -> type:
    is_scripted = issubclass(cls, torch.jit.ScriptModule)  # only its instances have a `forward`

    @functools.wraps(torch.nn.Module.forward if is_scripted else cls.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        module = self._graphed.__wrapped__  # calling `forward` by name leaves the hooks out, and the graphs have them
        is_patched = "forward" in vars(module)  # by something that goes on to call this one
        if not (is_patched or has_hooks(module)):
            return self._graphed(*args, **kwargs)
        return module.forward(*args, **kwargs) if is_scripted else cls.forward(module, *args, **kwargs)

    body = {"__slots__": ("_graphed",), "__module__": cls.__module__, "__doc__": cls.__doc__, "forward": forward}
    return types.new_class(cls.__name__, (GraphedModule, cls), exec_body=lambda namespace: namespace.update(body))


def wrap_module(module: torch.nn.Module, options: Options) -> Any:
    if isinstance(module, GraphedModule):
        module = module._graphed.__wrapped__
    cls = type(module)
    subclass = _subclasses.get(cls) or _subclasses.setdefault(cls, _subclass(cls))
    wrapper: Any = object.__new__(subclass)
    object.__setattr__(wrapper, "__dict__", vars(module))
    object.__setattr__(wrapper, "_graphed", rewrap(module, options))
    return wrapper
