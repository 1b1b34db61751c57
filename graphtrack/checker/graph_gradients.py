"""The `.grad` tensors that a graph's backward pass fills, and whether what it computes reaches the optimizer.

A gradient that is left out is often meant to be: a GAN's step computes the other network's too. So nothing is reported
unless all of a graph's gradients are lost, to the program or to one optimizer.
"""

import collections
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

from torch import Tensor

from graphtrack.checker.hazards import Cause, Violation
from graphtrack.checker.storage_table import EagerUse, TrackedStorage
from graphtrack.compat import dispatcher, optimizer_steps
from graphtrack.liveness.accesses import Access
from graphtrack.liveness.naming import obscurity
from graphtrack.liveness.records import Capture, HazardKind, Site
from graphtrack.observe import frames, holders, sites
from graphtrack.observe.children import Via
from graphtrack.observe.recorder import serial, storage_of


class _Gradient(NamedTuple):
    storage: TrackedStorage
    access: Access  # the graph's last write
    names: list[str]


def _key(tensor: Tensor | None) -> int | None:
    return None if tensor is None or (storage := storage_of(tensor)) is None else serial(storage)


def _place(leaf: Tensor) -> tuple[int | None, int]:
    """Parameters may be slices of one buffer. A weak reference to one would break `swap_tensors`."""
    return _key(leaf), int(leaf.storage_offset())


def held_gradients() -> Iterator[tuple[Tensor, Tensor, list[str]]]:
    """Each leaf that has a gradient, that gradient, and its paths."""
    found = holders.search({})
    paths = collections.defaultdict(list)
    for link in found:
        paths[id(link.target)].append(link.path())
    for link in found:
        leaf = link.parent.target if link.parent and link.via is Via.FIELD and link.key == "grad" else None
        if issubclass(type(leaf), Tensor):
            yield cast(Tensor, leaf), link.target, [f"{path}.grad" for path in sorted(paths[id(leaf)], key=obscurity)]


