"""What the commands that run a training job share."""

import click

from samerun.cli.options import together

job_options = together(
    click.option("--ignore", multiple=True, metavar="GLOB", help="Leave these tensors and keys out. Repeatable."),
    click.option("--deterministic", is_flag=True, help="Run the job as `samerun run` would. Otherwise nothing is set."),
    click.option("--seed", type=int, default=0, help="The seed for --deterministic."),
    click.option("--timeout", type=float, metavar="SECONDS", help="Give up on a run that takes longer."),
    click.option("--keep", metavar="DIR", help="Keep every run's output, log and trace in this new folder."),
    click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED),
)
