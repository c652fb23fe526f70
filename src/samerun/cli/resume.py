from typing import Any

import click

from samerun.cli.options import job_options
from samerun.cli.output import reporting
from samerun.core.report import Report


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--restart", metavar="COMMAND", help="Restart with this command. {checkpoint} is the newest checkpoint.")
@click.option("--restart-args", metavar="ARGS", help="Add these to the command for the restart.")
@click.option("--checkpoint", metavar="GLOB", help="Which files or folders in {out} are checkpoints.")
@click.option("--after", type=int, multiple=True, metavar="STEP", help="Kill at this step's checkpoint. Repeatable.")
@click.option(
    "--kill",
    type=click.Choice(["after-save", "during-save", "sigterm"]),
    default="after-save",
    help="SIGKILL once a save is over (the default), SIGKILL inside and between its files, or SIGTERM between saves.",
)
@click.option("--kills", type=int, default=1, metavar="N", help="Kill each restart again, for N kills in a row.")
@click.option("--grace", type=float, default=30.0, metavar="SECONDS", help="From SIGTERM to SIGKILL; 30 by default.")
@click.option("--steps", type=int, metavar="N", help="Stop N steps after the restart, instead of training to the end.")
@click.option("--exact", is_flag=True, help="Fail on rounding too.")
@click.option("--confirm/--no-confirm", default=True, help="Prove each cause by further restarts (the default).")
@click.option("--jobs", type=int, default=1, metavar="N", help="Try N places at once. Runs must share no port or GPU.")
@job_options
@reporting()
def command(command: tuple[str, ...], **options: Any) -> Report:
    """Kill and restart an unmodified training job, and name whatever it loses.

    The job runs once straight through. Then it is killed after a checkpoint in mid-epoch, and after one at an epoch's
    end, and each restart is compared with it step by step: weights, buffers, optimizer state, hyperparameters, loss
    scale, modes, random states, batches, losses, gradients, and at the end the last checkpoints.

    {out} in COMMAND, also in $SAMERUN_OUT, is a fresh folder where the job must save. A job whose steps cannot be seen
    is judged by its checkpoints alone. A --restart on another world size is compared to rounding.

    \b
    Examples:
      samerun resume -- torchrun --nproc-per-node 2 train.py --out {out}
      samerun resume --restart-args '--resume {checkpoint}' --steps 20 -- python train.py --out {out}

    Exit status: 0 nothing is lost, 1 something is, 2 the job fails, hangs, does not repeat or saves nothing.
    """
    from samerun.checks.resume import resume

    return resume(command, **options)
