from typing import Any

import click

from samerun.cli.output import reporting
from samerun.core.report import Report
from samerun.render.terminal.latest import notes


def _print_path(report: Report, verbose: bool) -> None:
    for line in notes(report):
        click.echo(line, err=True)
    if report:
        click.echo(report.path)


@click.command()
@click.argument("dir")
@click.option("--quick", is_flag=True, help="Check structure alone: files, sizes and headers.")
@click.option("--require-seal", is_flag=True, help="Pass over checkpoints that have no seal.")
@click.option("--pattern", metavar="GLOB", help="The names of the run's saves. {step} in it stands for the step.")
@reporting(_print_path)
def command(dir: str, **options: Any) -> Report:
    """Print the path of the newest checkpoint in DIR that is whole.

    Why newer ones were passed over goes to standard error. A sound checkpoint with no checksums is accepted with a
    warning. A step is read from the name, or for last.ckpt and its like, from the checkpoint itself.

    \b
    Example:
      checkpoint=$(samerun latest runs/x) && python train.py --resume "$checkpoint"

    Exit status: 0 found, 1 all are damaged, 2 there are none, a newer one could not be read, or two readings remain.
    """
    from samerun.checks.latest import latest

    return latest(dir, **options)
