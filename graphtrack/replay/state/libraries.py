"""Which of torch's, numpy's and Python's own namespaces have guards.

What a library holds is mostly caches and machinery, so the walk does not enter it. It does guard the entries that a
program sets or patches: plain values, and the functions that models are made of.
"""

import functools
import sys
import types
from typing import Any

import torch

from graphtrack.observe.sites import is_installed, is_library
from graphtrack.replay.state.slots import is_value

_PACKAGES = {"torch", "numpy", "triton", "graphtrack", *sys.stdlib_module_names}
_MODELLING = ("torch.nn.", "torch.optim.", "torch.distributions.", "torch.functional.", "torch.backends.mha.")
_WRAPPED_BY_A_CAPTURE = {"tensor", "as_tensor", "asarray", "new_tensor"}
_BUILT_IN = ("builtins", "io", "_io", "_sitebuiltins")
_OF_SYS = ("argv", "path", "stdin", "stdout", "stderr")
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def is_library_namespace(namespace: dict[str, Any]) -> bool:
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    if name == "__main__":
        return False
    return is_library(file) if isinstance(file, str) else name in sys.modules and name.partition(".")[0] in _PACKAGES


@functools.lru_cache(maxsize=1024)
def is_library_module(name: str) -> bool:
    module = sys.modules.get(name)
    return isinstance(module, types.ModuleType) and is_library_namespace(vars(module))


def is_modelling(module: object) -> bool:
    """Whether the module of this name has settings and functions that decide what a model computes."""
    return f"{module}.".startswith(_MODELLING)


def guarded_entries(namespace: dict[str, Any], names: set[str], own: set[str]) -> frozenset[str]:
    """Those of `names` that have a guard in a library's module. The program's own code uses the names in `own`."""
    module = namespace.get("__name__")
    is_standard = str(module).partition(".")[0] in sys.stdlib_module_names
    is_patched = module in ("torch", "numpy", "math") or is_modelling(module)

    def matters(name: str, value: object) -> bool:
        if isinstance(value, types.ModuleType):
            return is_modelling(vars(value).get("__name__"))
        if callable(value):
            is_function = not isinstance(value, type) and name not in _WRAPPED_BY_A_CAPTURE
            return is_function and (is_patched or (is_standard and name in own))
        is_data = is_value(value) or (module == "sys" and name in own and name in _OF_SYS)
        if module == "torch.nn.utils.parametrize" and name == "_cache":  # inside its `cached()`
            return bool(namespace.get("_cache_enabled"))
        return is_data and not isinstance(value, _CONSTANTS) and not name.startswith("__")

    return frozenset(name for name in names if name in namespace and matters(name, namespace[name]))


def guarded_members(cls: type, codes: dict[int, types.CodeType], loaded: set[str], own: set[str]) -> frozenset[str]:
    """The names that have a guard in a library's class: the methods that have run, and the flags that were read."""
    if cls is torch.Tensor:
        named = own - _WRAPPED_BY_A_CAPTURE
        return frozenset(name for name in named if not name.startswith("__") and callable(getattr(cls, name, None)))
    if not (issubclass(cls, torch.nn.Module) or is_modelling(cls.__module__)):
        return frozenset()
    members = vars(cls).items()
    methods = (name for name, value in members if type(value) is types.FunctionType and id(value.__code__) in codes)
    return frozenset([*methods, *(name for name, value in members if type(value) is bool and name in loaded)])


def is_library_callable(value: object) -> bool:
    if type(value) is types.FunctionType:
        return is_library(value.__code__.co_filename)
    return type(value) is types.BuiltinFunctionType


def foreign_entries(namespace: dict[str, Any], names: set[str]) -> frozenset[str]:
    """Those of `names` that the program has put among the built-ins."""
    found = ((name, namespace[name]) for name in names if name in namespace and not name.startswith("__"))
    return frozenset(name for name, value in found if getattr(value, "__module__", None) not in _BUILT_IN)


def is_registered(member: object) -> bool:
    """Whether a key or a set's item is an installed package's class. Registries of those are only looked up in."""
    return issubclass(type(member), type) and is_installed_class(member)


def is_installed_class(cls: Any) -> bool:
    module = str(cls.__module__)
    return is_library_module(module) or is_installed(str(getattr(sys.modules.get(module), "__file__", "")))
