"""What is noted of the ops of every watched call, and the observer of a warm-up, which only takes notes."""

import functools
import sys
from typing import Any, Self

import torch
from torch import Tensor

from graphtrack.compat import cudnn, distributed, out_arguments, schemas
from graphtrack.compat.dispatcher import call_kernel
from graphtrack.liveness.records import Op
from graphtrack.memory.devices import CPU
from graphtrack.observe.fast_path import FastObserver
from graphtrack.observe.observer import Call
from graphtrack.observe.operators import describe, tensors_in
from graphtrack.observe.recorder import Recorder, next_step, serial
from graphtrack.observe.sites import is_installed
from graphtrack.replay.autograd.backward import BackwardSubject
from graphtrack.replay.obstacle import MOVE_OUT, Obstacle, Obstacles, Stack
from graphtrack.replay.record import rules
from graphtrack.replay.record.profiling import Profile
from graphtrack.replay.record.raising import check_under_way
from graphtrack.replay.record.redraws import DrawLog
from graphtrack.replay.record.row_sample import Listing, arguments_of
from graphtrack.replay.runtime.arena import aligned
from graphtrack.replay.runtime.workspaces import Workspaces, may_multiply
from graphtrack.replay.state.hints import Hints

# Their temporaries are most of a call's memory, and the pool is sized from what the warm-up sees.
_WHOLE_LAYERS = {"aten._transformer_encoder_layer_fwd.default", "aten._native_multi_head_attention.default"}
_RECORD_STREAM = "aten.record_stream.default"


class Watcher(FastObserver):
    def __init__(self, recorder: Recorder, profile: Profile) -> None:
        super().__init__(recorder)
        self.profile = profile
        self.workspaces = Workspaces()
        self.rnn_dropout = False
        self.groups: set[str] = set()  # the names of the process groups of its collectives
        self.drawn_from: dict[int, tuple[torch.Generator, Obstacle]] = {}  # with what to say if the call made it
        self.listing: Listing | None = None
        self.is_in_whole_op = False

    def __enter__(self) -> Self:
        out_arguments.PATCHES.acquire()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        out_arguments.PATCHES.release()

    def list_ops(self) -> None:
        """Keep each op's arguments from now on, which the fast path cannot."""
        self.listing = {}
        self.allow_fast_path(None)

    def allow_fast_path(self, device: torch.device | None, stream: int | None = None) -> None:
        super().allow_fast_path(device if self.listing is None else None, stream)

    def on_recorded(self, call: Call, result: Any, op: Op) -> None:
        if self.listing is not None and not self.is_in_whole_op:
            self.listing[op.step] = arguments_of(call)

    def on_error(self, op: Any, error: Exception) -> None:
        # Whether a view can be taken, or an op has a kernel, follows from what is guarded.
        is_certain = not describe(op).touches_bytes or isinstance(error, NotImplementedError)
        if isinstance(error, torch.OutOfMemoryError) or not is_certain:
            self.profile.note_error(describe(op).name, error)

    def note(self, call: Call) -> None:
        for generator in _given_generators(call):
            if generator._cdata not in self.drawn_from:
                obstacle = Obstacle("it makes a `torch.Generator`", "Make it outside the function.", retry=True)
                self.drawn_from[generator._cdata] = generator, obstacle
        if (group := rules.group_of(call)) is not None:
            self.groups.add(distributed.name_of(group))
        self.rnn_dropout = self.rnn_dropout or (call.name == cudnn.RNN and cudnn.drops_out(call.args))

    def teach(self, hints: Hints, device: torch.device) -> None:
        """Once the call has ended, in whatever way."""
        if self.groups and isinstance(subject := hints.subject, BackwardSubject) and subject.on_collectives:
            subject.on_collectives(self.groups)
        if device.type == "cuda":
            hints.workspaces = max(hints.workspaces, self.workspaces.count(device), "extension" in self.profile.seen)
        hints.names.runs_backward |= "backward" in self.profile.seen
        hints.names.takes_gradients |= "grad" in self.profile.seen
        hints.exact_strides |= hints.names.traced or not hints.subject.has_state


def _given_generators(call: Call) -> list[Any]:
    return [value for value in (*call.args, call.kwargs.get("generator")) if type(value) is torch.Generator]


def cuda_device(call: Call, tensors: list[Tensor]) -> torch.device | None:
    device = call.kwargs.get("device")
    if isinstance(device, torch.device) and device.type == "cuda":
        return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
    for tensor in tensors:
        if tensor.is_cuda:
            return tensor.device
    return None


