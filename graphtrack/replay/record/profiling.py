"""Watches the Python side of a call, which the dispatcher does not see: which code runs, and what it calls."""

import contextlib
import contextvars
import os
import random
import sys
import threading
from collections.abc import Callable, Container
from types import CodeType, FrameType, ModuleType, NoneType, TracebackType
from typing import Any

import torch

from graphtrack import memory, triton_kernels
from graphtrack.compat import dynamo, profile_hook
from graphtrack.compat.dispatcher import never_compiled
from graphtrack.observe import recorder
from graphtrack.observe.sites import PACKAGE, is_library
from graphtrack.observe.source import GENERATED
from graphtrack.replay import interrupts
from graphtrack.replay.eager_mark import MARKED
from graphtrack.replay.obstacle import MOVE_OUT, ON_DEVICE, Obstacle, Obstacles, Stack, stack_of
from graphtrack.replay.record import collecting, effects, process_state, purity, rules
from graphtrack.replay.record.balance import Balance
from graphtrack.replay.record.purity import Purity
from graphtrack.replay.runtime.cuda import Streams
from graphtrack.replay.state.hints import Hints
from graphtrack.replay.state.mentions import Mentions
from graphtrack.replay.state.slots import Slot

_WAITS = {"_cuda_synchronize", "_accelerator_synchronizeDevice", "_cuda_emptyCache", "_accelerator_emptyCache"}
# Methods of a storage that use its bytes, or give it other memory, with no op.
_SHARING = {"_share_fd_cpu_", "_share_filename_cpu_"}
_UNSEEN = {"_byteswap", "_set_from_file", "_write_file", "_swap_data_ptr_", "_resize_with_addr_"}

