"""What the commands that run a training job share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = (
    click.option("--ignore", multiple=True, metavar="GLOB", help="Leave these tensors and keys out. Repeatable."),
    click.option("--deterministic", is_flag=True, help="Run the job as `samerun run` would. Otherwise nothing is set."),
    click.option("--seed", type=int, default=0, help="The seed for --deterministic."),
    click.option("--timeout", type=float, metavar="SECONDS", help="Give up on a run that takes longer."),
    click.option("--keep", metavar="DIR", help="Keep every run's output, log and trace in this new folder."),
    click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED),
)


def job_options(function: F) -> F:
    for option in reversed(_OPTIONS):
        function = option(function)
    return function
