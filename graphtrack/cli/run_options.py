"""The options of `graphtrack run`, which `GRAPHTRACK_RUN` takes too."""

import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import click

from graphtrack.errors import GraphtrackError
from graphtrack.liveness.text import printable

VARIABLE = "GRAPHTRACK_RUN"
DEFAULT_DUMP = "graphtrack.json"

_OPTIONS = (
    click.option(
        "-o",
        "--output",
        type=click.Path(readable=False, path_type=Path),
        default=DEFAULT_DUMP,
        show_default=True,
        help="The dump to write. A rank or a worker adds its number: graphtrack.rank0.json, graphtrack.pid4711.json.",
    ),
    click.option(
        "--on-hazard",
        type=click.Choice(["raise", "warn", "record"]),
        default="raise",
        show_default=True,
        help="Stop the program at a hazard, or let it go on.",
    ),
    click.option("--stale", is_flag=True, help="Also report numbers, hooks and other host state that graphs baked in."),
    click.option(
        "--ignore",
        metavar="NAME|FILE:LINE",
        multiple=True,
        help="With --stale: do not report this value, or what this line reads. May be repeated.",
    ),
)


@dataclass(frozen=True, slots=True)
class RunOptions:
    output: Path
    on_hazard: Literal["raise", "warn", "record"]
    stale: bool
    ignore: tuple[str, ...]
    report_to: Path | None = None  # the folder in which `graphtrack run` looks for its workers' reports

    def as_text(self) -> str:
        words = [f"--output={self.output}", f"--on-hazard={self.on_hazard}", *["--stale"] * self.stale]
        words += [f"--ignore={each}" for each in self.ignore]
        return shlex.join([*words, f"--report-to={self.report_to}"] if self.report_to else words)


def run_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@click.command(add_help_option=False)
@run_options
@click.option("--report-to", type=click.Path(readable=False, path_type=Path))
def _variable(**options: Any) -> None:
    """Only parses."""


def parse_variable(text: str) -> RunOptions:
    try:
        options = _variable.make_context(VARIABLE, [] if text == "1" else shlex.split(text)).params
    except (click.ClickException, ValueError) as error:
        reason = error.format_message() if isinstance(error, click.ClickException) else error
        advice = "Set it to 1, or to options of `graphtrack run`, as in '-o run.json --stale'."
        raise GraphtrackError(printable(f"{VARIABLE}={text!r}: {str(reason).rstrip('.')}. {advice}")) from None
    return RunOptions(**options | {"output": options["output"].absolute()})


def dump_path(output: Path, *, pid: int | None = None) -> Path:
    """`run.json` becomes `run.rank3.json` in a process that torchrun started, and `run.pid4711.json` in a worker."""
    rank = os.environ.get("RANK", "")
    numbers = (f".rank{rank}" if rank.isdecimal() else "") + (f".pid{pid}" if pid else "")
    if not numbers:
        return output
    zipped = ".gz" if output.suffix == ".gz" else ""
    plain = Path(output.name.removesuffix(zipped))
    return output.with_name(f"{plain.stem}{numbers}{plain.suffix}{zipped}")


def is_stream(path: Path) -> bool:
    """Whether it is a pipe or a device, which is written to and not replaced."""
    return path.exists() and not path.is_file()


def check_writable(path: Path) -> None:
    """Before the run, which may take hours."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise GraphtrackError(printable(f"cannot write {path}: {error.strerror}")) from None
    if is_stream(path):
        needed, fits = path, not path.is_dir()
    else:  # a file is made beside its target and renamed, so it is the folder that counts
        needed = next(folder for folder in path.resolve().parents if folder.exists())
        fits = needed.is_dir()
    if not fits or not os.access(needed, os.W_OK):
        raise GraphtrackError(printable(f"cannot write {path}: {needed} is in the way, or is not writable"))
