"""Building blocks of the terminal reports. A dump's strings reach rich only as `Text`, so none is read as markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from graphtrack.liveness.records import Hazard
from graphtrack.report.words import printable_lines


def say(console: Console, text: str = "", style: str = "") -> None:
    """Print a sentence unbroken, so that a path in it can be copied or found with grep."""
    console.print(Text(text, style), soft_wrap=True)


def heading(console: Console, text: str, style: str = "") -> None:
    say(console)
    say(console, text, f"bold {style}")


def print_table(console: Console, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A header that starts with `>` marks a column of figures, which is set to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, header_style="dim")
    for header in headers:
        figures = header.startswith(">")
        table.add_column(header.lstrip(">"), justify="right" if figures else "left", no_wrap=figures, overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console.print(table)


def print_rest(console: Console, total: int, shown: int) -> None:
    if total > shown:
        say(console, f"  and {total - shown:,} more (--top shows more)", "dim")


def hazard_text(hazard: Hazard) -> Text:
    return Text.assemble((f"({hazard.kind}) ", "bold red"), printable_lines(hazard.message))


def print_hazard(console: Console, hazard: Hazard) -> None:
    console.print(hazard_text(hazard), soft_wrap=True)
