"""Gradients through a replayed forward.

The capture's own autograd graph is kept, with each saved tensor turned into a window on the pool. A replay refills
those bytes, so running that graph gives this call's gradients. Running it is one more function to warm up and capture.
"""

import contextlib
import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import networkx as nx
import torch
from torch import Tensor

from graphtrack.compat import autograd, dispatcher, dynamo
from graphtrack.compat.storage import Unobserved, stream_is_capturing
from graphtrack.errors import GraphtrackError
from graphtrack.liveness import dataflow
from graphtrack.memory.deferred import undisturbed
from graphtrack.memory.devices import CPU
from graphtrack.observe.fast_path import watched_calls
from graphtrack.observe.recorder import storage_of
from graphtrack.observe.source import Variable
from graphtrack.replay import advice, interrupts
from graphtrack.replay.autograd.activation_spill import Activations, Lease, SecondBackward
from graphtrack.replay.autograd.saving import Recycling
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.runtime import resizing
from graphtrack.replay.runtime.cuda import Streams
from graphtrack.replay.runtime.locking import LONG_PATIENCE_SECONDS, wait_for
from graphtrack.replay.runtime.workspaces import may_multiply
from graphtrack.replay.state.snapshot import Subject

HOOKED = "an output that another was computed from has a hook or `retain_grad`, and a graph keeps that gradient inside"
_allocate = dynamo.allocator(CPU)


@dataclass(frozen=True, slots=True)
class BackwardSubject(Subject):
    recycling: Recycling | None = None  # if it may reuse its forward's pool
    on_collectives: Callable[[set[str]], None] | None = None  # tells its forward of their groups

    @property
    def can_restart(self) -> bool:
        return False  # it uses up what its forward saved


@dataclass(frozen=True, slots=True)
class Subgraph:
    """Outputs whose histories meet. In eager, each such part can be differentiated, and freed, on its own."""

    outputs: list[Variable]
    edges: list[Any]
    leaves: list[Tensor]  # the stand-ins of the tensors that get gradients
    interior: list[int]  # the positions of the outputs that another was computed from
    contexts: list[Any]  # the nodes of the user's own `autograd.Function`s


def parts_of(
    outputs: dict[Variable, Tensor], stand_ins: Collection[int], is_local: Callable[[Tensor], bool]
) -> list[Subgraph]:
    history: nx.Graph[Any] = nx.Graph()
    leaves: dict[Any, list[Tensor]] = defaultdict(list)
    for variable, tensor in outputs.items():
        known = tensor.grad_fn in history
        history.add_edge(variable, tensor.grad_fn)
        for node in () if known else autograd.nodes_behind(tensor.grad_fn):
            if node.name() == "CheckpointFunctionBackward":
                raise Obstacle("it uses reentrant checkpointing", "Pass `use_reentrant=False` to `checkpoint`.")
            for following in (following for following, _ in node.next_functions if following is not None):
                if (leaf := autograd.leaf_of(following)) is None:
                    history.add_edge(node, following)
                elif id(leaf) in stand_ins:
                    leaves[node].append(leaf)
                elif not is_local(leaf):
                    cause = f"a {tuple(leaf.shape)} tensor that needs a gradient is in no argument, attribute or global"
                    raise Obstacle(cause, "Pass it as an argument.")
    parts = []
    for nodes in nx.connected_components(history):
        variables = [variable for variable in outputs if variable in nodes]
        unique = {id(leaf): leaf for node in leaves if node in nodes for leaf in leaves[node]}
        edges = [torch.autograd.graph.get_gradient_edge(outputs[variable]) for variable in variables]
        fed = {edge for node in nodes if not isinstance(node, Variable) for edge in node.next_functions}
        interior = [at for at, v in enumerate(variables) if (outputs[v].grad_fn, outputs[v].output_nr) in fed]
        contexts = [
            node for node in nodes if (cls := autograd.function_of(node)) and not cls.__module__.startswith("torch.")
        ]
        parts.append(Subgraph(variables, edges, list(unique.values()), interior, contexts))
    return parts