# Beneath these files nothing is the call's own doing.
_OWN_MEMORY = tuple(folder + os.sep for package in (memory, triton_kernels) for folder in package.__path__)
_BOOKKEEPING = ("<frozen importlib", *(f"{os.sep}{name}" for name in ("logging/", "warnings.py", "linecache.py")))
_COMPILERS = ("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py")
_PRIMING = Streams.prime_workspaces.__code__
_LANDMARKS = {
    (_PRIMING.co_filename, _PRIMING.co_name): "bookkeeping",
    ("torch/cuda/__init__.py", "_lazy_init"): "bookkeeping",  # it carries out an earlier `manual_seed`
    (MARKED.co_filename, MARKED.co_name): "marked",
    ("torch/autograd/__init__.py", "backward"): "backward",
    ("torch/autograd/__init__.py", "grad"): "grad",
    ("torch/_dynamo/eval_frame.py", "compile_wrapper"): "traced",
    ("torch/cuda/graphs.py", "is_current_stream_capturing"): "asks",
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
        self, hints: Hints, slots: list[Slot], *, capturing: bool = False, host: bool = False,
        events: Container[int] = (),
        on_resize: Callable[[torch.UntypedStorage], None] = lambda storage: None,
    ) -> None:  # fmt: skip
        """`events` are the `id`s of the CUDA events that were there before the call. `on_resize` may raise too."""
        self.names, self.in_part = hints.names, hints.subject.is_part
        self.obstacles, self.backwards = Obstacles(), set[Stack]()  # of a warm-up
        self.doubts: list[Obstacle] = []  # those of them that a capture would not stop at in time
        self.grad_inputs: set[int] | None = set()  # the ids of those of `autograd.grad`, or None if they may be any
        self.first_calls: dict[CodeType, Stack] = {}
        self.seen: set[str] = (
            set()
        )  # landmarks, and "extension", "pointers", "numpy", "rewinds", "checkpoints", "hooks"
        self.obstacle: Obstacle | None = None
        self._events, self._on_resize = events, on_resize
        self.on_pointer: Callable[[torch.Tensor], None] = lambda tensor: None
        self._capturing = capturing
        self._host = host
        self._codes: dict[int, tuple[CodeType, str | None]] = {}  # with their roles. This and the next go by `id`.
        self._plain: set[int] = set()  # the code that has no role
        self._reflective: dict[int, Mentions] = {}
        self._pure: dict[int, object] = {}  # C functions that are of no concern, whoever calls them
        self._beneath: FrameType | None = None
        self._slots, self._cleanup = slots, contextlib.ExitStack()
        self._late: list[Obstacle] = []  # they count if the call returns
        self._saved_random_at: tuple[int, int] | None = None  # a frame and its offset
        self._thread, self._handlers = threading.get_ident(), set() if capturing else interrupts.handler_codes()

    def __enter__(self) -> "Profile":
        self.balance = Balance(self.names, self._slots, undoes=self._capturing)
        self._effects = effects.Effects(self.names, self.balance, self._refuse_effect)
        process_state.read_without_call(self.names.readings, self._slots, self.names.own)
        self._cleanup.enter_context(self._effects.watching_holders(self._slots))
        self._restore = profile_hook.restorer()
        self._cleanup.enter_context(collecting.noting())
        profile_hook.install(self.hook)
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._beneath = sys._getframe()
        if (present := sys.getprofile()) is None or present == self.hook:  # else the call has started a profiler
            self._restore()
        self._beneath, self._slots = None, []
        self._cleanup.close()
        if present != self.hook:
            self._late.append(Obstacle("it replaces the profile hook, which shows what it calls", MOVE_OUT))
        self._late += [*self.balance.settle(), *self._effects.unfinalized()]
        del self._effects
        for obstacle in self._late if kind is None else ():
            self.note_too_late(obstacle)

    def note_too_late(self, obstacle: Obstacle) -> None:
        """Of an obstacle that shows only once it has been passed."""
        if self._capturing:
            self.obstacle = self.obstacle or obstacle
        else:
            self.obstacles.setdefault(obstacle.stack, obstacle)
            self.doubts.append(obstacle)

    def note_error(self, name: str, error: Exception) -> None:
        """An op has raised. If the call returns, it has caught that, and has taken a path that another might not."""
        if not self._late:
            cause = f"it catches the {type(error).__name__} of `{name}`, and so its path depends on that op's failing"
            is_full = self._capturing and isinstance(error, torch.OutOfMemoryError)
            remedy = "Put the `try` around the call of the wrapper."
            self._late.append(Obstacle(cause, remedy, retry=self._capturing, out_of_memory=is_full))

    @never_compiled
    def hook(self, frame: FrameType, event: str, callee: Any) -> None:
        if event == "c_return" or (_COLLECTING and self._thread in _COLLECTING):
            return
        if self._beneath is not None:
            if frame is self._beneath and event == "return":
                self._beneath = None
        elif event == "call":
            if (key := id(frame.f_code)) in self._plain:
                return
            if key == _NOTE_DEATH:
                self._beneath = frame
            elif (role := (self._codes.get(key) or self._meet(frame))[1]) is not None:
                self._enter(frame, role)
        elif event == "return":
            if (key := id(frame.f_code)) in self._reflective:
                self.names.resolve_reflection(frame, self._reflective[key])
        elif event == "c_call" and id(callee) not in self._pure:
            if id(callee) in _REFLECTION and (mentions := self._reflective.get(id(frame.f_code))):
                self.names.resolve_reflection(frame, mentions)
            self._judge(frame, callee)

    def _meet(self, frame: FrameType) -> tuple[CodeType, str | None]:
        code = frame.f_code
        if self._handlers and code in self._handlers and interrupts.has_interrupted(frame):
            return code, "bookkeeping"  # what it does is not the call's doing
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
            if (mentions := self.names.add(code, frame.f_globals)).needs_frame:
                self._reflective[id(code)] = mentions
            if self.names.traced:
                self.names.add_traced(dynamo.guarded_names(code), frame.f_globals)
        if code.co_name in ("__init__", "__del__") and role is None and effects.is_own_method(frame):
            role = "makes" if code.co_name == "__init__" else "finalizes"
        if not is_library(file):
            self._effects.check_mentions(frame)
        elif role in (None, "bookkeeping") and (not file.startswith("<") or file.startswith("<frozen")):
            verdict = purity.of_name(effects.name_of(frame))
            role = {Purity.FORWARDS: None, Purity.READS: "reads", Purity.EFFECT: "effect"}.get(verdict, role)
            role = "logs" if role == "effect" and any(part in file for part in _BOOKKEEPING) else role
        self._codes[id(code)] = code, role
        if role is None:
            self._plain.add(id(code))
        return code, role

    def _enter(self, frame: FrameType, role: str) -> None:
        if role == "effect" and self.names.traced and self._is_dynamos_own(frame):
            role = "bookkeeping"
        self.seen.add(role)
        if role in ("bookkeeping", "compiles", "launches", "prints", "marked", "logs", "reads"):
            self._beneath = frame
        if role in ("backward", "grad") and not self._capturing:
            self.backwards.add(stack_of(frame))
        if role == "marked":
            name = getattr(frame.f_locals["function"], "__name__", "a callee")
            self._refuse(f"`{name}` is marked with `graphtrack.eager`", "Allow `split=True`.", is_mark=True)
        elif role in ("logs", "effect", "reads"):
            self._effects.enter(frame, Purity.READS if role == "reads" else Purity.EFFECT)
        elif role == "grad" and self.grad_inputs is not None:
            inputs = given if isinstance(given := frame.f_locals["inputs"], list | tuple) else [given]
            is_plain = all(isinstance(each, torch.Tensor) for each in inputs)  # an iterator must not be used up
            self.grad_inputs = self.grad_inputs | set(map(id, inputs)) if is_plain else None
        elif role in ("makes", "finalizes"):
            self._enter_lifetime(frame, role)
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

    def _enter_lifetime(self, frame: FrameType, role: str) -> None:
        if role == "makes" and effects.initializes_again(frame):
            self.names.add_stores(frame.f_code)
        if role == "makes" and not self._effects.note_made(frame):
            return
        if not self._capturing:  # a split call holds a part's variables to its end, so these statements run for real
            cause = f"it {role} an object that has a `__del__`"
            self.obstacles.add(Obstacle(cause, MOVE_OUT, stack=stack_of(frame)[:-1]))

    def _is_dynamos_own(self, frame: FrameType) -> bool:
        """From C, Dynamo saves the state of `random` before it compiles a frame, and puts that back afterwards."""
        if (caller := frame.f_back) is None or frame.f_code.co_name in caller.f_code.co_names:
            return False
        if frame.f_code is random.Random.getstate.__code__:
            self._saved_random_at = id(caller), caller.f_lasti
            return True
        return frame.f_code is random.Random.setstate.__code__ and self._saved_random_at == (id(caller), caller.f_lasti)

    def _judge(self, frame: FrameType, callee: Any) -> None:
        owner, name = getattr(callee, "__self__", None), getattr(callee, "__name__", "")
        kind = type(owner)
        if name in ("format", "format_map") and isinstance(owner, str):
            self.names.add_template(owner)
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
                if name == "set_state" and self.seen.isdisjoint(("rewinds", "checkpoints")):  # it has saved none
                    self._refuse("it sets a random generator's state", "Set it before the call.")
                self.seen.add("checkpoints" if rules.in_checkpoint(frame) else "rewinds")
            elif name in ("initial_seed", "get_offset") and effects.own_caller(frame):
                self._effects.refuse_call(f"Generator.{name}")
        elif name in _WAITS or (name in ("synchronize", "query") and issubclass(kind, torch.Stream | torch.Event)):
            self._refuse("it waits for the device", MOVE_OUT)
        elif name in ("record", "wait") and id(owner) in self._events:
            self._refuse("it records or waits for an event from outside the call", "Do that before or after the call.")
        elif name in ("_pack_padded_sequence", "_pad_packed_sequence") and self._host:
            self._refuse("packing sequences gives a shape that depends on the data", MOVE_OUT)
        elif issubclass(kind, random.Random):
            self._effects.refuse_call(f"random.{name}")
        elif name in ("register_hook", "register_prehook"):
            self.seen.add("hooks")
        elif kind is contextvars.ContextVar:
            if name != "get":
                self.balance.note_place(owner, frame)
        elif (module := getattr(callee, "__module__", None)) in ("torch", "torch._C"):
            if name == "_cuda_getCurrentBlasHandle":
                self.seen.add("extension")
            if not effects.concerns_settings(name):
                self._note_pure(callee)
            elif name in vars(torch._C) or name in vars(torch):  # Python 3.14 also shows methods of its classes
                self._effects.call_torch(frame, name)
        elif module != "builtins" or name in _IMPURE_BUILTINS:
            self._judge_function(frame, callee, purity.name_of_builtin(callee))
        else:
            self._note_pure(callee)

    def _note_pure(self, callee: Any) -> None:
        """A method is made anew for each call, and would keep its object alive."""
        kind = type(getattr(callee, "__self__", None))
        if (kind in (NoneType, ModuleType) or kind.__name__.startswith("pybind11")) and id(callee) not in _REFLECTION:
            self._pure[id(callee)] = callee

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

    def _judge_function(self, frame: FrameType, callee: Any, name: str) -> None:
        verdict, is_own = purity.of_name(name), not is_library(frame.f_code.co_filename)
        if verdict is Purity.STATEFUL and type(owner := callee.__self__) is not ModuleType:
            verdict = Purity.EFFECT if any(slot.value is owner for slot in self._slots) else Purity.PURE
        if is_own and name.startswith("numpy."):
            self.seen.add("numpy")
        elif verdict is Purity.PURE and not name.startswith("numpy."):
            self._note_pure(callee)
        if verdict is Purity.EXTENSION:
            self.seen.add("extension")  # it may call cuBLAS with no op
            self.seen.update(["pointers"] if is_own else [])  # and launch kernels on any tensor that it is given
        if verdict in (Purity.EXTENSION, Purity.HARMLESS):
            # A function that is split has effects, and this may be one. Running its statement for real costs little.
            if is_own and (self.in_part or not self._capturing):
                self._refuse(f"it calls `{name}`, which a replay would not", MOVE_OUT)
        elif verdict in (Purity.EFFECT, Purity.READS) and effects.own_caller(frame):
            if callee.__name__ == "__exit__":  # a lock's `__enter__` has no event, and it must not stay locked
                self.note_too_late(Obstacle(f"it holds a `{name.rpartition('.')[0]}` in a `with`", MOVE_OUT))
            else:
                self._effects.call(callee, name, verdict)

    def _refuse_effect(self, obstacle: Obstacle) -> None:
        if self._capturing:
            self.obstacle = self.obstacle or obstacle
            raise self.obstacle.bare()
        if not obstacle.retry:
            self.obstacles.add(obstacle)
        # A `finally` or an `__exit__` would run as the failed capture unwinds, and again in the real call.
        if any(code.co_exceptiontable and not is_library(code.co_filename) for code, _ in obstacle.stack):
            self.doubts.append(obstacle)

    def _refuse(self, cause: str, remedy: str, *, retry: bool = False, is_mark: bool = False) -> None:
        if self._capturing:
            self.obstacle = self.obstacle or Obstacle(cause, remedy, retry=retry, is_mark=is_mark)
            raise self.obstacle.bare()
        if not retry:
            self.obstacles.add(Obstacle(cause, remedy, is_mark=is_mark))


_COLLECTING = collecting.threads
_NOTE_DEATH = id(recorder.note_death.__code__)
_REFLECTION = frozenset(map(id, (getattr, hasattr, setattr, delattr, vars, globals)))
_CONTAINERS = frozenset((dict, list, tuple, str, set, frozenset))
_IMPURE_BUILTINS = {name.removeprefix("builtins.") for name in purity.TABLE if name.startswith("builtins.")}
