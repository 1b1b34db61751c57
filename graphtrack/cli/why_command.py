"""`graphtrack why`"""

from pathlib import Path

import click

from graphtrack.cli import parameters
from graphtrack.report.lookup import look_up
from graphtrack.report.terminal import print_hazard, print_rest, say
from graphtrack.report.why import print_graph_story, print_story, tell, tell_graphs


@click.command("why")
@click.argument("dump", type=parameters.DUMP)
@click.argument("storage", required=False)
@parameters.top
@parameters.as_json
@parameters.size_limit
def command(dump: Path, storage: str | None, top: int, as_json: bool, size_limit: int) -> None:
    """Show who keeps a storage alive, and which ops write and read it.

    STORAGE is an id, a source line, or a tensor's name or part of one, as a hazard prints it. A graph's name shows
    what that graph needs and leaves. With nothing named, the pinned storages are shown, and then the largest live ones.

    \b
    Examples:
      graphtrack why run.json
      graphtrack why run.json 17
      graphtrack why run.json model.py:41
      graphtrack why run.json 'cache.layers[0]'
      graphtrack why run.json 'runner.graphs[8]'
    """
    liveness = parameters.read(dump, size_limit)
    with parameters.working("Following holders"):
        found = look_up(liveness, storage)
        stories, graphs = tell(liveness, found.storages[:top]), tell_graphs(liveness, found.graphs[:top])
    if as_json:
        parameters.print_json(
            {"match_count": len(found.storages), "storages": stories, "graphs": graphs, "hazards": found.hazards}
        )
        return
    console = parameters.console()
    if storage is None and not stories:
        say(console, "No storage was alive when this dump was taken.")
    for hazard in found.hazards[:top]:
        print_hazard(console, hazard)
    for number, graph in enumerate(graphs):
        if number:
            say(console)
        print_graph_story(console, graph, top)
    for number, story in enumerate([] if graphs else stories):
        if number:
            say(console)
        print_story(console, story, top)
    print_rest(console, len(found.graphs or found.storages or found.hazards), top)
