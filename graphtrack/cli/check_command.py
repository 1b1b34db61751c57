"""`graphtrack check`"""

from dataclasses import dataclass
from pathlib import Path

import click

from graphtrack.cli import parameters
from graphtrack.errors import GraphtrackError
from graphtrack.liveness import Liveness, usage
from graphtrack.liveness.records import Hazard
from graphtrack.liveness.text import format_nbytes, plural, printable
from graphtrack.report.terminal import print_hazard, say
from graphtrack.report.words import describe_no_graphs, describe_pin, graph_count


@dataclass(frozen=True, slots=True)
class Verdict:
    dump: str
    storage_count: int
    peak_nbytes: int
    pinned_nbytes: int
    hazards: list[Hazard]
    failures: list[str]
    graph_count: int
    note: str | None  # of a run with no graphs


@click.command("check")
@click.argument("dumps", metavar="DUMP...", type=parameters.DUMP, nargs=-1, required=True)
@click.option("--max-bytes", type=parameters.size, help="Fail if more than this is alive at once.")
@click.option("--max-pinned", type=parameters.size, help="Fail if 0-sized or tiny views pin more than this.")
@click.option("--device", help="Count only this device's bytes.  [default: all devices together]")
@parameters.as_json
@parameters.size_limit
def command(
    dumps: tuple[Path, ...],
    max_bytes: int | None,
    max_pinned: int | None,
    device: str | None,
    as_json: bool,
    size_limit: int,
) -> None:
    """Exit with 1 if a dump has a hazard, or is past a memory limit.

    \b
    Examples:
      graphtrack check run.json
      graphtrack check rank*.json --max-bytes '1.5 GiB'
      graphtrack check run.json --device cuda:0 --max-pinned 1MiB
    """
    verdicts = [_judge(path, parameters.read(path, size_limit), device, max_bytes, max_pinned) for path in dumps]
    failed = any(verdict.failures for verdict in verdicts)
    if as_json:
        parameters.print_json({"passed": not failed, "dumps": verdicts})
    else:
        for verdict in verdicts:
            _print(verdict)
    click.get_current_context().exit(1 if failed else 0)


def _judge(
    path: Path, liveness: Liveness, device: str | None, max_bytes: int | None, max_pinned: int | None
) -> Verdict:
    # A misspelt device would have a peak of 0, and pass every limit.
    if device is not None and device not in (devices := sorted({storage.device for storage in liveness.storages})):
        raise GraphtrackError(printable(f"{path} has no storage on {device!r}; its devices are {devices}"))
    with parameters.working("Adding up"):
        peak = liveness.peak(device).nbytes
        pins = [pin for pin in liveness.pins() if device in (None, pin.storage.device)]
        pinned = usage.live_nbytes(pin.storage for pin in pins)
    failures = [plural(len(liveness.hazards), "hazard")] if liveness.hazards else []
    if max_bytes is not None and peak > max_bytes:
        failures.append(f"the peak of {_past(peak, max_bytes)}")
    if max_pinned is not None and pinned > max_pinned:
        failures.append(f"the pinned {_past(pinned, max_pinned)} ({describe_pin(pins[0])})")
    graphs = graph_count(liveness.recording.captures), describe_no_graphs(liveness.recording.captures)
    return Verdict(str(path), len(liveness.storages), peak, pinned, liveness.hazards, failures, *graphs)


def _past(nbytes: int, limit: int) -> str:
    return f"{format_nbytes(nbytes)} is {format_nbytes(nbytes - limit)} past the limit of {format_nbytes(limit)}"


def _print(verdict: Verdict) -> None:
    console = parameters.console()
    if verdict.failures:
        say(console, f"{printable(verdict.dump)}: FAILED: {'; '.join(verdict.failures)}", "red")
    else:
        counts = f"{plural(verdict.graph_count, 'graph')}, {plural(verdict.storage_count, 'storage')}"
        facts = f"{counts}, no hazards, peak {format_nbytes(verdict.peak_nbytes)}"
        say(console, f"{printable(verdict.dump)}: ok: {facts}", "yellow" if verdict.note else "green")
    if verdict.note:
        say(console, f"  {verdict.note}", "yellow")
    for hazard in verdict.hazards:
        print_hazard(console, hazard)
