from typing import Any

import click

from samerun.cli.options import step_options


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--seed", type=int, default=0, help="For Python, NumPy, torch and PYTHONHASHSEED; 0 by default.")
@click.option("--record", metavar="DIR", help="Keep a trace of every step in this new folder, for `samerun diff`.")
@click.option("--modules", is_flag=True, help="With --record: also keep each module's values, for `samerun locate`.")
@step_options
@click.option("--deterministic/--no-deterministic", default=True, help="Without it, only record.")
@click.option("--warn-only", is_flag=True, help="Let an op that has no deterministic kernel warn instead of raising.")
@click.option("--fill-memory/--no-fill-memory", default=True, help="Whether torch fills uninitialised memory.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def command(command: tuple[str, ...], **options: Any) -> None:
    """Start a command in deterministic mode.

    This sets the variables that cuBLAS, NCCL, TransformerEngine, XLA and the thread pools read at start-up, and in
    every Python process of the job torch's deterministic algorithms, the cuDNN flags and the global seeds. A value that
    you have set stays, with a warning if it breaks determinism.

    \b
    Examples:
      samerun run --seed 1 -- torchrun --nproc-per-node 8 train.py
      samerun run --record before/ -- python train.py

    Exit status: the command's own, or 2 if it cannot be started.
    """
    from samerun.checks.run import run

    run(command, warn=lambda text: click.echo(f"samerun: warning: {text}", err=True), **options)
