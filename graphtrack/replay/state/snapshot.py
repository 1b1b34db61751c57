"""The function that is being graphed, and its slots at one moment."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from graphtrack.observe.oplog import dtype_name
from graphtrack.replay.buckets import Padding
from graphtrack.replay.obstacle import Obstacle, call_part, call_whole
from graphtrack.replay.state.slots import Kind, Slot


class Transparent:
    """Marks graphtrack's wrappers: the walk goes on to `__wrapped__`, and leaves their counters alone."""

    __wrapped__: Any
    OWN_FIELDS = frozenset(
        {"options", "_history", "_splitter", "_lock", "_dispatcher", "_by_instance", "_methods", "_delegates"}
    )


@dataclass(slots=True)
class Snapshot:
    """The slots as they were at one moment. It holds their values, so it must not outlive the call."""

    args: Slot
    kwargs: Slot
    regions: list[Slot] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)  # parents first
    obstacle: Obstacle | None = None
    oversized: Slot | None = None  # the container to blame, if that obstacle is the number of slots
    names_size: int = 0  # of the names that it was taken with
    _by_kinds: dict[tuple[Kind, ...], list[Slot]] = field(default_factory=dict)

    def __del__(self) -> None:
        # Parents and children refer to each other, and the user's tensors must not wait for the collector.
        for slot in (self.args, self.kwargs, *self.slots):
            slot.value = slot.key = None
            slot.children.clear()

    def extend(self, wider: "Snapshot") -> None:
        """Adopt the slots that another snapshot of the same state has and this one lacks."""
        roots = {id(slot.value): slot for slot in self.regions}
        twins = {wider.args: self.args, wider.kwargs: self.kwargs}
        for slot in wider.slots:
            parent = twins[slot.parent] if slot.parent else None
            twin = roots.get(id(slot.value)) if parent is None else parent.children.get((slot.step, slot.key))
            if twin is None:
                twin = dataclasses.replace(slot, parent=parent, children={}, first=slot.first and twins[slot.first])
                self.slots.append(twin)
                if parent is None:
                    self.regions.append(twin)
                else:
                    parent.children[slot.step, slot.key] = twin
            elif twin.kind is slot.kind:
                twin.keys, twin.append_only = slot.keys, slot.append_only
            twins[slot] = twin
        self._by_kinds.clear()
        self.obstacle, self.names_size = self.obstacle or wider.obstacle, wider.names_size

    def padded(self, padding: Padding | None) -> dict[Slot, Any]:
        """With the element that each is padded with. A tensor that the function never names has no slot."""
        if padding is None:
            return {}
        fills = dict(
            zip(map(id, padding.tensors(self.args.value, self.kwargs.value)), padding.fills.values(), strict=True)
        )
        return {slot: fills[id(slot.value)] for slot in self.of_kind(Kind.TENSOR) if id(slot.value) in fills}

    def inputs(self) -> tuple[str, ...]:
        """The tensors among the arguments, as `x: float32[8, 64]`."""
        given = (slot for slot in self.of_kind(Kind.TENSOR) if slot.argument)
        return tuple(f"{slot.path}: {dtype_name(slot.value.dtype)}{list(slot.value.shape)}" for slot in given)

    def of_kind(self, *kinds: Kind) -> list[Slot]:
        if kinds not in self._by_kinds:
            self._by_kinds[kinds] = [slot for slot in self.slots if slot.kind in kinds]
        return self._by_kinds[kinds].copy()


@dataclass(frozen=True, slots=True)
class Subject:
    """The function that is being graphed."""

    function: Callable[..., Any]
    name: str
    parameters: tuple[str, ...]  # the names of its positional arguments
    is_method: bool = False  # its first argument is state, not input
    roots: tuple[Any, ...] = ()  # classes and dicts that it reaches by no path that a walk can follow
    has_state: bool = True  # False where Dynamo's guards already cover all but the arguments
    calls_python: bool = False  # all the same, its custom ops may read globals that Dynamo never saw
    is_part: bool = False  # of a split function
    inlined: tuple[CodeType, ...] = ()  # of functions that it may enter, and whose statements run as other code

    @property
    def can_restart(self) -> bool:
        """Whether a capture that has stopped halfway can be begun again."""
        return self.has_state

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a warm-up or a capture."""
        return (call_part if self.is_part else call_whole)(self.function, args, kwargs)

    def parameter(self, position: int) -> str:
        return self.parameters[position] if position < len(self.parameters) else f"args[{position}]"
