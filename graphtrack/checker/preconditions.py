"""The storages that a graph relies on: whether they still live, have stayed put, and are still the ones in use."""

import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, UntypedStorage

from graphtrack.checker import routes
from graphtrack.checker.accesses import Access
from graphtrack.checker.hazards import Finding
from graphtrack.checker.routes import Route
from graphtrack.checker.storage_table import Memories
from graphtrack.compat import dispatcher
from graphtrack.memory.layout import byte_range
from graphtrack.observe.recorder import storage_of


def always() -> bool:
    return True


def never() -> bool:
    return False


@dataclass(slots=True, eq=False)
class Reliance:
    """One storage, with the graph's first access to it."""

    access: Access
    end: int  # of all its accesses
    names: list[str] = field(default_factory=list)
    routes: list[Route] = field(default_factory=list)  # those that are watched
    remains: Callable[[], bool] = never  # whether the memory is there, even though the storage may be dead
    foreign: bool = False  # the memory can go while the storage lives, so `remains` is asked at each replay
    note: str = ""  # on why it is freed

    def is_steady(self) -> bool:
        storage = self.access.memory.storage()
        in_place = storage is not None and storage.data_ptr() == self.access.base
        return in_place and not self.foreign and all(route.is_steady() for route in self.routes)

    def is_moot(self) -> bool:
        return self.remains is always and not self.routes and self.access.memory.storage() is None


class Footprint:
    """Steady storages are checked all at once. One that has ever changed is judged by itself from then on."""

    def __init__(self, capture: int, memories: Memories, inputs: list[Reliance], outputs: list[Reliance]) -> None:
        self._capture, self._memories = capture, memories
        self._steady, self._restless = inputs, list[Reliance]()
        self._outputs, self._moves = outputs, memories.moves
        self._deaths: list[Any] = [None]  # so that the first replay settles them
        self._watches: list[weakref.ref[UntypedStorage]] = []
        self._survey: Callable[[], bool] = always
        self._unrouted: list[weakref.ref[UntypedStorage]] = []
        self._addresses: list[int] = []

    def check(self) -> list[Finding]:
        steady = not self._deaths and self._all_steady()
        if steady and not self._restless and self._moves == self._memories.moves:
            return []
        with dispatcher.without_torch_function():
            if not steady:
                self._settle()
            if self._moves != self._memories.moves:
                self._settle_outputs()
            return self._judge_restless()

    def _all_steady(self) -> bool:
        try:
            storages: Any = map(operator.call, self._unrouted)
            return self._survey() and list(map(UntypedStorage.data_ptr, storages)) == self._addresses
        except Exception:  # a route has run into something else; `_settle` finds out which
            return False

    def _settle(self) -> None:
        self._deaths = []
        self._mend(self._steady)
        reliances, self._steady, self._watches = self._steady, [], []
        for reliance in reliances:
            storage = reliance.access.memory.storage()
            if storage is not None and reliance.is_steady():
                self._steady.append(reliance)
                self._watches.append(weakref.ref(storage, self._deaths.append))
            elif not reliance.is_moot():
                self._restless.append(reliance)
        watched = [route for reliance in self._steady for route in reliance.routes]
        self._survey = routes.survey(watched)
        # A route that leads to the old address also shows that the storage has not moved.
        unrouted = [reliance.access for reliance in self._steady if not reliance.routes]
        self._unrouted = [access.memory.storage for access in unrouted]
        self._addresses = [access.base for access in unrouted]

    def _settle_outputs(self) -> None:
        """Only a move can harm what the graph allocated itself, so these wait until some storage has moved."""
        self._moves = self._memories.moves
        outputs, self._outputs = [output for output in self._outputs if not output.is_moot()], []
        for output in outputs:
            (self._outputs if output.is_steady() else self._restless).append(output)

    def _mend(self, reliances: list[Reliance]) -> None:
        routes.mend(route for reliance in reliances for route in reliance.routes)
        for reliance in reliances:
            reliance.routes = [route for route in reliance.routes if route.steps]

    def _judge_restless(self) -> list[Finding]:
        self._mend(self._restless)
        self._restless = [reliance for reliance in self._restless if not reliance.is_moot()]
        findings = filter(None, map(self._judge, self._restless))
        return sorted(findings, key=lambda finding: finding.kind)  # freed, moved, rebound

    def _judge(self, reliance: Reliance) -> Finding | None:
        access, storage = reliance.access, reliance.access.memory.storage()
        now = {route: route.follow() for route in reliance.routes}
        rebound = [route for route, tensor in now.items() if self._is_rebound(reliance, route, tensor)]
        names = list(dict.fromkeys([*(route.path for route in rebound), *reliance.names]))
        if (storage is None or reliance.foreign) and not reliance.remains():
            return Finding("freed", access, names, reliance.note)
        if storage is not None and (storage.data_ptr() != access.base or access.base + storage.nbytes() < reliance.end):
            return Finding("moved", access, names)
        # With no telling which path the captured code took, one that still leads there may be it.
        holds = any(routes.address_of(tensor) == route.start for route, tensor in now.items())
        if any(route.taken or not holds for route in rebound):
            return Finding("rebound", access, names)
        return None

    def _is_rebound(self, reliance: Reliance, route: Route, tensor: Tensor | None) -> bool:
        memory = reliance.access.memory
        if tensor is None and route.leads_to_a_number():  # as in `group["lr"] = 0.01`
            return route.taken and not (route.doubtful or memory.refilled)
        if tensor is None or (storage := storage_of(tensor)) is None or not tensor.numel():
            return False  # a name that was deleted, or set to nothing
        start, end = byte_range(tensor)
        if (start - route.start) * (end - route.end) <= 0:
            return False  # more or fewer of the same bytes; a window that has slid on is another matter
        if route.path in memory.bypassed or (memory.refilled and (route.doubtful or not route.taken)):
            return False  # the program feeds the old tensor, so it knows
        other = self._memories.known(storage)
        other = other and (other if other.first_user else other.owner)
        return other is None or not other.is_used_by_another(self._capture)
