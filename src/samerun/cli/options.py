"""Options that several commands share, each group as one decorator."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from samerun.probe.plan import DISK_BUDGET_GB

F = TypeVar("F", bound=Callable[..., Any])


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


_READING = (
    click.option("--pattern", multiple=True, metavar="REGEX", help="Read console lines by named groups. Repeatable."),
    click.option("--step", metavar="NAME", help="The column or key that counts steps."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, where a file leaves it open."),
    click.option("--run-id", metavar="ID", help="Which run of an MLflow store, by id or name."),
)
_SERIES = (
    click.option("--loss", multiple=True, metavar="NAME", help="Gate this series as a loss. Repeatable."),
    click.option("--step-time", multiple=True, metavar="NAME", help="Gate this series as time a step."),
    click.option("--throughput", multiple=True, metavar="NAME", help="Gate this series as a speed: higher is faster."),
)
_RULES = (
    click.option("--alpha", type=float, help="False alarms a series, for learnt limits.  [default: 0.01]"),
    click.option("--min-slowdown", type=float, help="The least slowdown that fails, as a fraction.  [default: 0.02]"),
    click.option("--two-sided", is_flag=True, default=None, help="A loss that is far too low fails too."),
    click.option("--rtol", type=float, help="Fixed rule: the loss stays within this fraction at each step."),
    click.option("--atol", type=float, help="Fixed rule: the loss stays within this distance; adds to --rtol."),
    click.option("--exact", is_flag=True, default=None, help="Fixed rule: the loss is equal at each step."),
    click.option("--max-final-loss", type=float, help="Fixed rule: the last loss is at most this."),
    click.option("--speed-ratio", type=float, help="Fixed rule: mean speed is above this times the baseline's."),
    click.option("--time-ratio", type=float, help="Fixed rule: end-to-end time is below the baseline's over this."),
)

reading_options = together(*_READING)
gating_options = together(*_SERIES, *_RULES, *_READING)

# For the commands that record modules.
step_options = together(
    click.option("--steps", type=int, metavar="N", help="How many steps to look at: 5 by default, or 1 with --at."),
    click.option("--at", type=int, metavar="STEP", help="Begin at this step."),
    click.option(
        "--disk-budget",
        type=float,
        default=DISK_BUDGET_GB,
        metavar="GB",
        help=f"The most to record; {DISK_BUDGET_GB:g} by default.",
    ),
)

# For the commands that run a training job.
job_options = together(
    click.option("--ignore", multiple=True, metavar="GLOB", help="Leave these tensors and keys out. Repeatable."),
    click.option("--deterministic", is_flag=True, help="Run the job as `samerun run` would. Otherwise nothing is set."),
    click.option("--seed", type=int, default=0, help="The seed for --deterministic."),
    click.option("--timeout", type=float, metavar="SECONDS", help="Give up on a run that takes longer."),
    click.option("--keep", metavar="DIR", help="Keep every run's output, log and trace in this new folder."),
    click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED),
)
