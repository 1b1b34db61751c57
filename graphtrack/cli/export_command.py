"""`graphtrack export`"""

from pathlib import Path

import click

from graphtrack.cli import parameters
from graphtrack.errors import GraphtrackError
from graphtrack.liveness import Liveness
from graphtrack.liveness.files import write_atomically
from graphtrack.liveness.graph import around
from graphtrack.liveness.text import printable
from graphtrack.report.lookup import look_up
from graphtrack.report.memory_viz import to_snapshot
from graphtrack.report.nodes import to_dot, to_graphml
from graphtrack.report.perfetto import to_perfetto

_FORMATS = {
    "dot": (to_dot, ".dot", "Draw it with Graphviz: dot -Tsvg -O"),
    "graphml": (to_graphml, ".graphml", "Open it in Gephi or yEd, or with networkx.read_graphml."),
    "perfetto": (to_perfetto, ".trace.json", "Open it at ui.perfetto.dev. One millisecond stands for one op."),
    "snapshot": (to_snapshot, ".pickle", "Open it at pytorch.org/memory_viz."),
}
_TOO_MANY_TO_DRAW = 500


@click.command("export")
@click.argument("kind", metavar="FORMAT", type=click.Choice(list(_FORMATS), case_sensitive=False))
@click.argument("dump", type=parameters.DUMP)
@click.option("--storage", help="Only these storages and what touches them: an id, a line or a name, as for `why`.")
@parameters.output
@parameters.force
@parameters.size_limit
def command(kind: str, dump: Path, storage: str | None, output: Path | None, force: bool, size_limit: int) -> None:
    """Convert a dump for another tool.

    \b
    FORMAT is one of:
      dot       the liveness graph, for Graphviz
      graphml   the liveness graph, for Gephi, yEd or networkx
      perfetto  ops, lifetimes and live bytes, for ui.perfetto.dev
      snapshot  segments and allocations, for pytorch.org/memory_viz

    \b
    Examples:
      graphtrack export dot run.json --storage 17
      graphtrack export perfetto run.json -o trace.json
    """
    convert, suffix, advice = _FORMATS[kind]
    output = parameters.choose_output(dump, output, suffix, force)
    liveness = parameters.read(dump, size_limit)
    with parameters.working(f"Writing {output}"):
        if storage is not None:
            if not (found := look_up(liveness, storage).storages):
                raise GraphtrackError(f"{storage!r} has no storage to export; `why` shows what it is")
            liveness = Liveness(around(liveness.recording, {each.id for each in found}))
        write_atomically(output, convert(liveness))
    click.echo(printable(f"Wrote {output}. {advice}{f' {output}' if kind == 'dot' else ''}"), err=True)
    if kind == "dot" and len(liveness.storages) > _TOO_MANY_TO_DRAW:
        click.echo(f"Graphviz will be slow on {len(liveness.storages):,} storages. Pick some with --storage.", err=True)
