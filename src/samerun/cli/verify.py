from typing import Any

import click

from samerun.cli.output import reporting
from samerun.core.report import Report


@click.command()
@click.argument("path")
@click.option("--range", multiple=True, metavar="FILE:OFFSET:LENGTH", help="Check just these bytes. Repeatable.")
@click.option("--only", multiple=True, metavar="GLOB", help="Check just these tensors and their headers. Repeatable.")
@click.option("--quick", is_flag=True, help="Check structure alone: files, sizes and headers.")
@click.option("--require-seal", is_flag=True, help="Fail if a file has no seal.")
@click.option("--expect", metavar="DIGEST", help="Fail unless the seal has this root digest.")
@click.option("--seal", metavar="FILE", help="The seal, if it is kept elsewhere.")
@click.option("--dask", metavar="ADDRESS", help="Read and hash on this dask cluster.")
@reporting()
def command(path: str, **options: Any) -> Report:
    """Check every byte of a checkpoint against its seal, and name the tensors that any damage hit.

    With no seal it checks the format's own CRCs, sizes against headers, that pieces cover each tensor, and for signs
    of an unfinished save. If nothing vouches for some tensor's bytes, the answer is inconclusive. It does not judge
    the values: a NaN that was saved is not damage.

    \b
    Examples:
      samerun verify runs/x/step-1000
      samerun verify runs/x/step-1000 --only 'model.*'

    Exit status: 0 intact, 1 damaged, 2 a read failed, or there is nothing to check against.
    """
    from samerun.checks.verify import verify

    return verify(path, **options)
