from typing import Any

import click

from samerun.cli.output import reporting
from samerun.core.report import Report


@click.command()
@click.argument("path")
@click.option("--stats", is_flag=True, help="Scan every tensor for its range, NaN, infinities and being all zero.")
@click.option("--sha256", is_flag=True, help="Hash each whole tensor's C-order, little-endian bytes.")
@click.option("--fingerprint", is_flag=True, help="One digest of all tensors, the same in any format or sharding.")
@reporting()
def command(path: str, **options: Any) -> Report:
    """List a checkpoint's tensors and plain values, with repeated layers folded.

    PATH is a file, a folder or a URL. Only headers are read, unless an option asks for more. To learn whether the
    bytes are sound, use `samerun verify`.

    \b
    Examples:
      samerun show runs/x/checkpoint-500
      samerun show model.safetensors --stats

    Exit status: 0 listed, 2 unreadable or visibly damaged.
    """
    from samerun.checks.show import show

    return show(path, **options)
