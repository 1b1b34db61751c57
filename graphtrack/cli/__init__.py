"""The `graphtrack` command. Each subcommand is the `command` of the module named after it."""

import importlib
from typing import Any

import click

from graphtrack.errors import GraphtrackError, HazardError

# Written out so that `graphtrack --help` imports no subcommand: `run` and `demo` need torch.
_COMMANDS = {
    "demo": "Graph a small model and write its page.",
    "run": "Run a program, watch its CUDA graphs and write a dump.",
    "summary": "Show a dump's hazards, peak, pinned bytes and pools.",
    "why": "Show who keeps a storage alive, and who uses it.",
    "check": "Fail on a hazard, or past a memory limit.",
    "diff": "Compare two dumps by source line.",
    "html": "Write a dump as one offline page.",
    "export": "Convert a dump for Graphviz, Gephi, Perfetto or memory_viz.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"graphtrack.cli.{cmd_name}_command").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except GraphtrackError as error:
            click.echo(f"graphtrack: {error}", err=True)
            ctx.exit(1 if isinstance(error, HazardError) else 2)


@click.group("graphtrack", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="graphtrack", prog_name="graphtrack")
def main() -> None:
    """Record what CUDA graphs do with memory, and read the recordings.

    \b
    Examples:
      graphtrack demo
      graphtrack run -o run.json serve.py
      graphtrack summary run.json
      graphtrack html run.json

    The exit code is 0 if all is well, 1 on a hazard or a failed check, and 2 on bad input.
    """
