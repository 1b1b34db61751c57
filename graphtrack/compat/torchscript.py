"""Where a TorchScript module keeps its parameters and attributes: in a C++ object, and not in its `__dict__`."""

from dataclasses import dataclass
from typing import Any

import torch

_C: Any = torch._C


@dataclass(frozen=True, slots=True)
class ScriptField:
    name: str

    def __call__(self, owner: Any) -> Any:
        return owner.getattr(self.name)

    def restore(self, owner: Any, old: object) -> None:
        owner.setattr(self.name, old)


def has_script_object(value: object) -> bool:
    return issubclass(type(value), torch.jit.ScriptModule | _C.ScriptMethod)


def script_object(value: Any) -> Any:
    """Of a module or a method."""
    return value.owner if isinstance(value, _C.ScriptMethod) else value._c


def script_fields(owner: Any) -> tuple[list[ScriptField], list[ScriptField]]:
    """Its parameters, buffers and other attributes; and its submodules."""
    described = _C.ConcreteModuleType.from_jit_type(owner._type())
    attributes = sorted(described.get_attributes().keys() - {"_is_full_backward_hook"})
    return [*map(ScriptField, attributes)], [ScriptField(name) for name, _ in described.get_modules()]
