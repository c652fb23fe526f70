from typing import Any

import click

from samerun.cli.options import job_options
from samerun.cli.output import reporting
from samerun.core.report import Report


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--steps", type=int, metavar="N", help="Stop each run after N optimizer updates.")
@click.option("--exact/--no-exact", default=True, help="Whether rounding alone is a failure. By default it is.")
@job_options
@reporting()
def command(command: tuple[str, ...], **options: Any) -> Report:
    """Run a training command twice, and find the first step, rank and cause at which the runs part.

    If they part, it runs twice more up to that step, to name the line of the unseeded generator or the op that does not
    repeat. {out} in COMMAND, also in $SAMERUN_OUT, is a fresh folder. A job with no torch optimizer is judged by the
    checkpoints that it leaves there.

    \b
    Example:
      samerun repeat --steps 20 -- python train.py --out {out}

    Exit status: 0 the runs agree, 1 they part, 2 the job fails, hangs or gives nothing to compare.
    """
    from samerun.checks.repeat import repeat

    return repeat(command, **options)
