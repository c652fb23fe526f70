from typing import Any

import click

from samerun.cli.output import reporting, wants_pictures
from samerun.core.report import Report


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--rtol", type=float, default=0.0, help="Let floats differ by up to atol + rtol * |b|.")
@click.option("--atol", type=float, default=0.0, help="See --rtol. With neither, every bit must match.")
@click.option("--only", multiple=True, metavar="GLOB", help="Compare just these keys. Repeatable.")
@click.option("--ignore", multiple=True, metavar="GLOB", help="Leave these keys out. Repeatable.")
@click.option("--tensors-only", is_flag=True, help="Leave plain values out.")
@click.option(
    "--rename",
    multiple=True,
    metavar="OLD=NEW",
    help="Replace whole parts of keys: gamma=weight. 'module.=' removes one; ^ anchors at the start. Repeatable.",
)
@click.option("--a-root", metavar="KEY", help="Compare just this subtree of A.")
@click.option("--b-root", metavar="KEY", help="Compare just this subtree of B.")
@click.option("--norm", type=float, metavar="ORDER", help="Also give this norm of each difference: 0, 3, inf...")
@click.option("--dask", metavar="ADDRESS", help="Read and compare on this dask cluster.")
@reporting()
def command(a: str, b: str, **options: Any) -> Report:
    """Compare two checkpoints, of any format and sharding, and say what happened to whatever differs.

    A and B are files, folders or URLs; or two traces from `samerun run --record`. Tensors and plain values are
    compared. A container's own bookkeeping is not, nor are files of no known format, which are listed.

    \b
    Examples:
      samerun diff step-100/ step-100-resharded/
      samerun diff train.pt exported/ --a-root model --tensors-only

    Exit status: 0 the same, 1 different, 2 unreadable, or no tensors to compare.
    """
    from samerun.checks.diff import diff

    return diff(a, b, maps=wants_pictures(), **options)
