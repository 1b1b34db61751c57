"""The storages that a graph relies on: whether they still live, have stayed put, and are still the ones in use."""

import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, UntypedStorage

from graphtrack.checker import routes
from graphtrack.checker.hazards import Violation, paths_by_storage
from graphtrack.checker.route_check import compile_check
from graphtrack.checker.routes import Route, Router
from graphtrack.checker.storage_table import StorageTable, TrackedStorage
from graphtrack.checker.weak_paths import Node, WeakPaths
from graphtrack.compat import dispatcher
from graphtrack.liveness.accesses import Access
from graphtrack.memory.layout import byte_range
from graphtrack.observe.recorder import storage_of


def always() -> bool:
    return True


def never() -> bool:
    return False


@dataclass(slots=True, eq=False)
class Dependency:
    """One storage, with the graph's first access to it."""

    storage: TrackedStorage
    access: Access
    end: int  # of all its accesses
    names: list[str] = field(default_factory=list)
    routes: list[Route] = field(default_factory=list)  # those that are watched
    remains: Callable[[], bool] = never  # whether the memory is there, even though the storage may be dead
    foreign: bool = False  # the memory can go while the storage lives, so `remains` is asked at each replay
    note: str = ""  # on why it is freed
    is_scratch: bool = False  # the graph fills it first and reads it last
    variables_are_gone: bool = False  # those that held it during the capture

    def is_steady(self) -> bool:
        storage = self.storage.reference()
        in_place = storage is not None and storage.data_ptr() == self.access.base
        return in_place and not self.foreign and all(route.is_steady() for route in self.routes)

    def is_moot(self) -> bool:
        return self.remains is always and not self.routes and self.storage.reference() is None

    def drop_lost_routes(self) -> None:
        self.routes = [route for route in self.routes if route.hops]


def _reanchor(dependencies: list[Dependency]) -> None:
    routes.reanchor(route for dependency in dependencies for route in dependency.routes)
    for dependency in dependencies:
        dependency.drop_lost_routes()


def _has_no_variable(dependency: Dependency) -> bool:
    """While a variable of the capture holds the tensor, a later path is only a second name, and is dropped."""
    if not dependency.variables_are_gone:
        holders = paths_by_storage().get(dependency.access.storage, ())
        dependency.variables_are_gone = not any(path.isidentifier() and path in dependency.names for path in holders)
    if not dependency.variables_are_gone:
        dependency.routes = [route for route in dependency.routes if not route.is_late]
    return dependency.variables_are_gone


