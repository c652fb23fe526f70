"""What every check's command shares: the output options, printing, and the exit status."""

import functools
import json
import logging
import os
import shutil
import sys
from collections.abc import Callable
from typing import Any

import click

from samerun.core import progress
from samerun.core.errors import UsageError
from samerun.core.report import EXIT_CODES, Report, blocked, inconclusive
from samerun.render import terminal
from samerun.render.progress import progress_bar

Printer = Callable[[Report, bool], None]


def print_text(report: Report, verbose: bool) -> None:
    # In a pipe, lines stay whole, for grep.
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    text = terminal.render(report, verbose=verbose, width=width)
    colour = False if os.environ.get("NO_COLOR") else None
    click.echo(text, color=colour, err=report.verdict == "inconclusive" and not report.covered)


def reporting(printer: Printer = print_text) -> Callable[[Callable[..., Report]], Callable[..., None]]:
    """Turn a function that returns a Report into a command's callback. Put it below the command's own options."""

    def decorate(function: Callable[..., Report]) -> Callable[..., None]:
        @click.option("--json", "as_json", is_flag=True, help="Print the report as one JSON object.")
        @click.option("-v", "--verbose", is_flag=True, help="Show everything, however long.")
        @functools.wraps(function)
        def callback(*, as_json: bool, verbose: bool, **options: Any) -> None:
            ctx = click.get_current_context()
            report = _run(ctx.info_name or "samerun", function, options)
            if as_json:
                _print_json(report)
            else:
                printer(report, verbose)
            ctx.exit(report.exit_code)

        return callback

    return decorate


def refuse(error: click.ClickException, arguments: list[str]) -> int:
    """Report wrong usage, as JSON if that was asked for."""
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    if "--json" in own:
        ctx = getattr(error, "ctx", None)
        _print_json(inconclusive(ctx.info_name if ctx else "samerun", UsageError(error.format_message())))
    else:
        error.show()
    return EXIT_CODES["inconclusive"]


def _run(name: str, function: Callable[..., Report], options: dict[str, Any]) -> Report:
    if sys.stderr.isatty():
        progress.listener.set(progress_bar)
        logging.basicConfig(format="%(message)s")
        logging.getLogger("samerun").setLevel(logging.INFO)
    try:
        return function(**options)
    except click.ClickException:
        raise
    except Exception as error:
        if os.environ.get("SAMERUN_DEBUG"):
            raise
        # Python's own exit status for a crash is 1, which scripts would read as "fail".
        message = f"samerun itself failed: {type(error).__name__}: {error}"
        fix = "Run it again with SAMERUN_DEBUG=1, and report the traceback."
        return Report(check=name, summary=message, findings=[blocked(message, cause="internal", fix=fix)])


def _print_json(report: Report) -> None:
    click.echo(json.dumps(report.to_dict(), allow_nan=False))