class WarmupObserver(Watcher):
    """Changes nothing, and notes what a capture has to have ready."""

    def __init__(self, recorder: Recorder, profile: Profile) -> None:
        super().__init__(recorder, profile)
        self.device = torch.device("cpu")
        self.devices: set[torch.device] = set()
        self.generators: list[torch.Generator] = []
        self.draw_log = DrawLog()
        self.upload_nbytes = 0
        self.reads_on_host = False
        self.certain: set[Stack] = set()  # of the obstacles that no capture could get past
        self.cpu_reads = Obstacles()  # obstacles only if the whole call is on the CPU
        self._recorded_streams: list[tuple[int, bool, Obstacle]] = []  # a storage, whether the call made it
        self.inner_steps: list[range] = []  # inside ops that a capture records whole
        self.allow_fast_path(self.device)

    def judge_streams(self, returned: set[int]) -> None:
        """`record_stream` is for the allocator. A graph has no need of it only for memory that is the graph's own."""
        for number, is_born, obstacle in self._recorded_streams:
            if number in returned or not is_born:
                self.profile.note_too_late(obstacle)

    def _note_stream(self, tensor: Tensor, stream: torch.Stream) -> None:
        storage = tensor.untyped_storage()
        is_born, first = self.recorder.is_born(storage), self.profile.balance.first_stream()
        is_current = stream.stream_id == (first or torch.cuda.current_stream()).stream_id
        # A stream that the call works on is joined before it ends, and a new tensor needs none for the caller's.
        if not is_born if is_current else first is None:
            obstacle = Obstacle("it calls `record_stream` on a tensor that outlives the call", MOVE_OUT)
            self._recorded_streams.append((serial(storage), is_born, obstacle))

    @staticmethod
    def wants(op: Any) -> bool:
        return rules.has_rule(op) or str(op) in (*_WHOLE_LAYERS, cudnn.RNN, _RECORD_STREAM)

    may_want = staticmethod(may_multiply)

    def admits(self, op: Any, args: tuple[Any, ...]) -> bool:
        return self.workspaces.is_noted(self.device)

    def run(self, call: Call) -> Any:
        self.note(call)
        if call.name == _RECORD_STREAM and call.args[0].is_cuda:
            self._note_stream(*call.args)
        if call.touches_bytes:
            tensors = tensors_in((call.args, call.kwargs) if call.kwargs else call.args)
            self._note_obstacle(call, device := cuda_device(call, tensors))
            if device is not None:
                self._note_cuda(call, tensors, device)
            op = call.function
            self.look_inside(call)
            if (device is None and call.function is not op) or call.name in _WHOLE_LAYERS:
                call.function = functools.partial(self._run_whole, call.function)
            return self.draw_log.run(call, device or CPU, super().run)
        return super().run(call)

    def _run_whole(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        start, was_inside, self.is_in_whole_op = next_step(), self.is_in_whole_op, True
        try:
            return function(*args, **kwargs)
        finally:
            self.is_in_whole_op = was_inside
            self.inner_steps.append(range(start, next_step()))

    def _note_obstacle(self, call: Call, device: torch.device | None) -> None:
        """What a capture would stop at. It can only show the first."""
        try:
            if schemas.reads_to_host(call.function):
                if (check := check_under_way()) is None or check.is_users:
                    is_obstacle = device is not None or rules.in_optimizer(sys._getframe())  # it counts on the host
                    read = rules.host_read()
                    (self.profile.obstacles if is_obstacle else self.cpu_reads).add(read)
                    if device is not None and check is None:
                        self._note_certain(read)
                return
            rules.check_shape(call)
            if device is not None:
                rules.check_cuda(call, device)
                rules.check_copy_to_host(call)
        except Obstacle as obstacle:
            self.profile.obstacles.add(obstacle.bare())
            self._note_certain(obstacle)

    def _note_certain(self, obstacle: Obstacle) -> None:
        """A library that has asked whether the stream is capturing may take another way when it is."""
        if not ("asks" in self.profile.seen and obstacle.site is not None and is_installed(obstacle.site.file)):
            self.certain.add(obstacle.stack)

    def _note_cuda(self, call: Call, tensors: list[Tensor], device: torch.device) -> None:
        self.device = device
        self.allow_fast_path(device)
        self.devices.add(device)
        self.workspaces.note(call, device)
        for tensor in tensors:
            if tensor.is_cuda:
                self.devices.add(tensor.device)
            elif tensor.is_cpu and tensor.layout is torch.strided:
                self.upload_nbytes += aligned(tensor.nbytes)
        self.reads_on_host = self.reads_on_host or schemas.reads_to_host(call.function)
        if call.kwargs.get("generator") is not None:
            self.generators.append(call.kwargs["generator"])
        if call.name in _WHOLE_LAYERS and not any(tensor.is_nested for tensor in tensors):
            call.function = functools.partial(self._run_inside, call.function)

    def _run_inside(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        return self._inside(call_kernel, op, "cuda", args, kwargs)
