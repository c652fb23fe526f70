"""What every check's command shares: the output options, printing, and the exit status."""

import dataclasses
import functools
import io
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from samerun.cli import config, files
from samerun.cli.options import together
from samerun.core import progress
from samerun.core.errors import SamerunError, UsageError
from samerun.core.report import EXIT_CODES, Report, blocked, inconclusive
from samerun.render import terminal
from samerun.render.progress import progress_bar
from samerun.render.text import printable

Printer = Callable[[Report, bool], None]


def _print_text(report: Report, verbose: bool) -> None:
    text = terminal.render(report, verbose=verbose, width=_width())
    click.echo(text, color=_colour(), err=report.verdict == "inconclusive" and not report.covered)


def _width() -> int:
    if not sys.stdout.isatty():
        return sys.maxsize  # In a pipe, lines stay whole, for grep.
    import shutil

    return shutil.get_terminal_size().columns


def wants_pictures() -> bool:
    """Whether the running command was given --html, so that a check should gather what only pictures need."""
    return click.get_current_context().params.get("html") is not None


def reporting(printer: Printer = _print_text) -> Callable[[Callable[..., Report]], Callable[..., None]]:
    """Turn a function that returns a Report into a command's callback. Put it below the command's own options."""

    def decorate(function: Callable[..., Report]) -> Callable[..., None]:
        @click.option("--json", "as_json", is_flag=True, help="Print the report as one JSON object.")
        @together(*(click.option(f"--{name}", metavar="FILE", help=kind.help) for name, kind in files.KINDS.items()))
        @click.option("-v", "--verbose", is_flag=True, help="Show everything, however long.")
        @functools.wraps(function)
        def callback(*, as_json: bool, verbose: bool, **options: Any) -> None:
            ctx = click.get_current_context()
            name = ctx.info_name or "samerun"
            given = {kind: options.pop(kind) for kind in files.KINDS}
            paths = {kind: path for kind, path in given.items() if path is not None}
            files.prepare(paths, stdout_taken=as_json)
            _show_progress()
            try:
                report = function(**options)
            except (click.ClickException, click.Abort, click.exceptions.Exit):
                raise
            except Exception as error:
                report = _crashed(name, error)
            settings = config.applied(ctx)
            if settings:
                report = dataclasses.replace(report, details={**report.details, "config": settings})
            printed = next((kind for kind, path in paths.items() if path == files.STDOUT), None)
            report = _write_files(report, {kind: paths[kind] for kind in paths if kind != printed}, verbose)
            with _reader_may_leave():
                if as_json:
                    _print_json(report)
                elif printed:
                    click.echo(files.render(report, printed, name, verbose), nl=False)
                else:
                    printer(report, verbose)
            ctx.exit(report.exit_code)

        return callback

    return decorate


def _crashed(name: str, error: Exception) -> Report:
    """An inconclusive report of an exception. Python would exit with 1, which scripts read as "fail"."""
    if isinstance(error, SamerunError):
        return inconclusive(name, error)
    if os.environ.get("SAMERUN_DEBUG"):
        raise error
    message = f"samerun itself failed: {type(error).__name__}: {error}"
    fix = "Run it again with SAMERUN_DEBUG=1, and report the traceback."
    return Report(check=name, summary=message, findings=[blocked(message, cause="internal", fix=fix)])


def refuse(name: str, error: Exception, *, as_json: bool) -> int:
    """Report wrong usage, or anything else that left a command without a report."""
    if isinstance(error, click.ClickException) and not as_json:
        text = io.StringIO()
        error.show(text)
        lines = _less_credentials(text.getvalue()).split("\n")  # they may quote a file's name, from a glob
        click.echo("\n".join(map(printable, lines)), err=True, nl=False)
        return EXIT_CODES["inconclusive"]
    if isinstance(error, click.ClickException):
        error = UsageError(_less_credentials(error.format_message()))
    elif isinstance(error, OSError):
        error = SamerunError(error.strerror or str(error), file=error.filename or "standard output")
        _discard_stdout()
        as_json = False
    report = _crashed(name, error)
    with _reader_may_leave():
        if as_json:
            _print_json(report)
        else:
            _print_text(report, False)
    return report.exit_code


def _less_credentials(message: str) -> str:
    """The message without the credentials of our arguments' URLs. click quotes them, and a CI log keeps them."""
    from samerun.storage import display

    matches = [re.search(r"\w+://.*", word) for word in sys.argv]
    urls = [match[0] for match in matches if match]
    for url in sorted(urls, key=len, reverse=True):
        message = message.replace(url, display(url))
    return message


def _write_files(report: Report, paths: dict[str, str], verbose: bool) -> Report:
    """The report, which no longer passes if a file that was asked for could not be written."""
    for kind, path in paths.items():
        try:
            files.write(report, kind, path, verbose)
        except Exception as error:
            # The others are written again, so that no file says "pass" beside an exit status of 2.
            report = dataclasses.replace(report, findings=report.findings + _crashed(report.check, error).findings)
            return _write_files(report, {other: paths[other] for other in paths if other != kind}, verbose)
    return report


def _show_progress() -> None:
    """Each run of a job is announced in a pipe too, since CI systems end a step that is silent for long."""
    import logging

    logging.basicConfig(format="%(message)s")
    logging.getLogger("samerun.launch").setLevel(logging.INFO)
    if sys.stderr.isatty():
        progress.listener.set(progress_bar)
        logging.getLogger("samerun").setLevel(logging.INFO)


def _colour() -> bool | None:
    """None leaves it to whether the stream is a terminal."""
    if os.environ.get("NO_COLOR"):
        return False
    if os.environ.get("FORCE_COLOR"):
        return True
    return False if os.environ.get("TERM") == "dumb" else None


@contextmanager
def _reader_may_leave() -> Iterator[None]:
    """`samerun ... | head` keeps the verdict's exit status, and says nothing."""
    try:
        yield
    except BrokenPipeError:
        _discard_stdout()


def _discard_stdout() -> None:
    # Or Python would try to flush it again on the way out, and exit with 120.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print_json(report: Report) -> None:
    click.echo(json.dumps(report.to_dict(), allow_nan=False))
