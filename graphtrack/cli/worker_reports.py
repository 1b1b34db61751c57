"""How `graphtrack run` gets its workers watched, and what it hears back from them."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from graphtrack.cli.run_options import DEFAULT_DUMP, VARIABLE, RunOptions, is_stream
from graphtrack.errors import HazardError
from graphtrack.liveness.files import write_atomically
from graphtrack.liveness.records import Hazard
from graphtrack.liveness.text import plural, printable

_BOOTSTRAP = str(Path(__file__).with_name("bootstrap"))
_MOST_SHOWN = 3  # of a worker's hazards


class WorkerReport(msgspec.Struct):
    pid: int
    name: str
    hazards: list[Hazard]
    outcome: str = "was killed while it wrote its dump"

    def headline(self) -> str:
        return f"graphtrack: {printable(self.name)} (pid {self.pid}) {self.outcome}"

    def send(self, folder: Path | None) -> bool:
        """False if nobody listens: no `graphtrack run` started this process, or that has ended."""
        if folder is None or not folder.is_dir():
            return False
        write_atomically(folder / f"{self.pid}.json", msgspec.json.encode(self))
        return True


@contextlib.contextmanager
def following_workers(options: RunOptions) -> Iterator[RunOptions]:
    """Set the environment that makes each Python started from now on watch itself. Gives the options for those."""
    folder, process = Path(tempfile.mkdtemp(prefix="graphtrack-")), os.getpid()
    output = Path(DEFAULT_DUMP).absolute() if is_stream(options.output) else options.output
    inherited = dataclasses.replace(options, output=output, report_to=folder)
    before = {name: os.environ.get(name) for name in (VARIABLE, "PYTHONPATH")}
    os.environ[VARIABLE] = inherited.as_text()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (_BOOTSTRAP, before["PYTHONPATH"])))
    try:
        yield inherited
    finally:
        if os.getpid() == process:  # a forked child may come by here too
            shutil.rmtree(folder, ignore_errors=True)
            for name, value in before.items():
                os.environ.pop(name, None) if value is None else os.environ.update({name: value})


def received(folder: Path | None) -> list[WorkerReport]:
    reports = (
        (msgspec.json.decode(path.read_bytes(), type=WorkerReport) for path in folder.glob("*.json")) if folder else ()
    )
    return sorted(reports, key=lambda report: report.pid)


def summary_lines(reports: list[WorkerReport], own_hazards: int) -> Iterator[str]:
    """Engines often swallow a worker's traceback, so its hazards are shown in full."""
    for report in reports:
        yield report.headline()
        for hazard in report.hazards[:_MOST_SHOWN]:
            yield from (f"  {line}" for line in str(HazardError(hazard.kind, hazard.message)).split("\n"))
        if more := report.hazards[_MOST_SHOWN:]:
            yield f"  and {len(more):,} more"
    if reports:
        total = own_hazards + sum(len(report.hazards) for report in reports)
        yield f"graphtrack: {plural(total, 'hazard')} in the program and its {plural(len(reports), 'worker')}"
