"""`graphtrack html`"""

from pathlib import Path

import click

from graphtrack.cli import parameters
from graphtrack.liveness.text import printable
from graphtrack.report.html import write_page


@click.command("html")
@click.argument("dump", type=parameters.DUMP)
@parameters.output
@parameters.force
@parameters.size_limit
def command(dump: Path, output: Path | None, force: bool, size_limit: int) -> None:
    """Write a dump as one page, which opens with no network.

    It needs Bokeh: pip install 'graphtrack[html]'

    \b
    Examples:
      graphtrack html run.json
      graphtrack html run.json.gz -o report.html --force
    """
    output = parameters.choose_output(dump, output, ".html", force)
    liveness = parameters.read(dump, size_limit)
    with parameters.working(f"Writing {output}"):
        write_page(liveness, output, title=dump.name)
    click.echo(printable(f"Wrote {output}. Open it in a browser."), err=True)
