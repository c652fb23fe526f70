from typing import Any

import click

from samerun.cli.options import step_options
from samerun.cli.output import reporting
from samerun.core.report import Report


@click.command()
@click.argument("a")
@click.argument("b")
@step_options
@click.option("--exact", is_flag=True, help="Fail on rounding too, and name the first module that differs at all.")
@click.option("--seed", type=int, default=0, help="For the generators that the programs do not seed themselves.")
@click.option("--timeout", type=float, metavar="SECONDS", help="Give up on a run that takes longer.")
@click.option("--keep", metavar="DIR", help="Keep each run's log and recording in this new folder.")
@reporting()
def command(a: str, b: str, **options: Any) -> Report:
    """Find the module and the step at which two programs part.

    A and B are commands, each in quotes, and are run unmodified for a few steps. Each module of B is fed the values
    that A had, so every fault stands alone. Rounding passes. One side may be a folder from
    `samerun run --record DIR --modules`. {out} in a command is a fresh folder.

    \b
    Examples:
      samerun locate 'python train.py' 'torchrun --nproc-per-node 2 train.py'
      samerun locate recorded/ 'python train.py --flash'

    Exit status: 0 they agree, 1 they part, 2 one fails or hangs, or too little could be paired.
    """
    from samerun.checks.locate import locate

    return locate(a, b, **options)
