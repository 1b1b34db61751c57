"""`graphtrack demo`"""

import copy
from pathlib import Path

import click
import torch
from rich.console import Console

from graphtrack.cli import demo_model, parameters
from graphtrack.errors import GraphtrackError
from graphtrack.liveness import Liveness
from graphtrack.liveness.text import format_nbytes, format_view, plural, printable
from graphtrack.replay import capture
from graphtrack.replay.wrapper import Graphed
from graphtrack.report.html import write_page
from graphtrack.report.terminal import heading, say
from graphtrack.report.words import PIN_REMEDY, quote_site

DUMP, PAGE = Path("graphtrack-demo.json"), Path("graphtrack-demo.html")
_TOKENS, _SHOWN = 32, 10


@click.command("demo")
def command() -> None:
    """Graph a small transformer, find the memory that an empty tensor pins, and write a dump and its page.

    It uses a CUDA device if there is one, and downloads nothing. It writes graphtrack-demo.json and
    graphtrack-demo.html in the current folder, over those of an earlier run.
    """
    console = parameters.console()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    _introduce(console, device)
    torch.manual_seed(0)
    eager = demo_model.Transformer().to(device).requires_grad_(False)
    model = capture(copy.deepcopy(eager))  # a copy, so that it cannot lean on eager's KV cache
    _show_decoding(console, eager, model, device)
    liveness = _show_pin(console, model, device)
    _write_files(console, liveness)


def _introduce(console: Console, device: torch.device) -> None:
    if device.type == "cuda":
        say(console, f"Running on {printable(torch.cuda.get_device_name(device))}, with CUDA graphs.")
    else:
        say(console, "Running on the CPU, since there is no CUDA device. Recorded ops stand in for CUDA graphs:")
        say(console, "the rules and the reports are the same as on a GPU.")


def _show_decoding(console: Console, eager: demo_model.Transformer, model: Graphed, device: torch.device) -> None:
    heading(console, f"1. Decode {_TOKENS} tokens with a small transformer, eagerly and under `graphtrack.capture`")
    prompt = torch.arange(1, 9, device=device)
    expected, actual = demo_model.decode(eager, prompt, _TOKENS), demo_model.decode(model, prompt, _TOKENS)
    for label, tokens in ("eager", expected), ("graphed", actual):
        say(console, f"   {label:8} {' '.join(f'{token:4}' for token in tokens[:_SHOWN])} ...")
    if actual != expected:
        raise click.ClickException(f"the graphed tokens differ from eager's, which is a bug:\n{actual}\n{expected}")
    stats = model.stats
    say(console, f"   All {len(actual)} tokens equal eager's.", "green")
    say(
        console,
        f"   {stats.replays} of the {stats.calls} calls replayed a graph. "
        f"The other {stats.eager_calls} were warm-ups: the first call with each shape.",
    )


def _show_pin(console: Console, model: Graphed, device: torch.device) -> Liveness:
    heading(console, "2. Read a long prompt and keep none of its logits. What is still in memory?")
    no_logits = demo_model.fill_cache(model, device)
    liveness = model.liveness()
    say(console, f"   `no_logits` has {plural(no_logits.numel(), 'element')}, but `model.liveness()` finds:")
    for storage in liveness.pinned_by_empty_views():
        say(console, f"   {format_nbytes(storage.nbytes)} is pinned by a 0-sized view.", "yellow")
        say(console, f"     allocated  {quote_site(storage.born_at)}")
        for reason in liveness.why_alive(storage):
            say(console, f"     sliced     {quote_site(reason.view.made_at)}")
            say(console, f"     held by    `{printable(reason.holder.path)}`, a {format_view(reason.view)}")
    say(console, f"   {PIN_REMEDY}")
    return liveness


def _write_files(console: Console, liveness: Liveness) -> None:
    heading(console, "3. Save what was recorded")
    liveness.save(DUMP)
    counts = f"{plural(len(liveness.storages), 'storage')}, {plural(len(liveness.recording.ops), 'op')}"
    say(console, f"   Wrote {DUMP} ({counts}). Try: graphtrack summary {DUMP}")
    try:
        write_page(liveness, PAGE, title=DUMP.name)
    except GraphtrackError as error:
        if not isinstance(error.__cause__, ModuleNotFoundError):
            raise
        say(console, "   To see it as a page, install Bokeh:")
        say(console, f"     pip install 'bokeh>=3.9,<4' && graphtrack html --force {DUMP}")
    else:
        say(console, f"   Wrote {PAGE}, a timeline of every storage. Open it in a browser.")
