"""The `samerun` command. Subcommands load on use, so that `--help` is instant."""

import atexit
import functools
import gc
import importlib
import io
import os
import signal
import sys
from typing import TYPE_CHECKING

import click

from samerun.core.version import VERSION

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

COMMANDS = {
    "show": "What is in this checkpoint?",
    "diff": "Do these hold the same state? If not, what happened to it?",
    "match": "Is B a faithful conversion of A, whatever its names and layout?",
    "seal": "Record the digests of a checkpoint's bytes.",
    "verify": "Are these the bytes that were written, and all of them?",
    "latest": "Which is the newest checkpoint that is whole?",
    "run": "Start a command in deterministic mode.",
    "repeat": "Do two runs of this command agree?",
    "resume": "Does this job lose anything when it is killed and restarted?",
    "locate": "In which module, at which step, do two programs part?",
    "roundtrip": "Do save and load keep the state, across layouts?",
    "metrics": "Which series does this log hold?",
    "baseline": "Record good runs, to gate later ones against.",
    "gate": "Does this run learn and go as fast as the good ones?",
}

# The others hand their environment to the user's job.
_START_NO_PROCESS = ("show", "diff", "match", "seal", "verify", "latest", "metrics", "baseline", "gate")
_ENDINGS = (signal.SIGTERM, signal.SIGHUP)
_CLEAN_UP_SECONDS = 30


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        if ctx.resilient_parsing:
            from samerun.cli.completion import offer_files

            offer_files(_load(cmd_name))
        return _load(cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            import difflib

            close = difflib.get_close_matches(args[0], COMMANDS, 1)
            ctx.fail(f"No such command {args[0]!r}." + "".join(f" Did you mean {name!r}?" for name in close))
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def shell_complete(self, ctx: click.Context, incomplete: str) -> "list[CompletionItem]":
        from click.shell_completion import CompletionItem

        names = [CompletionItem(name, help=text) for name, text in COMMANDS.items() if name.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)


@functools.cache
def _load(name: str) -> click.Command:
    from samerun.cli import config

    command: click.Command = importlib.import_module(f"samerun.cli.{name}").command
    command.params.append(config.option())
    return command


def _print_completion(ctx: click.Context, param: click.Parameter, shell: str | None) -> None:
    if shell and not ctx.resilient_parsing:
        from samerun.cli.completion import script

        click.echo(script(ctx.command, shell))
        ctx.exit()


def _print_version(ctx: click.Context, param: click.Parameter, wanted: bool) -> None:
    if wanted and not ctx.resilient_parsing:
        from samerun.kernels import describe

        click.echo(f"samerun {VERSION} ({describe()})")
        ctx.exit()


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.option(
    "--version", is_flag=True, is_eager=True, expose_value=False, callback=_print_version, help="Show the version."
)
@click.option(
    "--completion",
    type=click.Choice(["bash", "zsh", "fish"]),
    is_eager=True,
    expose_value=False,
    callback=_print_completion,
    help="Print the script that completes commands and options in this shell.",
)
def cli() -> None:
    """Is it the same run? After a save and a load, a kill and a resume, another world size, container or commit.

    \b
    Example:
      samerun diff step-100/ step-100-resharded/

    Exit status: 0 pass, 1 fail, 2 inconclusive (the check could not be made).
    """


def _start_quickly() -> None:
    """Switch off what slows the start, which is much of the time of a 2 GB diff."""
    # NumPy's BLAS would start a spinning thread on every core, and we never call it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # What is made here lives to the end, so searching it for cycles, also on the way out, is time lost.
    gc.set_threshold(5_000_000)
    atexit.register(gc.freeze)


def _end_as_on_ctrl_c(number: int, frame: object) -> None:
    """Exit by an exception, so that temporary folders, which may hold whole checkpoints, are removed."""
    for ending in _ENDINGS:
        signal.signal(ending, lambda *_: None)  # `timeout` sends two, and the second must not cut the clean-up short
    signal.alarm(_CLEAN_UP_SECONDS)  # this kills us, should a thread hang in a read
    sys.exit(128 + number)


def main() -> None:
    for ending in _ENDINGS:
        if signal.getsignal(ending) == signal.SIG_DFL:  # `nohup` ignores one
            signal.signal(ending, _end_as_on_ctrl_c)
    if sys.argv[1:2] and sys.argv[1] in _START_NO_PROCESS:
        _start_quickly()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # No key may be too odd to print, and a path that is not UTF-8 goes out as the bytes that it came as.
        sys.stdout.reconfigure(errors="surrogateescape" if sys.stdout.encoding == "utf-8" else "backslashreplace")
    try:
        sys.exit(cli.main(prog_name="samerun", standalone_mode=False))
    except click.Abort:
        sys.exit(130)
    except Exception as error:
        from samerun.cli.output import refuse

        own = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
        name = next((word for word in own if word in COMMANDS), "samerun")
        sys.exit(refuse(name, error, as_json="--json" in own))
