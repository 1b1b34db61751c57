"""What the commands that read dumps have in common: their options, their input and their output."""

import contextlib
import gc
import io
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import click
import msgspec
from rich.console import Console
from rich.text import Text

from graphtrack.errors import GraphtrackError
from graphtrack.liveness import Liveness, load
from graphtrack.liveness.dump import SIZE_LIMIT
from graphtrack.liveness.text import format_nbytes, parse_nbytes, printable


def size(text: str) -> int:
    """An option's type: click names it after the function."""
    try:
        return parse_nbytes(text)
    except GraphtrackError as error:
        raise click.BadParameter(str(error)) from error


# The loader checks the path, not click, so that every unreadable dump gets the same kind of one-line reason.
DUMP = click.Path(readable=False, path_type=Path)

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
top = click.option("--top", type=click.IntRange(min=1), default=10, show_default=True, help="Rows in each list.")
output = click.option("-o", "--output", type=DUMP, help="The file to write.  [default: beside DUMP, named after it]")
force = click.option("-f", "--force", is_flag=True, help="Overwrite the file if it exists.")
size_limit = click.option(
    "--size-limit",
    type=size,
    default=format_nbytes(SIZE_LIMIT),
    show_default=True,
    help="Refuse a dump with more JSON than this.",
)


def console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a dump's names need not fit the terminal's encoding
    # In a pipe or a CI log nobody has a width, and rich's guess of 80 would fold most source lines.
    return Console(width=None if sys.stdout.isatty() or "COLUMNS" in os.environ else 160)


def print_json(report: object) -> None:
    # The standard encoder, because it escapes everything outside printable ASCII.
    click.echo(json.dumps(msgspec.to_builtins(report), indent=2))


@contextlib.contextmanager
def working(what: str) -> Iterator[None]:
    """Show a spinner on a terminal's stderr, and pause the cycle collector.

    A large dump is a million containers and no garbage. Scanning them again and again would double the time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with Console(stderr=True).status(Text(printable(what))) if sys.stderr.isatty() else contextlib.nullcontext():
            yield
    finally:
        if was_enabled:
            gc.enable()


def read(path: Path, size_limit: int) -> Liveness:
    with working(f"Reading {path}"):
        return load(path, size_limit=size_limit)


def choose_output(dump: Path, output: Path | None, suffix: str, force: bool) -> Path:
    if output is None:
        output = dump.parent / (dump.name.removesuffix(".gz").removesuffix(".json") + suffix)
    if os.path.isfile(output):
        if os.path.exists(dump) and os.path.samefile(dump, output):
            raise GraphtrackError(printable(f"{output} is the dump itself; name another file with -o"))
        if not force:
            raise GraphtrackError(printable(f"{output} exists; overwrite it with --force, or name another with -o"))
    return output