class Preconditions:
    """Steady storages are checked all at once. One that has ever changed is judged by itself from then on."""

    def __init__(
        self, capture: int | None, table: StorageTable, inputs: list[Dependency], outputs: list[Dependency]
    ) -> None:
        self._capture, self._table = capture, table
        self._steady, self._changed = inputs, list[Dependency]()
        self._outputs, self._moves = outputs, table.moves
        self._deaths: list[Any] = [None]  # so that the first replay partitions them
        self._watches: list[weakref.ref[UntypedStorage]] = []
        self._check_routes: Callable[[], bool] = always
        self._unrouted: list[weakref.ref[UntypedStorage]] = []
        self._addresses: list[int] = []
        self._unnamed: list[Dependency] | None = None
        self._checked_at = table.replays

    def has_unnamed(self) -> bool:
        """Whether there are inputs that no watched path led to when this was first asked."""
        if self._unnamed is None:
            inputs = (each for each in self._steady + self._changed if each.storage.pool is None)
            self._unnamed = [each for each in inputs if not any(route.is_steady() for route in each.routes)]
        self._unnamed = [each for each in self._unnamed if each.storage.reference() is not None]
        return bool(self._unnamed)

    def adopt_names(self, paths: WeakPaths, router: Router) -> None:
        unnamed, self._unnamed = self._unnamed or [], []
        for dependency in unnamed:
            start, ends = dependency.access.start, paths.ends.get(dependency.access.storage, ())
            found = (router.late_route(end) for end in ends if end.start <= start < end.end)
            if late := [route for route in found if route and route.path not in dependency.names]:
                dependency.routes = [*dependency.routes, *late]
                dependency.storage.note_paths([route.path for route in late], late)
                self._deaths.append(None)
            else:
                self._unnamed.append(dependency)

    def check(self) -> list[Violation]:
        previous, self._checked_at = self._checked_at, self._table.replays
        steady = not self._deaths and self._all_steady()
        if steady and not self._changed and self._moves == self._table.moves:
            return []
        with dispatcher.without_torch_function():
            if not steady:
                self._partition()
            if self._moves != self._table.moves:
                self._partition_outputs()
            return self._judge_changed(previous)

    def _all_steady(self) -> bool:
        try:
            storages: Any = map(operator.call, self._unrouted)
            return self._check_routes() and list(map(UntypedStorage.data_ptr, storages)) == self._addresses
        except Exception:  # a route has run into something else; `_partition` finds out which
            return False

    def _partition(self) -> None:
        self._deaths = []
        _reanchor(self._steady)
        dependencies, self._steady, self._watches = self._steady, [], []
        for dependency in dependencies:
            storage = dependency.storage.reference()
            if storage is not None and dependency.is_steady():
                self._steady.append(dependency)
                self._watches.append(weakref.ref(storage, self._deaths.append))
            elif not dependency.is_moot():
                self._changed.append(dependency)
        watched = [route for dependency in self._steady for route in dependency.routes]
        self._check_routes = compile_check(watched)
        # A route that leads to the old address also shows that the storage has not moved.
        self._unrouted = [each.storage.reference for each in self._steady if not each.routes]
        self._addresses = [each.access.base for each in self._steady if not each.routes]

    def _partition_outputs(self) -> None:
        """Only a move can harm what the graph allocated itself, so these wait until some storage has moved."""
        self._moves = self._table.moves
        outputs, self._outputs = [output for output in self._outputs if not output.is_moot()], []
        for output in outputs:
            (self._outputs if output.is_steady() else self._changed).append(output)

    def _judge_changed(self, previous: int) -> list[Violation]:
        _reanchor(self._changed)
        self._changed = [dependency for dependency in self._changed if not dependency.is_moot()]
        for dependency in self._changed:
            # A program that still feeds the old tensor knows, whatever it keeps under the new name.
            if dependency.storage.refilled_at >= previous:
                dependency.routes = [
                    each for each in dependency.routes if not (each.is_late and each.leads_elsewhere())
                ]
        leftovers = self._leftovers()
        violations = filter(None, (self._judge(dependency, leftovers) for dependency in self._changed))
        return sorted(violations, key=lambda violation: violation.kind)  # freed, moved, rebound

    def _leftovers(self) -> set[Node]:
        """Objects that describe some eager call now: the program fed the graph, and not from what they hold."""
        return {
            route.hops[-1].parent
            for dependency in self._changed
            for route in dependency.routes
            if dependency.storage.bypassed.get(route.path) is False and not route.hops[-1].edge.in_module
        }

    def _judge(self, dependency: Dependency, leftovers: set[Node]) -> Violation | None:
        access, storage = dependency.access, dependency.storage.reference()
        now = {route: route.follow() for route in dependency.routes if route.hops[-1].parent not in leftovers}
        rebound = [route for route, tensor in now.items() if self._is_rebound(dependency, route, tensor)]
        late = [route for route in now if route.is_late]
        names = list(dict.fromkeys([*(route.path for route in rebound), *dependency.names, *(r.path for r in late)]))
        if (storage is None or dependency.foreign) and not dependency.remains():
            return Violation("freed", dependency.storage, access, names, dependency.note)
        if storage is not None and (
            storage.data_ptr() != access.base or access.base + storage.nbytes() < dependency.end
        ):
            return Violation("moved", dependency.storage, access, names)
        # With no telling which path the captured code took, one that still leads there may be it.
        whole = (route for route in now if not route.is_late or route.end >= dependency.end)
        holds = {route.is_late for route in whole if routes.address_of(now[route]) == route.start}
        rebound = [route for route in rebound if route.taken or route.is_late not in holds]
        if any(not route.is_late or _has_no_variable(dependency) for route in rebound):
            return Violation("rebound", dependency.storage, access, names)
        return None

    def _is_rebound(self, dependency: Dependency, route: Route, tensor: Tensor | None) -> bool:
        old = dependency.storage
        if tensor is None and route.leads_to_a_number():  # as in `group["lr"] = 0.01`
            return route.taken and not (route.doubtful or old.refilled)
        if tensor is None or (storage := storage_of(tensor)) is None or not tensor.numel():
            return False  # a name that was deleted, or set to nothing
        start, end = byte_range(tensor)
        if (start - route.start) * (end - route.end) <= 0:
            return False  # more or fewer of the same bytes; a window that has slid on is another matter
        if route.path in old.bypassed or (old.refilled and (route.doubtful or not (route.taken or route.is_late))):
            return False  # the program feeds the old tensor, so it knows
        if dependency.is_scratch and end - start > route.end - route.start:
            return False  # a workspace has grown, and the old one is kept for the graph
        if old.filler is not None and route.path.endswith(".grad"):
            return False  # a captured step takes another graph's gradients, whatever eager passes leave in `.grad`
        other = self._table.live.get(storage)
        other = other and (other if other.users else other.owner)
        return other is None or other.users <= {self._capture}
