"""The `samerun` command. Subcommands load on use, so that `--help` is instant."""

import importlib
import sys

import click

from samerun.core.version import VERSION

COMMANDS = {
    "show": "What is in this checkpoint?",
    "diff": "Do these hold the same state? If not, what happened to it?",
    "seal": "Record the digests of a checkpoint's bytes.",
    "verify": "Are these the bytes that were written, and all of them?",
    "latest": "Which is the newest checkpoint that is whole?",
    "run": "Start a command in deterministic mode.",
    "repeat": "Do two runs of this command agree?",
    "resume": "Does this job lose anything when it is killed and restarted?",
    "roundtrip": "Do save and load keep the state, across layouts?",
    "metrics": "Which series does this log hold?",
    "baseline": "Record good runs, to gate later ones against.",
    "gate": "Does this run learn and go as fast as the good ones?",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"samerun.cli.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


def _print_version(ctx: click.Context, param: click.Parameter, wanted: bool) -> None:
    if wanted:
        from samerun.kernels import describe

        click.echo(f"samerun {VERSION} ({describe()})")
        ctx.exit()


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.option(
    "--version", is_flag=True, is_eager=True, expose_value=False, callback=_print_version, help="Show the version."
)
def cli() -> None:
    """Is it the same run? After a save and a load, a kill and a resume, another world size, container or commit.

    \b
    Example:
      samerun diff step-100/ step-100-resharded/

    Exit status: 0 pass, 1 fail, 2 inconclusive (the check could not be made).
    """


def main() -> None:
    try:
        sys.exit(cli.main(prog_name="samerun", standalone_mode=False))
    except click.ClickException as error:
        from samerun.cli.output import refuse

        sys.exit(refuse(error, sys.argv[1:]))
    except click.Abort:
        sys.exit(130)
