"""Process groups: which one a collective uses, on what backend, and when one ends."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from graphtrack.compat import dispatcher
from graphtrack.compat.patches import Patch, Patches


def group_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any | None:
    """The process group of a collective. One that only waits has none."""
    given = dict(zip((argument.name for argument in dispatcher.schema(op).arguments), args, strict=False), **kwargs)
    group = given.get("process_group", given.get("group_name"))
    if isinstance(group, str):
        return torch._C._distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    return dist.ProcessGroup.unbox(group) if isinstance(group, torch.ScriptObject) else group


def name_of(group: Any) -> str:
    """Also of one that was built by hand, whose `group_name` is empty or raises."""
    return str(dist.distributed_c10d._world.pg_names.get(group, f"unnamed {id(group)}"))


def backend_of(group: Any, device: torch.device) -> str:
    """A group has one for each type of device. After a plain `init_process_group()`, `get_backend` names neither."""
    return str(group._get_backend(device).name())


def works_on_threads(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> bool:
    """Whether `op` hands its work to gloo's threads, which inherit the dispatch modes and cannot run them."""
    group = group_of(op, args, kwargs) if op.namespace == "c10d" else None
    return group is not None and "nccl" not in backend_of(group, device)


def uses_nccl() -> bool:
    return dist.is_available() and any("nccl" in c for c in dist.distributed_c10d._world.pg_backend_config.values())


def group_hooks(*, shutdown: Callable[..., Any], abort: Callable[..., Any]) -> Patches:
    """Each is called with the original method, then the group. `destroy_process_group` calls `shutdown`."""
    owner = "torch.distributed", "ProcessGroup"
    return Patches(Patch(*owner, "shutdown", shutdown), Patch(*owner, "abort", abort))