class Backward:
    """The backward of one part."""

    def __init__(
        self, part: Subgraph, activations: Activations, wrap: Callable[[Subject], Callable[..., Any]],
        on_collectives: Callable[[set[str]], None] | None,
    ) -> None:  # fmt: skip
        self.activations = activations
        self.interior = part.interior
        self._is_padding_checked = False
        self._contexts = [(vars(node), dict(vars(node))) for node in part.contexts]
        roots = (*{autograd.function_of(node) for node in part.contexts}, *(live for live, _ in self._contexts))
        run, name = _Differentiate(part, activations).run, f"{activations.name}.backward"
        subject = BackwardSubject(run, name, (), roots=roots, on_collectives=on_collectives)
        self._keeping = self._freeing = wrap(subject)
        if activations.recycling is not None:
            self._freeing = wrap(replace(subject, recycling=activations.recycling))

    def __call__(self, lease: Lease, grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise GraphtrackError(
                f"`{self.activations.name}` was replayed, and a replay cannot be differentiated twice "
                "(`create_graph=True`). Call the plain function here, or capture the whole step, backward included."
            )
        activations, keeps = self.activations, autograd.keeps_graph()
        pool = activations.pool
        try:  # as `locking.holding` does. Even an eager backward reads the pool.
            pool.lock.acquire(False) or wait_for(pool.lock, LONG_PATIENCE_SECONDS)
            lease.reclaim()
            for live, original in self._contexts:  # one `ctx` serves every call, and a backward may use it up
                live.update({name: value for name, value in original.items() if live.get(name, live) is not value})
            if keeps and activations.is_compiled:  # Inductor's backward may overwrite what it saved
                pool.vacate()
            elif not keeps and activations.recycling:
                pool.evict()
            result: tuple[Tensor | None, ...] = (self._keeping if keeps else self._freeing)(*grads)
            if pool.cuda is not None:
                pool.cuda.streams.leave()
            return result
        finally:
            try:  # noqa: SIM105
                pool.lock.release()
            except RuntimeError:
                pass

    def check_padding(self, given: tuple[Tensor | None, ...], found: tuple[Tensor | None, ...]) -> None:
        """A padded row's gradient is 0, and 0 times infinity is NaN. Padding is the same each time, so once will do."""
        if not self._is_padding_checked and _are_finite(given):
            self._is_padding_checked = True
            if not _are_finite(found):
                remedy = 'Give a "fill" for which the function and its derivative are finite, such as 1 before a `log`.'
                doubt = Obstacle("a gradient is not finite, which padded rows may have caused", remedy)
                doubt.warn(doubt.describe(f"`{self.activations.name}` is padded, which may change its result"))


def _are_finite(grads: tuple[Tensor | None, ...]) -> bool:
    return all(grad.isfinite().all() for grad in grads if grad is not None and storage_of(grad) is not None)


class _Uncaptured(dispatcher.Mode):
    """Around a backward that is not being captured.

    Unless it is `passive`, a wrapper that a custom backward calls runs inline: a replay could overwrite the pool.
    """

    def __init__(self, unprimed: Streams | None, *, passive: bool) -> None:
        super().__init__()
        self.passive = passive
        self._unprimed = unprimed

    def prime_workspaces(self) -> None:
        if (streams := self._unprimed) is not None:
            self._unprimed = None
            streams.prime_workspaces()

    @dispatcher.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if may_multiply(op):
            self.prime_workspaces()
        # Efficient attention keeps its seed on the device in a capture, and on the host outside one.
        if "efficient_attention" not in (name := str(op)):
            return op(*args, **(kwargs or {}))
        if "backward" in name:
            return op(*_seeds_on(CPU, args), **(kwargs or {}))
        results = op(*args, **(kwargs or {}))
        return _seeds_on(results[0].device, results)  # a checkpoint compares them with those of the capture


def _seeds_on(device: torch.device, values: tuple[Any, ...]) -> tuple[Any, ...]:
    with Unobserved():
        return tuple(
            v.to(device) if isinstance(v, Tensor) and not v.dim() and v.dtype is torch.int64 else v for v in values
        )


class _Differentiate:
    def __init__(self, part: Subgraph, activations: Activations) -> None:
        self._part, self._activations = part, activations

    def run(self, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        part, activations = self._part, self._activations
        given = [(edge, grad) for edge, grad in zip(part.edges, grads, strict=True) if grad is not None]
        if not given or not part.leaves:
            return (None,) * len(part.leaves)
        if activations.recycling is not None:
            activations.recycling.restart()
        users = activations.users() if part.contexts else 0
        found = self._run(*zip(*given, strict=True))
        for written in (dataflow.written(recorder.recording) for recorder in watched_calls()):
            for path in (path for number, path in activations.inputs.items() if number in written):
                message = f"The backward of `{activations.name}` writes `{path}`, of which the graph has only a copy."
                raise GraphtrackError(f"{message} {advice.for_sharing(path)}")
        if part.contexts and activations.users() > users:
            gc.collect()
        if part.contexts and activations.users() > users:
            message = f"A custom backward in `{activations.name}` keeps a saved tensor, which the next call overwrites."
            raise GraphtrackError(f"{message} Keep a clone of it.")
        return found

    def _run(self, edges: tuple[Any, ...], seeds: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
        activations, cuda = self._activations, self._activations.pool.cuda
        eager_on_cuda = cuda is not None and not stream_is_capturing()
        with interrupts.Postponed(), contextlib.ExitStack() as stack:
            mode = _Uncaptured(cuda.streams if cuda and eager_on_cuda else None, passive=bool(watched_calls()))
            if eager_on_cuda or (self._part.contexts and not watched_calls()):
                stack.enter_context(mode)
            if cuda is not None and eager_on_cuda:  # each node runs on its forward's stream
                stack.enter_context(undisturbed())  # a graph that died now would take the workspaces with it
                stack.enter_context(cuda.streams.on_capture_stream())
            if self._part.contexts:
                mode.prime_workspaces()  # a custom backward may call cuBLAS with no op
                stack.enter_context(resizing.skipping(activations.keeps_memory))
            if activations.is_compiled:
                stack.enter_context(dynamo.without_donated_buffers())
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            with interrupts.Allowed():
                found = torch.autograd.grad(edges, self._part.leaves, seeds, retain_graph=True, allow_unused=True)
        found = tuple(map(_with_memory, found))
        dense = {at: grad for at, grad in enumerate(found) if grad is not None and storage_of(grad) is not None}
        for grad in (grad for grad in dense.values() if eager_on_cuda and grad.is_cuda):
            grad.record_stream(torch.cuda.current_stream(grad.device))
        held = {at for at, grad in dense.items() if activations.holds(grad.untyped_storage())}
        held |= {
            at for at, grad in enumerate(found) if grad is not None and at not in dense
        }  # as sparse indices may be
        return tuple(grad.clone() if at in held else grad for at, grad in enumerate(found))


class Replayed(torch.autograd.Function):
    """Gives the outputs of a replay their history."""

    @staticmethod
    def forward(ctx: Any, job: tuple[Backward, tuple[Tensor, ...], tuple[Tensor, ...], bool], *inputs: Tensor) -> Any:
        ctx.backward, outputs, saved, is_padded = job
        ctx.shapes = [tensor.shape for tensor in inputs] if is_padded else None
        ctx.interior = [weakref.ref(outputs[at]) for at in ctx.backward.interior]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return outputs

    @staticmethod
    @dispatcher.never_compiled  # a compiled function may call `backward()`, and the engine may run on its thread
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        token = ctx.saved_tensors[0]  # reading them all raises, as eager does, if one was written since
        if ctx.interior and any(autograd.is_hooked(output()) for output in ctx.interior):
            raise GraphtrackError(
                f"In a replay of `{ctx.backward.activations.name}`, {HOOKED}. Call the plain function."
            )
        found = ctx.backward(token.untyped_storage().graphtrack_lease, tuple(map(_with_memory, grads)))
        if ctx.shapes is not None:
            found = tuple(map(_cut_to, found, ctx.shapes))
            ctx.backward.check_padding(grads, found)
        return None, *found


def _with_memory(grad: Any) -> Any:
    if grad is None or not autograd.is_zero(grad):
        return grad
    return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)


def _cut_to(grad: Tensor | None, shape: torch.Size) -> Tensor | None:
    return grad if grad is None or grad.shape == shape else grad[tuple(map(slice, shape))]


def attacher(activations: Activations, backwards: list[Backward]) -> Callable[..., list[Tensor]]:
    """Returns `attach(rows, (outputs, inputs, saved), ...)`, with a triple for each part. It gives all the outputs."""
    apply = autograd.plain_apply(Replayed)

    def attach(rows: int | None, *parts: tuple[tuple[Tensor, ...], ...]) -> list[Tensor]:
        token = _allocate((0,), (1,), torch.uint8)
        token.untyped_storage().graphtrack_lease = Lease(activations)  # type: ignore[attr-defined]
        attached: list[Tensor] = []
        for backward, (outputs, inputs, saved) in zip(backwards, parts, strict=True):
            attached += apply((backward, outputs, (token, *saved), rows != activations.bucket), *inputs)
        return attached

    return attach if torch.is_grad_enabled() else torch.enable_grad()(attach)


class _Spent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: tuple[Tensor, ...], name: str, anchor: Tensor) -> Any:
        ctx.function = name
        return outputs

    @staticmethod
    @dispatcher.never_compiled
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise SecondBackward(ctx.function)


_apply_spent = autograd.plain_apply(_Spent)


def mark_spent(name: str, *outputs: Tensor) -> Any:
    """For a loss that the function has differentiated itself: like eager's, it has a history that cannot be used."""
    if torch.is_grad_enabled():
        return _apply_spent(outputs, name, _allocate((0,), (1,), torch.float32).requires_grad_())
    with torch.enable_grad():
        return mark_spent(name, *outputs)
