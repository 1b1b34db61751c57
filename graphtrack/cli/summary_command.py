"""`graphtrack summary`"""

from pathlib import Path

import click

from graphtrack.cli import parameters
from graphtrack.report.summary import print_summary, summarize


@click.command("summary")
@click.argument("dump", type=parameters.DUMP)
@parameters.top
@parameters.as_json
@parameters.size_limit
def command(dump: Path, top: int, as_json: bool, size_limit: int) -> None:
    """Show a dump's hazards, its pinned bytes, and what its peak and its pools are made of.

    \b
    Examples:
      graphtrack summary run.json
      graphtrack summary run.json.gz --top 25
      graphtrack summary run.json --json | jq .peak_nbytes
    """
    liveness = parameters.read(dump, size_limit)
    with parameters.working("Adding up"):
        summary = summarize(liveness, top)
    if as_json:
        parameters.print_json(summary)
    else:
        print_summary(parameters.console(), summary)
