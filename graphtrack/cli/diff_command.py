"""`graphtrack diff`"""

from pathlib import Path

import click

from graphtrack.cli import parameters
from graphtrack.report.diff import compare, print_diff


@click.command("diff")
@click.argument("old", type=parameters.DUMP)
@click.argument("new", type=parameters.DUMP)
@parameters.top
@parameters.as_json
@parameters.size_limit
def command(old: Path, new: Path, top: int, as_json: bool, size_limit: int) -> None:
    """Compare two runs, or two ranks, by the source lines that made their storages.

    Lines still match after an edit moves them, and when the code lies in another folder.

    \b
    Examples:
      graphtrack diff before.json after.json
      graphtrack diff rank0.json rank1.json --json
    """
    before, after = parameters.read(old, size_limit), parameters.read(new, size_limit)
    with parameters.working("Matching lines"):
        diff = compare(before, after)
    if as_json:
        parameters.print_json(diff)
    else:
        print_diff(parameters.console(), diff, top)
