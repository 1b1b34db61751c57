"""Host time for one call. It needs a device whose kernels cost the host nothing."""

import functools
import itertools

import torch
from torch._dynamo import convert_frame

from benchmarks import models
from benchmarks.peers import TOOLS, interleaved, table


def cycling(function, make_arguments):
    """Calls with arguments at other addresses each time."""
    arguments = itertools.cycle([make_arguments() for _ in range(4)])
    call = lambda: function(*next(arguments))  # noqa: E731
    for _ in range(6):
        call()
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


def run(device, quick):
    if device.type != "cuda":
        return []
    result = table("Host microseconds a call", device, "", *TOOLS, "capture / r-o", "backend / r-o")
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
            us = interleaved(prepare(), rounds=3 if quick else 150, repeats=10 if gradients or quick else 40)
        ratios = (f"{us[name] / us['reduce-overhead']:.2f}" for name in ("capture", "backend"))
        result.add_row(label, *(f"{us[name]:.1f}" if name in us else "" for name in TOOLS), *ratios)
    return [result]