class GraphGradients:
    """Those of one graph, without the ones whose parameters it also updates."""

    def __init__(self, capture: Capture, tracked: dict[int, TrackedStorage], uses: dict[int, list[Access]]) -> None:
        self.capture, self.by_leaf = capture, dict[tuple[int | None, int], _Gradient]()
        self.is_fed = False  # the program computes into these tensors too
        self._replays_at_step: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._replays_at_zeroing: int | None = None  # unless an eager op has used them since
        self._latest_zeroing: int | None = None  # the same, used or not
        self._lost_a_replay = False
        writes = {key: found for key, used in uses.items() if (found := [each for each in used if each.writes])}
        for leaf, gradient, names in held_gradients():
            if (key := _key(gradient)) in writes and _key(leaf) not in writes:
                self.by_leaf[_place(leaf)] = _Gradient(tracked[key], writes[key][-1], names)
                tracked[key].add_follower(self)
        self.storages = {gradient.access.storage for gradient in self.by_leaf.values()}
        # The graph assigns them, and does nothing more with them.
        self._are_results = all(
            tracked[key].maker == capture.id and not _is_consumed(uses[key]) for key in self.storages
        )
        self._alive = [gradient.storage for gradient in self.by_leaf.values()]

    def check_replay(self) -> list[Violation]:
        while self._alive and self._alive[-1].reference() is None:
            self._alive.pop()
        if self._alive or not self._are_results or self._have_other_users():
            return []
        return self._violations(list(self.by_leaf.values()), "unhooked")

    def note_eager(self, use: EagerUse, start: int, end: int) -> None:
        self.is_fed |= use == "feeds"
        self._lost_a_replay = use != "fills" and self._has_lost_a_replay()
        replays, self._replays_at_zeroing = self.capture.replays, None
        if use == "fills":
            self._replays_at_zeroing = self._latest_zeroing = replays
        elif use == "feeds" and self._latest_zeroing == replays:
            self._replays_at_zeroing = replays - 1  # an eager backward pass counts as a first replay

    def check_reader(self) -> list[Violation]:
        """Another graph, such as that of the optimizer's step, is about to read them."""
        is_lost = self._are_results and self._has_lost_a_replay()
        return self._violations(list(self.by_leaf.values())[:1], "not_accumulated") if is_lost else []

    def note_reader(self, zeroes: bool) -> None:
        self._lost_a_replay, self._replays_at_zeroing = False, None
        if zeroes:
            self.note_eager("fills", 0, 0)

    def note_step(self, optimizer: Any) -> bool:
        """Returns whether the graph was replayed since the optimizer's last step."""
        before, self._replays_at_step[optimizer] = self._replays_at_step.get(optimizer, 0), self.capture.replays
        return before != self.capture.replays

    def check_step(self, parameters: list[Tensor], unfilled: set[int]) -> list[Violation]:
        """`unfilled` are other graphs' gradients, which nothing has written since the last step."""
        missing, lost_a_replay = [], self._has_lost_a_replay()
        self._lost_a_replay, self._replays_at_zeroing = False, None
        for parameter in parameters:
            if (gradient := self.by_leaf.get(_place(parameter))) is None:
                continue
            key = _key(parameter.grad)
            if key == gradient.access.storage:
                is_lost = lost_a_replay and self._are_results and not self._have_other_users()
                return self._violations([gradient], "not_accumulated") if is_lost else []
            if parameter.grad is not None and key not in unfilled:
                return []
            missing.append(gradient)
        return self._violations(missing, "skipped")

    def _has_lost_a_replay(self) -> bool:
        """Zeroing is of use only to a graph that adds, so a program that zeroes and replays twice expects a sum."""
        zeroed = self._replays_at_zeroing
        return self._lost_a_replay or (zeroed is not None and self.capture.replays - zeroed > 1)

    def _have_other_users(self) -> bool:
        return any(len(gradient.storage.users) > 1 for gradient in self.by_leaf.values())

    def _violations(self, gradients: list[_Gradient], cause: Cause) -> list[Violation]:
        kind: HazardKind = "overwritten" if cause == "not_accumulated" else "rebound"
        return [Violation(kind, each.storage, each.access, each.names, cause=cause) for each in gradients]


def _is_consumed(accesses: list[Access]) -> bool:
    """An update in place is a read, and then an access that reads and writes."""
    return sum(not each.writes for each in accesses) > sum(each.reads and each.writes for each in accesses)


def gradients_read(
    tracked: dict[int, TrackedStorage], uses: dict[int, list[Access]]
) -> weakref.WeakKeyDictionary[GraphGradients, bool]:
    """Those of earlier graphs that a graph reads, each with whether it then zeroes them."""
    found = weakref.WeakKeyDictionary[GraphGradients, bool]()
    for key, used in uses.items():
        for follower in (reference() for reference in tracked[key].followers if used[0].reads):
            if isinstance(follower, GraphGradients):
                found[follower] = "zero" in used[-1].op
    return found


class OptimizerSteps:
    """Checks the eager ones."""

    def __init__(self, report: Callable[[list[Violation], Capture, Site | None], None]) -> None:
        self._report = report
        self._graphs: weakref.WeakKeyDictionary[GraphGradients, None] = weakref.WeakKeyDictionary()

    def add(self, gradients: GraphGradients) -> None:
        self._graphs[gradients] = None

    def check(self, range_name: str) -> None:
        """At the start of any range of the profiler. A hook on all optimizers would be state that others guard."""
        if not self._graphs or (step := optimizer_steps.step_in(range_name, frames.local_variables)) is None:
            return
        optimizer, graphs = step.optimizer, list(self._graphs)
        replayed = [gradients for gradients in graphs if gradients.note_step(optimizer)]
        if not replayed or step.may_set_gradients:
            return
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        unfilled = {key for other in graphs if other not in replayed and not other.is_fed for key in other.storages}
        for gradients in replayed:
            with dispatcher.without_torch_function():
                found = gradients.check_step(parameters, unfilled)
            if found:
                self._report(found, gradients.capture, sites.user_site())
