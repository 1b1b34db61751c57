"""Watches the Python side of a call, which the dispatcher does not see: which code runs, and what it calls."""

import gc
import os
import random
import sys
import threading
from collections.abc import Callable, Container
from types import CodeType, FrameType, TracebackType
from typing import Any

import torch

from graphtrack import memory, triton_kernels
from graphtrack.compat.dispatcher import never_compiled
from graphtrack.observe.sites import PACKAGE, is_library
from graphtrack.observe.source import GENERATED
from graphtrack.replay.eager_mark import MARKED
from graphtrack.replay.obstacle import DRAW_OUTSIDE, MOVE_OUT, ON_DEVICE, Obstacle, Obstacles, Stack, stack_of
from graphtrack.replay.record import rules
from graphtrack.replay.runtime.cuda import Streams
from graphtrack.replay.state.hints import Hints
from graphtrack.replay.state.mentions import Mentions

_WAITS = {"_cuda_synchronize", "_accelerator_synchronizeDevice", "_cuda_emptyCache", "_accelerator_emptyCache"}
# Methods of a storage that use its bytes, or give it other memory, with no op.
_SHARING = {"_share_fd_cpu_", "_share_filename_cpu_"}
_UNSEEN = {"_byteswap", "_set_from_file", "_write_file", "_swap_data_ptr_", "_resize_with_addr_"}
_EFFECTS = {
    "logging",
    "warnings",
    "_warnings",
    "io",
    "_io",
    "posix",
    "gc",
    "queue",
    "_queue",
    "threading",
    "subprocess",
}
_EFFECTS |= {"socket", "_socket", "tempfile", "shutil", "uuid", "secrets", "_csv", "sqlite3", "multiprocessing"}
_KNOWN_MODULES = {"torch", "numpy", "triton", *sys.stdlib_module_names}

# Beneath these files nothing is the call's own doing.
_OWN_MEMORY = tuple(folder + os.sep for package in (memory, triton_kernels) for folder in package.__path__)
_BOOKKEEPING = ("<frozen importlib", *(f"{os.sep}{name}" for name in ("logging/", "warnings.py", "linecache.py")))
_COMPILERS = ("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py")
_PRIMING = Streams.prime_workspaces.__code__
_LANDMARKS = {
    (_PRIMING.co_filename, _PRIMING.co_name): "bookkeeping",
    (MARKED.co_filename, MARKED.co_name): "marked",
    ("torch/autograd/__init__.py", "backward"): "backward",
    ("torch/autograd/__init__.py", "grad"): "grad",
    ("torch/_dynamo/eval_frame.py", "compile_wrapper"): "traced",
    ("torch/_tensor_str.py", "_str"): "prints",
    ("torch/_tensor.py", "__dlpack__"): "exports",
    ("torch/serialization.py", "save"): "saves",
    ("torch/storage.py", "__deepcopy__"): "deepcopy",
    ("torch/_tensor.py", "register_hook"): "hooks",
    ("torch/nn/parallel/distributed.py", "forward"): "ddp",
    ("triton/runtime/autotuner.py", "_bench"): "compiles",
    ("triton/runtime/jit.py", "run"): "launches",
    ("torch/_inductor/runtime/triton_heuristics.py", "run"): "launches",
}


