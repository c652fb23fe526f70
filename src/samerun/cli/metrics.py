from typing import Any

import click

from samerun.cli.options import reading_options
from samerun.cli.output import reporting
from samerun.core.report import Report


@click.command()
@click.argument("run")
@click.option("--series", multiple=True, metavar="NAME", help="Show just this series. Repeatable.")
@reading_options
@reporting()
def command(run: str, **options: Any) -> Report:
    """List the series in a log file or a run's folder, as `baseline` and `gate` read them.

    It reads TensorBoard event files, trainer_state.json, CSV, TSV, JSON Lines, MLflow's local stores, W&B's run file
    and console logs. It does not judge the values. With --json it prints every point.

    \b
    Examples:
      samerun metrics runs/x
      samerun metrics train.log --pattern 'it (?P<step>\\d+) L (?P<loss>\\S+)'

    Exit status: 0 the log was read, 2 it could not be, or holds no series.
    """
    from samerun.checks.metrics import metrics

    return metrics(run, **options)
