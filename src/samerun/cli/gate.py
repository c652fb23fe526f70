from typing import Any

import click

from samerun.cli.options import gating_options
from samerun.cli.output import reporting
from samerun.core.report import Report


@click.command()
@click.argument("baseline", metavar="FILE")
@click.argument("run")
@click.option("--e2e-time", metavar="SECONDS", help="The run's end-to-end time, or a log of the shell's `time`.")
@gating_options
@reporting()
def command(baseline: str, run: str, **options: Any) -> Report:
    """Check that a run learns and goes as fast as the good runs in a baseline.

    Limits are learnt from how the good runs differ, unless a fixed rule is stored or given. NaN in any series, a
    missing series and a run that stops early fail. A faster run never fails; a lone spike is a warning, and so is a low
    loss without --two-sided. FILE may also be a JAX-Toolbox baseline, Megatron-LM golden values, or a folder of
    baselines, with RUN a folder of runs.

    \b
    Examples:
      samerun gate baseline.json runs/new
      samerun gate baselines/ results/
      samerun gate 1P8G.json runs/new --rtol 0.03 --speed-ratio 0.95

    Exit status: 0 within the limits, 1 a regression, 2 the run could not be judged.
    """
    from samerun.checks.gate import gate

    return gate(baseline, run, **options)
