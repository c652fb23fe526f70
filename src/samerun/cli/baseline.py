from typing import Any

import click

from samerun.cli.options import gating_options
from samerun.cli.output import reporting
from samerun.core.report import Report


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option(
    "-o", "--output", required=True, metavar="FILE", help="The baseline; or FOLDER/, for one a configuration."
)
@click.option("--add", is_flag=True, help="Add the runs to the baseline, instead of replacing it.")
@click.option("--e2e-time", multiple=True, metavar="SECONDS", help="End-to-end time, or a log of `time`. Once a run.")
@gating_options
@reporting()
def command(runs: tuple[str, ...], **options: Any) -> Report:
    """Record good runs, and say the smallest regression that they let `gate` see.

    Five runs, from different seeds, machines and days, serve well. With no series named, it picks the usual names and
    end-to-end time. Rules given here are stored, and `gate` applies them. It warns of a run that disagrees with the
    rest, but cannot tell whether all of them are good.

    \b
    Examples:
      samerun baseline runs/seed-* -o baseline.json
      samerun baseline runs/seed-9 -o baseline.json --add
      samerun baseline monday/ tuesday/ -o baselines/

    Exit status: 0 recorded, 2 not recorded.
    """
    from samerun.checks.baseline import baseline

    return baseline(*runs, **options)
