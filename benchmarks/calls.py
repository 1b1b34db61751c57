"""Host time for one call. It needs a device whose kernels cost the host nothing."""

import functools
import itertools
import platform

import torch
from torch._dynamo import convert_frame

from benchmarks import models
from benchmarks.peers import TOOLS, interleaved, table
from graphtrack.replay.guards.conditions import guarded


def cycling(function, make_arguments):
    """Calls with arguments at other addresses each time."""
    arguments = itertools.cycle([tuple(make_arguments()) for _ in range(4)])
    call = lambda: function(*next(arguments))  # noqa: E731
    for _ in range(6):
        call()
    call.function, call.arguments = function, arguments
    return call


def inference(build, tools=TOOLS):
    calls = {}
    for name in tools:
        function, make_arguments = build()
        calls[name] = cycling(TOOLS[name](function), make_arguments)
    return calls


def training(device, tools, whole, **sizes):
    calls = {}
    for name in filter(TOOLS.__contains__, tools):
        forget_skipped_frames()
        calls[name] = cycling(*models.mlp_training(device, TOOLS[name], whole=whole, **sizes))
    return calls


def forget_skipped_frames():
    """Give each compiled tool the Dynamo guards that it would have alone in a process.

    Dynamo tries an optimizer's `step` once, marks its state as static, gives up, and skips that frame from then on.
    The tool that came second would have its optimizer's tensors guarded one by one, which adds a tenth to its step.
    """
    frames = torch._C._dynamo.eval_frame
    for code in filter(None, (reference() for reference in convert_frame.input_codes.seen)):
        if not frames._debug_get_cache_entry_list(code):
            frames.reset_code(code)


def parts_of_a_replay(call, **how):
    """Microseconds in the wrapper, the fast check, the other guards, and the rest, as differences of two times."""
    graph = getattr(call.function, "graphtrack", call.function)._dispatcher.last
    state = [guard for guard in graph.plan.guards if guard.kind == "state"]
    nested = graph.run, guarded("guards", graph.plan.guards, True), guarded("state", state, True), lambda *_: None
    calls = {at: (lambda run=run: run(next(call.arguments), {})) for at, run in enumerate(nested)}
    whole, run, guards, fast, nothing = interleaved({"whole": call} | calls, **how).values()
    return whole - run, fast - nothing, guards - fast, run - guards


def run(device, quick):
    if device.type != "cuda":
        return []
    python = f"Python {platform.python_version()}"
    result = table(f"Host microseconds a call, {python}", device, "", *TOOLS, "capture / r-o", "backend / r-o")
    parts = table(f"Those of capture, {python}", device, "", "wrapper", "fast check", "other guards", "the rest")
    layers, compared = 2 if quick else 30, ("reduce-overhead", "capture", "backend")
    rows = {
        f"{parameters} parameters, {inputs} in": (
            False,
            functools.partial(inference, functools.partial(models.stack, device, parameters, inputs)),
        )
        for parameters, inputs in ([(4, 8)] if quick else [(4, 1), (4, 8), (4, 32), (300, 8)])
    }
    rows[f"Llama decode, {layers} layers"] = False, lambda: inference(lambda: models.llama_decode(device, layers))
    rows[f"training step, {layers} layers"] = (
        True,
        lambda: training(device, ("by hand", "tensordict", *compared), True, layers=layers),
    )
    rows["the same, module wrapped"] = True, lambda: training(device, compared, False, layers=layers)
    for label, (gradients, prepare) in rows.items():
        torch.compiler.reset()
        with torch.set_grad_enabled(gradients):
            how = {"rounds": 3 if quick else 150, "repeats": 10 if gradients or quick else 40}
            us = interleaved(calls := prepare(), **how)
            if "by hand" in calls:  # the call is all replay
                parts.add_row(label, *(f"{part:.1f}" for part in parts_of_a_replay(calls["capture"], **how)))
            del calls
        ratios = (f"{us[name] / us['reduce-overhead']:.2f}" for name in ("capture", "backend"))
        result.add_row(label, *(f"{us[name]:.1f}" if name in us else "" for name in TOOLS), *ratios)
    return [result, parts]
