"""The observer of a capture, which decides what becomes of each op."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphtrack.compat import cudnn, schemas
from graphtrack.compat.storage import raw_stream, stream_is_capturing
from graphtrack.liveness import dataflow
from graphtrack.memory.devices import CPU
from graphtrack.observe.observer import Call
from graphtrack.observe.operators import describe, tensors_in
from graphtrack.observe.recorder import Recorder, storage_of
from graphtrack.replay.obstacle import MOVE_OUT, Obstacle
from graphtrack.replay.record import effects, rules
from graphtrack.replay.record.check_cover import CheckCover
from graphtrack.replay.record.cpu_scalars import CpuScalars
from graphtrack.replay.record.host_ops import HostRecorder
from graphtrack.replay.record.observers import Watcher, cuda_device
from graphtrack.replay.record.profiling import Profile
from graphtrack.replay.record.raising import check_under_way
from graphtrack.replay.record.redraws import Redraws
from graphtrack.replay.record.stand_ins import StandIns
from graphtrack.replay.record.unseen_kernels import UnseenKernels
from graphtrack.replay.runtime.checks import DeviceChecks
from graphtrack.replay.runtime.cuda import CudaGraph
from graphtrack.replay.runtime.generators import Trailing
from graphtrack.replay.runtime.resizing import Resizes
from graphtrack.replay.runtime.transfers import Uploads
from graphtrack.replay.runtime.workspaces import call_on, may_multiply
from graphtrack.replay.state.hints import Hints
from graphtrack.replay.state.slots import Slot

_NORMALS = ("aten.normal.Tensor_Tensor", "aten.normal.float_Tensor")
_JUDGED = ("aten.as_strided.default", "aten._lazy_clone.default", cudnn.RNN, *_NORMALS)
_TRANSFERS = {"_to_copy", "copy_", *rules.INDEXING}


class CudaCapture(NamedTuple):
    """What a capture on a CUDA device records into."""

    graph: CudaGraph
    workspaces: int  # how many private streams have one
    uploads: Uploads
    checks: DeviceChecks | None
    trailing: Trailing | None


class CaptureObserver(Watcher):
    """Sends each op to its engine, and raises `Obstacle` before one that no graph can hold."""

    def __init__(
        self, recorder: Recorder, profile: Profile, stand_ins: StandIns, resizes: Resizes, cuda: CudaCapture | None,
        *, hints: Hints, redraws: Redraws, tensors: list[Slot], runs_backward: bool, can_repeat: bool,
    ) -> None:  # fmt: skip
        super().__init__(recorder, profile)
        self.host = HostRecorder(recorder, resizes.borrowed)
        self.baked: set[int] = set()  # outside CPU storages whose values the graph depends on
        self.draws, self.redraws = False, redraws
        seen = {slot: stand_ins.seen(slot) for slot in tensors}
        self._scalars = CpuScalars(hints, seen, is_backward=not can_repeat)
        self.opaque = False  # an op ran whose kernel may read tensors that it was not given
        self.cover = CheckCover(cuda.checks if cuda else None, can_repeat=can_repeat)
        self.side_streams: set[torch.cuda.Stream] = set()
        self._uploaded: dict[Hashable, Tensor] = {}
        self.obstacle: Obstacle | None = None  # the first, in case the user's code swallows it
        self._stand_ins, self._resizes, self._cuda = stand_ins, resizes, cuda
        self.device = CPU if cuda is None else cuda.graph.streams.device
        self._paths = {id(stand_ins.seen(slot)): slot.path for slot in tensors}
        # An inner backward would leave the call through these.
        self._with_history = {id(stand_ins.seen(s)) for s in tensors if runs_backward and s.value.grad_fn is not None}
        self.is_abandoned = False
        self.unseen = cuda and UnseenKernels(cuda.graph.streams.capture.cuda_stream)
        self.run_fast_op = self.unseen.run if self.unseen else None
        if cuda is not None and not self._with_history:
            self.allow_fast_path(self.device, cuda.graph.streams.capture.cuda_stream)

    def abandon(self, obstacle: Obstacle) -> None:
        """From another thread. The next op raises it."""
        self.obstacle, self.is_abandoned = obstacle, True
        self.allow_fast_path(None)

    @staticmethod
    def wants(op: Any) -> bool:
        return rules.has_rule(op) or str(op) in _JUDGED

    @staticmethod
    def may_want(op: Any) -> bool:
        return bool(describe(op).written) or may_multiply(op)

    def admits(self, op: Any, args: tuple[Any, ...]) -> bool:
        if describe(op).written:  # the first write to state is news to `cover`
            record = self.recorder.record_of(args[0]) if isinstance(args[0], Tensor) else None
            if torch.is_grad_enabled() or not (self.cover.has_effects or (record and dataflow.is_born(record))):
                return False
        return not may_multiply(op) or self.workspaces.is_noted(self.device)

    @property
    def sees_all(self) -> bool:
        """Whether every tensor that the call's kernels use was an argument of an observed op."""
        return not self.opaque and "pointers" not in self.profile.seen

    def run(self, call: Call) -> Any:
        try:
            if self.is_abandoned and self.obstacle is not None:
                raise self.obstacle.bare()
            return self._route(call) if self.unseen is None else self._route_counting(call, self.unseen)
        except Obstacle as obstacle:
            self.obstacle = self.obstacle or obstacle.bare()
            raise

    def _route_counting(self, call: Call, unseen: UnseenKernels) -> Any:
        is_custom = call.kind == "aten" and call.touches_bytes and not schemas.is_aten(call.function)
        is_handwritten = call.kind == "launch" and not call.name.startswith("triton.triton_")
        unseen.follows_addresses |= is_handwritten or (is_custom and not call.is_collective)
        with unseen:
            result = self._route(call)
            if is_custom or is_handwritten:
                unseen.note_custom_op()
            return result

    def _route(self, call: Call) -> Any:
        tensors = tensors_in((call.args, call.kwargs))
        self._check_tensors(call, tensors)
        if not call.touches_bytes:
            return self._run_view(call)
        self.note(call)
        if schemas.is_random(call.function):
            given = schemas.bind(call.name, call.args, call.kwargs)
            self.draws |= not given or schemas.draws(call.name, given)
        self.opaque = self.opaque or (call.kind == "aten" and not schemas.is_aten(call.function))
        device = cuda_device(call, tensors)
        device = next((t.device for t in tensors if t.is_cuda and t.device != self.device), device)
        if device is not None and device != self.device:
            raise Obstacle(f"it uses both {self.device} and {device}", "Capture one device's part.", retry=True)
        if schemas.reads_to_host(call.function):
            return self._read(call, tensors, on_host=device is None)
        rules.check_shape(call)
        state = [tensor for tensor in call.writes if self._is_state(tensor, call)]
        self.cover.note(call, state, on_host=device is None)
        if device is not None and self._cuda is not None:
            return self._run_cuda(call, tensors, state, self._cuda)
        if call.kind == "launch" or call.is_collective:
            raise Obstacle(f"`{call.name}` cannot be recorded on the CPU", MOVE_OUT)
        effects.check_fallback(call.name)
        return self.host.perform(call, self, self.redraws.follow(call, CPU))

    def _is_state(self, written: Tensor, call: Call) -> bool:
        record = self.recorder.record_of(written) or self._first_sight(written, call.name, self.site(), written=True)
        return record is not None and not dataflow.is_born(record) and record.id not in self._resizes.borrowed

    def _is_on_side_stream(self) -> bool:
        return self._cuda is not None and raw_stream(self.device.index) != self._cuda.graph.streams.capture.cuda_stream

    def _check_tensors(self, call: Call, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if storage_of(tensor) is None or not (tensor.is_cuda or tensor.is_cpu) or tensor.is_quantized:
                raise Obstacle(f"`{call.name}` is given a tensor that is not dense", "Use dense CPU or CUDA tensors.")
            if id(tensor) in self._with_history and torch.is_grad_enabled():
                cause = f"its backward would go on through the history of `{self._paths[id(tensor)]}`"
                raise Obstacle(cause, "Detach that tensor, or compute it inside the function.")
        records_history = call.writes and torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        if records_history and call.kind == "aten" and rules.base_name(call).endswith("_"):
            target = call.writes[0]
            if not self.recorder.is_born(target.untyped_storage()) and (
                target.is_floating_point() or target.is_complex()
            ):
                name = self._paths.get(id(target), "a tensor from outside the call")
                raise Obstacle(f"it writes `{name}` in place with gradients on", "Use `torch.no_grad()`, or clone it.")

    def _run_view(self, call: Call) -> Any:
        name = rules.base_name(call)
        if schemas.changes_metadata(call.function):
            target = call.args[0]
            resizes = name.startswith("resize") and not self.recorder.is_born(target.untyped_storage())
            same = name == "resize_" and list(target.shape) == list(call.args[1])
            if (id(target) in self._paths or resizes) and not same and name != "detach_":
                path = self._paths.get(id(target), "a tensor from outside the call")
                raise Obstacle(f"`{name}` changes the layout of `{path}`", "Do that before the call, or on a view.")
        elif name == "inductor.resize_storage_bytes_.default":
            if self._resizes.skips(storage := call.args[0].untyped_storage(), call.args[1]):
                call.function = lambda *args: None
            else:
                self._resizes.note(storage)
        elif name == "_lazy_clone":
            raise Obstacle("`_lazy_clone` copies its tensor later, with no op that a graph could hold", "Use `clone`.")
        elif name == "as_strided" and rules.called_by_user():
            self._stand_ins.check_as_strided(call.args[0], has_offset=len(call.args) > 3 and call.args[3] is not None)
        elif name == "lift_fresh" and call.args[0].is_cpu:
            storage = call.args[0].untyped_storage()
            if storage.resizable() or self._stand_ins.is_constant(storage):
                self.recorder.storage(storage, "intermediate")
                self.host.literal(storage)
        return super().run(call)

    def bake(self, tensors: list[Tensor]) -> None:
        """The graph is about to depend on the present values of CPU tensors."""
        sources = self.host.sources(tensors) if all(tensor.is_cpu for tensor in tensors) else None
        if sources is None or (sources and self.device.type == "cpu"):
            raise rules.host_read()
        self.baked |= sources

    def _read(self, call: Call, tensors: list[Tensor], *, on_host: bool) -> Any:
        if call.name == "aten._local_scalar_dense.default" and (check := check_under_way()) is not None:
            if check.is_users and self.profile.in_part:  # a graph of what follows it gains nothing by starting early
                raise rules.host_read()
            if on_host:
                self.cover.add(check, tensors[0], on_side_stream=False)
                result = super().run(call)
                self.host.add(self.last_op, check.on_host, tensors)
                return result
            if self.cover.device is not None:
                self.allow_fast_path(None)  # any op may be one that the check protects
                self.cover.add(check, tensors[0], on_side_stream=self._is_on_side_stream())
                call.function = lambda tensor: not check.raises_on
                return super().run(call)
        if not on_host:
            raise rules.host_read()
        self.bake(tensors)
        return super().run(call)

    def _run_cuda(self, call: Call, tensors: list[Tensor], state: list[Tensor], cuda: CudaCapture) -> Any:
        rules.check_cuda(call, device := self.device)
        op, redraw = call.function, self.redraws.follow(call, device)
        if on_side_stream := self._is_on_side_stream():
            if not stream_is_capturing():
                cause = f"`{call.name}` runs on a stream that is not part of the capture"
                raise Obstacle(cause, "Have that stream wait for the current one first, and the current one for it.")
            self.side_streams.add(torch.cuda.current_stream())
        rules.check_copy_to_host(call)
        on_device = None
        if on_host := [tensor for tensor in tensors if tensor.is_cpu]:
            name = rules.base_name(call)
            if name in _TRANSFERS and not (name in rules.INDEXING and rules.has_mask(call)):
                cuda.uploads.waits |= not (call.kwargs.get("non_blocking") or (name == "copy_" and any(call.args[2:])))
                self._upload_arguments(call, cuda.uploads)
            elif any(tensor.is_pinned() for tensor in on_host if tensor.dim()):
                raise Obstacle(f"`{call.name}` reads pinned host memory", "Pass that tensor in on the device.")
            elif on_device := self._scalars.on_device(call, tensors, self.host.sources(on_host)):
                self._upload_arguments(call, cuda.uploads)
            else:
                self.bake(on_host)
        lane = self.workspaces.lane(device, cuda.workspaces) if self.workspaces.note(call, device) else None
        self.look_inside(call)
        if call.name in _NORMALS:
            call.function = _normal
        call.function = on_device or call.function
        if redraw is not None:
            call.function = functools.partial(redraw, call.function)
        if lane is not None:
            call.function = functools.partial(call_on, lane, call.function)
        call.function = self.cover.protected(call, op, state, on_side_stream=on_side_stream)
        return super().run(call)

    def _upload_arguments(self, call: Call, uploads: Uploads) -> None:
        def moved(value: Any) -> Any:
            if not (isinstance(value, Tensor) and value.is_cpu):
                return value
            is_constant = self.host.sources([value]) == frozenset()
            # An index array is often used many times. Any other host op may have changed it.
            layout = value.data_ptr(), value.shape, value.stride(), value.dtype, value.is_conj(), value.is_neg()
            if not is_constant and (key := (layout, len(self.host.ops) - len(self._uploaded))) in self._uploaded:
                return self._uploaded[key]
            upload = uploads.add(value, is_constant=is_constant)
            if not is_constant:
                self._uploaded[key] = upload.target
                self.perform(Call("aten", "graphtrack.upload", lambda: None, (), {}, [value], []), self.site())
                self.host.add(self.last_op, upload, [value])
            return upload.target

        call.args = tuple([*map(moved, arg)] if isinstance(arg, list | tuple) else moved(arg) for arg in call.args)
        call.kwargs.pop("pin_memory", None)


def _normal(mean: Tensor | float, std: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
    """`torch.normal`'s own steps, without its check on the host that `std` is not negative."""
    like = mean if isinstance(mean, Tensor) else std
    shape = torch.broadcast_shapes(like.shape, std.shape)
    return like.new_empty(shape).normal_(0, 1, generator=generator).mul_(std).add_(mean)
