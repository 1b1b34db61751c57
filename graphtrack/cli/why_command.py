"""`graphtrack why`"""

from pathlib import Path

import click

from graphtrack.cli import parameters
from graphtrack.report.terminal import print_rest, say
from graphtrack.report.why import find_storages, print_story, tell


@click.command("why")
@click.argument("dump", type=parameters.DUMP)
@click.argument("storage", required=False)
@parameters.top
@parameters.as_json
@parameters.size_limit
def command(dump: Path, storage: str | None, top: int, as_json: bool, size_limit: int) -> None:
    """Show who keeps a storage alive, and which ops write and read it.

    STORAGE is an id, a source line, or part of a holder's path. Without it, the pinned storages are shown, and then
    the largest live ones.

    \b
    Examples:
      graphtrack why run.json
      graphtrack why run.json 17
      graphtrack why run.json model.py:41
      graphtrack why run.json 'cache.layers[0]'
    """
    liveness = parameters.read(dump, size_limit)
    with parameters.working("Following holders"):
        found = find_storages(liveness, storage)
        stories = tell(liveness, found[:top])
    if as_json:
        parameters.print_json({"match_count": len(found), "storages": stories})
        return
    console = parameters.console()
    if not found:
        say(console, "No storage was alive when this dump was taken.")
    for number, story in enumerate(stories):
        if number:
            say(console)
        print_story(console, story, top)
    print_rest(console, len(found), top)