class Profile:
    """A `sys.setprofile` hook. While capturing, it raises `Obstacle` before a call that a replay would leave out."""

    def __init__(
        self, hints: Hints, *, capturing: bool = False, host: bool = False, events: Container[int] = (),
        on_resize: Callable[[torch.UntypedStorage], None] = lambda storage: None,
    ) -> None:  # fmt: skip
        """`events` are the `id`s of the CUDA events that were there before the call. `on_resize` may raise too."""
        self.names, self.in_part = hints.names, hints.subject.is_part
        self.obstacles, self.backwards = Obstacles(), set[Stack]()  # of a warm-up
        self.grad_inputs: set[int] | None = set()  # the ids of those of `autograd.grad`, or None if they may be any
        self.first_calls: dict[CodeType, Stack] = {}
        self.seen: set[str] = set()  # landmarks, and "extension", "pointers", "numpy", "rewinds", "hooks"
        self.obstacle: Obstacle | None = None
        self._events, self._on_resize = events, on_resize
        self.on_pointer: Callable[[torch.Tensor], None] = lambda tensor: None
        self._capturing = capturing
        self._host = host
        self._codes: dict[int, tuple[Any, str | None, Mentions | None]] = {}
        self._beneath: FrameType | None = None
        self._previous: Any = None
        self._thread = threading.get_ident()
        self._collecting = False

    def __enter__(self) -> "Profile":
        self._previous = sys.getprofile()
        gc.callbacks.insert(0, self._pause)
        gc.callbacks.append(self._resume)
        sys.setprofile(self.hook)
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        sys.setprofile(None)
        gc.callbacks.remove(self._pause)
        gc.callbacks.remove(self._resume)
        self._beneath = None
        if hasattr(self._previous, "enable"):  # cProfile's hook is not a Python callable
            self._previous.enable()
        else:
            sys.setprofile(self._previous)

    @never_compiled
    def _pause(self, phase: str, info: object) -> None:
        """The collector's callbacks and finalizers can run at any line, and are not the call's."""
        if phase == "start" and threading.get_ident() == self._thread:
            self._collecting = True

    @never_compiled
    def _resume(self, phase: str, info: object) -> None:
        if phase == "stop":
            self._collecting = False

    @never_compiled
    def hook(self, frame: FrameType, event: str, callee: Any) -> None:
        if event == "c_return" or self._collecting:
            return
        if self._beneath is not None:
            if frame is self._beneath and event == "return":
                self._beneath = None
        elif event == "call":
            _, role, _ = self._codes.get(id(frame.f_code)) or self._meet(frame)
            if role is not None:
                self._enter(frame, role)
        elif event == "c_call" or event == "return":
            _, _, reflective = self._codes.get(id(frame.f_code), _NOTHING)
            if reflective is not None and (event == "return" or callee in _REFLECTION):
                self.names.resolve_reflection(frame, reflective)
            if event == "c_call":
                self._judge(frame, callee)

    def _meet(self, frame: FrameType) -> tuple[Any, str | None, Mentions | None]:
        code, mentions = frame.f_code, None
        file = code.co_filename
        role = next(
            (role for (end, name), role in _LANDMARKS.items() if name == code.co_name and file.endswith(end)), None
        )
        if file.endswith(_COMPILERS):
            role = "compiles"
        elif is_library(file) and any(part in file for part in _BOOKKEEPING + _OWN_MEMORY):
            role = "bookkeeping"
        elif not file.startswith((PACKAGE, GENERATED)):
            if not self._capturing and ((stack := stack_of(frame)) and role is None):
                self.first_calls[code] = stack[:-1]
            mentions = self.names.add(code, frame.f_globals)
            if not (mentions.naming_variables or mentions.reflected):
                mentions = None
        if is_library(file) and str(frame.f_globals.get("__name__")).partition(".")[0] in _EFFECTS:
            role = "logs" if role == "bookkeeping" else "effect"
        self._codes[id(code)] = code, role, mentions
        return code, role, mentions

    def _enter(self, frame: FrameType, role: str) -> None:
        self.seen.add(role)
        if role in ("bookkeeping", "compiles", "launches", "prints", "marked", "logs"):
            self._beneath = frame
        if role in ("backward", "grad") and not self._capturing:
            self.backwards.add(stack_of(frame))
        if role == "marked":
            name = getattr(frame.f_locals["function"], "__name__", "a callee")
            self._refuse(f"`{name}` is marked with `graphtrack.eager`", "Allow `split=True`.", is_mark=True)
        elif role in ("logs", "effect") and frame.f_back and not is_library(frame.f_back.f_code.co_filename):
            self._refuse_in_part(f"{frame.f_globals['__name__']}.{frame.f_code.co_qualname}")
        elif role == "grad" and self.grad_inputs is not None:
            inputs = given if isinstance(given := frame.f_locals["inputs"], list | tuple) else [given]
            is_plain = all(isinstance(each, torch.Tensor) for each in inputs)  # an iterator must not be used up
            self.grad_inputs = self.grad_inputs | set(map(id, inputs)) if is_plain else None
        elif role == "traced":
            self.names.traced = True
        elif role == "prints":
            self._refuse("it formats a tensor, which reads it on the host", ON_DEVICE)
        elif role == "exports" and frame.f_locals["self"].is_cpu and not rules.is_inside_op():
            self._refuse("it hands a CPU tensor to other code through DLPack", "Make that code a custom op.")
        elif role == "saves":
            self._refuse("it calls `torch.save`, which a replay would not", MOVE_OUT)
        elif role == "deepcopy" and frame.f_locals["self"].nbytes():
            self._refuse("`copy.deepcopy` allocates a tensor with no op", "Use `.detach().clone()`.")
        elif role == "ddp":
            self._refuse("it calls DistributedDataParallel", "Wrap the inner module, and put DDP around the wrapper.")
        elif role == "compiles" and frame.f_code.co_name in ("_compile", "compile_fx_inner", "_bench"):
            self._refuse("a callee compiles again during the capture", "Make its guards hold.", retry=True)

    def _judge(self, frame: FrameType, callee: Any) -> None:
        owner, name = getattr(callee, "__self__", None), getattr(callee, "__name__", "")
        kind = type(owner)
        if kind in _CONTAINERS:
            return
        if issubclass(kind, torch.Tensor):
            self._judge_tensor_method(frame, owner, name)
        elif kind is torch.UntypedStorage:
            self._judge_storage_method(owner, name)
        elif kind is torch.Generator:
            if name in ("manual_seed", "seed"):
                self._refuse("it seeds a random generator", "Seed it before the call.")
            elif name in ("get_state", "set_state", "set_offset"):
                self.seen.add("rewinds")
        elif name in _WAITS or (name in ("synchronize", "query") and issubclass(kind, torch.Stream | torch.Event)):
            self._refuse("it waits for the device", MOVE_OUT)
        elif name in ("record", "wait") and id(owner) in self._events:
            self._refuse("it records or waits for an event from outside the call", "Do that before or after the call.")
        elif name in ("_pack_padded_sequence", "_pad_packed_sequence") and self._host:
            self._refuse("packing sequences gives a shape that depends on the data", MOVE_OUT)
        elif issubclass(kind, random.Random) and name not in ("getstate", "setstate"):
            self._refuse("it draws from Python's `random`", DRAW_OUTSIDE)
        elif name in ("register_hook", "register_prehook"):
            self.seen.add("hooks")
        else:
            module = getattr(callee, "__module__", None) or kind.__module__
            is_extension = module.partition(".")[0] not in _KNOWN_MODULES and not isinstance(owner, _CONTAINER_TYPES)
            if is_extension or name == "_cuda_getCurrentBlasHandle":
                self.seen.add("extension")  # it may call cuBLAS with no op
            if not is_library(frame.f_code.co_filename):
                self._judge_function(name, module, is_extension)

    def _judge_tensor_method(self, frame: FrameType, tensor: Any, name: str) -> None:
        if name in ("tolist", "numpy", "apply_", "map_", "map2_"):
            self._refuse(f"`.{name}()` reads a tensor on the host", ON_DEVICE)
        elif name == "retain_grad":
            self.seen.add("hooks")
        elif name == "data_ptr" and (
            not is_library(frame.f_code.co_filename) or frame.f_code.co_name == "__cuda_array_interface__"
        ):
            self.seen.add("pointers")
            self.on_pointer(tensor)
            if self._host:
                self._refuse("it takes `.data_ptr()`, and on the CPU only torch's ops can be recorded", MOVE_OUT)

    def _judge_storage_method(self, storage: Any, name: str) -> None:
        if name in _SHARING and not storage.is_shared():
            self._refuse("it moves a tensor to shared memory", "Call `share_memory_()` outside the function.")
        elif name in _UNSEEN:
            self._refuse(f"it calls a storage's `{name}`, which a replay would not", MOVE_OUT)
        elif name == "resize_":
            try:
                self._on_resize(storage)
            except Obstacle as obstacle:
                self._refuse(obstacle.cause, obstacle.remedy)

    def _judge_function(self, name: str, module: str, is_extension: bool) -> None:
        package = module.partition(".")[0]
        if package == "time" or (package == "datetime" and name in ("now", "utcnow", "today")):
            self._refuse(f"it calls `{module}.{name}`, which a replay would not", MOVE_OUT)
        elif name in ("print", "open", "input") and package in ("builtins", "io", "_io"):
            self._refuse(f"it calls `{name}`, which a replay would not", MOVE_OUT)
        elif package == "numpy":
            self.seen.add("numpy")
        elif is_extension:
            self.seen.add("pointers")  # it may launch kernels on any tensor that it is given
        if is_extension or (package in _EFFECTS and name != "fspath"):
            self._refuse_in_part(f"{module}.{name}")

    def _refuse_in_part(self, callee: str) -> None:
        """A function that is split has effects, and this may be one. Running its statement for real costs little."""
        if self.in_part or not self._capturing:
            self._refuse(f"it calls `{callee}`, which a replay would not", MOVE_OUT)

    def _refuse(self, cause: str, remedy: str, *, retry: bool = False, is_mark: bool = False) -> None:
        if self._capturing:
            self.obstacle = self.obstacle or Obstacle(cause, remedy, retry=retry, is_mark=is_mark)
            raise self.obstacle.bare()
        if not retry:
            self.obstacles.add(Obstacle(cause, remedy, is_mark=is_mark))


_NOTHING = (None, None, None)
_REFLECTION = (getattr, hasattr, setattr, delattr, vars)
_CONTAINER_TYPES = (dict, list, tuple, str, set, frozenset, type)
_CONTAINERS = frozenset(_CONTAINER_TYPES[:-1])
