from typing import Any

import click

from samerun.cli.output import reporting
from samerun.core.report import Report
from samerun.seals.digests import ALGORITHMS


@click.command()
@click.argument("path")
@click.option(
    "--algorithm",
    type=click.Choice(ALGORITHMS),
    help="xxh3, a new seal's default, guards against accidents; the others, with verify --expect, against tampering.",
)
@click.option("-o", "--output", metavar="FILE", help="Keep the seal here instead, as for read-only storage.")
@click.option("--force", is_flag=True, help="Replace a seal that no longer matches, and allow a misleading suffix.")
@click.option("--dask", metavar="ADDRESS", help="Read and hash on this dask cluster.")
@reporting()
def command(path: str, **options: Any) -> Report:
    """Record the digests of every byte of a file or folder, of any format, for `samerun verify`.

    The seal is one small hidden file, inside the folder or beside the file. A checkpoint that is visibly broken,
    unfinished or still changing is refused. A seal cannot tell whether the right state was saved.

    \b
    Example:
      samerun seal runs/x/step-1000

    Exit status: 0 sealed, 1 refused because of damage, 2 could not read or write.
    """
    from samerun.checks.seal import seal

    return seal(path, **options)
