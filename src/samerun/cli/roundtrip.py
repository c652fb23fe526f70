from typing import Any

import click

from samerun.cli.output import reporting
from samerun.core.report import Report


@click.command()
@click.argument("case", metavar="CASE.py", type=click.Path(readable=False))
@click.option("--save", multiple=True, metavar="LAYOUT", help="Save in this layout, such as dp=2,tp=2. Repeatable.")
@click.option("--load", multiple=True, metavar="LAYOUT", help="Load each save in this layout. Repeatable.")
@click.option("--steps", type=int, default=3, show_default=True, help="Train this many steps before the save.")
@click.option("--timeout", type=float, default=120, show_default=True, help="Seconds for each call into the case.")
@click.option("--ignore", multiple=True, metavar="GLOB", help="Neither spoil nor compare these keys. Repeatable.")
@reporting()
def command(case: str, **options: Any) -> Report:
    """Check that a save and a load keep the whole state, across world sizes and parallel layouts.

    Real ranks train and save. Fresh ranks, filled with junk, load. Every bit must be as it was before the save, and
    in the same layout the next step must give the same result. It does not check the data's order or the global
    random state: `samerun resume` does. Without --save or --load, the layouts on that side are dp=1, dp=2, dp=3, tp=2
    and dp=2,tp=2.

    \b
    CASE.py defines:
      build(mesh)        returns a dict of the things that have state; mesh has the dimensions dp and tp.
                         It raises NotImplementedError for a layout that it does not support.
      step(state)        trains one step.
      save(state, path)  are the code under test, called on every rank.
      load(state, path)  Without them, torch.distributed.checkpoint is used.

    \b
    Example:
      samerun roundtrip case.py --save tp=2 --save dp=3 --load dp=1 --load dp=2,tp=2

    Exit status: 0 the state is kept, 1 it is not, 2 the case could not be built or trained.
    """
    from samerun.checks.roundtrip import roundtrip

    return roundtrip(case, **options)
