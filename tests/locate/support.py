"""`locate` on functions in this process, since starting Python with Transformers would take most of the time."""

import math
import shlex
import sys
import tempfile
from pathlib import Path

import torch

from samerun.core.errors import SamerunError
from samerun.core.report import inconclusive
from samerun.locate.comparison import compare
from samerun.locate.recordings import open_recording
from samerun.probe.plan import ModulePlan
from samerun.torch.comparing import watch
from tests.locate import program
from tests.support import ROOT


def locate_functions(a, b, steps=range(1, 3), *, exact=False):
    with tempfile.TemporaryDirectory() as root, torch.random.fork_rng([]):

        def follow(name, plan, pair):
            return watch(b, Path(root, name), plan, pair)

        reference = open_recording(watch(a, Path(root, "a"), ModulePlan("", steps[0], steps[-1], math.inf)))
        try:
            return compare(reference, follow, Path(root), steps, budget=math.inf, exact=exact, is_swapped=False)
        except SamerunError as error:
            return inconclusive("locate", error)


def locate_jobs(a, b, steps=range(1, 3), **options):
    """Each is the arguments of program.py."""
    length = f"--steps={max(steps[-1], 4)}"
    return locate_functions(
        lambda: program.main(*a.split(), length), lambda: program.main(*b.split(), length), steps, **options
    )


def command(arguments, ranks=1):
    python = f"PYTHONPATH={shlex.quote(str(ROOT))} {shlex.quote(sys.executable)}"
    if ranks > 1:
        python += f" -m torch.distributed.run --nproc-per-node {ranks} --standalone --local-addr 127.0.0.1"
    return f"{python} -m tests.locate.program {arguments}"


def errors(report):
    return [(each.cause, each.details.get("module")) for each in report.findings if each.severity == "error"]
