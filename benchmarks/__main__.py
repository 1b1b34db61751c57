"""One command for every table."""

import importlib

import click
import torch
from rich.console import Console
from rich.table import Table

from benchmarks.eager_programs import PROGRAMS
from benchmarks.programs import PEERS

PARTS = (
    "calls",
    "memory",
    "startup",
    "scaling",
    "host",
    "throughput",
    "programs",
    "hostile",
    "bandwidth",
    "track",
    "plan",
    "dumps",
)


def as_markdown(table: Table) -> str:
    header = [[column.header for column in table.columns], ["---", *["--:"] * (len(table.columns) - 1)]]
    rows = [*header, *zip(*(column.cells for column in table.columns), strict=True)]
    lines = "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)
    return "".join(f"{part}\n\n" for part in (table.title, lines, table.caption) if part).removesuffix("\n")


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--quick", is_flag=True, help="Small sizes and few rounds: shows that it runs, and measures little.")
@click.option("--markdown", is_flag=True, help="Print tables as docs/performance.md has them.")
@click.option("--program", "programs", multiple=True, type=click.Choice([*PROGRAMS]), help="A row of `programs`.")
@click.option("--peer", "peers", multiple=True, type=click.Choice([*PEERS]), help="For `programs` and `hostile`.")
def main(
    parts: tuple[str, ...], quick: bool, markdown: bool, programs: tuple[str, ...], peers: tuple[str, ...]
) -> None:
    """Measure PARTS (by default all) on the best device present."""
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    console = Console(width=None if Console().is_terminal else 200)
    for part in parts or PARTS:
        chosen = {"programs": (programs, peers), "hostile": (peers,)}.get(part, ())
        for table in importlib.import_module(f"benchmarks.{part}").run(device, quick, *chosen):
            click.echo(as_markdown(table)) if markdown else console.print(table)


main()
