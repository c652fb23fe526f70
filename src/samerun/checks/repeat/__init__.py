"""`repeat`: do two runs of this command agree?"""

import os
from dataclasses import replace

from samerun.checks.repeat.agreement import agreement
from samerun.checks.resume import outputs
from samerun.checks.resume.report import failed_job
from samerun.compare.traces.spotlight import Culprit, find_culprit
from samerun.compare.traces.trace import Trace, read_trace, step_numbers
from samerun.core import words
from samerun.core.errors import UsageError
from samerun.core.globs import Patterns, matcher
from samerun.core.report import Finding, Report, blocked, check
from samerun.launch.job import Job, JobError
from samerun.launch.workspace import Command, Workspace, arguments, workspace
from samerun.probe.plan import Plan

_NAMES = ("the first run", "the second run")
_SEED = "Seed it. `samerun run --` and samerun.deterministic() seed the global generators of Python, NumPy and torch."
_OP = "Try --deterministic. If the op has no deterministic kernel, replace it."


@check
def repeat(
    command: Command,
    *,
    steps: int | None = None,
    exact: bool = True,
    ignore: Patterns = (),
    deterministic: bool = False,
    seed: int = 0,
    timeout: float | None = None,
    keep: str | os.PathLike[str] | None = None,
) -> Report:
    """Run a training command twice, and find the first step, rank and cause at which the runs part.

    `{out}` in the command is a fresh folder. `samerun repeat --help` describes the options.
    """
    split = arguments(command)
    if steps is not None and steps < 1:
        raise UsageError(f"--steps must be 1 or more, not {steps}")
    with workspace(keep, timeout, seed if deterministic else None) as space:
        try:
            jobs = [_run(space, name, title, split, Plan(park=steps)) for name, title in zip("ab", _NAMES, strict=True)]
            a, b = (read_trace(job.trace) for job in jobs)
            if a.ranks or b.ranks:
                report = agreement("repeat", a, b, _NAMES, exact=exact, ignore=ignore)
                _name_the_line(report, space, split, a)
            else:
                report = _by_outputs(jobs[0].out, jobs[1].out, ignore)
        except JobError as error:
            report = failed_job("repeat", error)
        if space.kept:
            report.details["folder"] = str(space.root)
        return report


def _run(space: Workspace, name: str, title: str, command: list[str], plan: Plan) -> Job:
    with space.start(name, title, command, plan) as job:
        job.wait(job.all_parked)
    job.require_success()
    return job


def _name_the_line(report: Report, space: Workspace, command: list[str], trace: Trace) -> None:
    """Run twice more, up to the step at which the runs part, and watch each op of that step."""
    first = next((finding for finding in report.findings if finding.severity == "error" and finding.step), None)
    steps = step_numbers(trace.updates)
    if first is None or first.step not in steps:
        return
    start = steps.index(first.step) + 1
    plan = Plan(spotlight=start, park=start + steps.count(first.step) - 1)
    try:
        jobs = [_run(space, name, f"a closer look at step {first.step}", command, plan) for name in ("a2", "b2")]
        a, b = (read_trace(job.trace) for job in jobs)
        culprit = next(filter(None, (find_culprit(a, b, rank) for rank in [first.rank or 0, *a.ranks])), None)
    except JobError:
        culprit = None
    if not (culprit and culprit.site) and trace.entropy:
        culprit = Culprit(f"The generator made at {trace.entropy[0]} has no seed.", trace.entropy[0], True)
    if culprit is None or culprit.site is None:
        report.not_covered.append("which line is to blame: a second pass did not show it")
        return
    unseeded = [site for site in trace.entropy if site != culprit.site] if culprit.random else []
    sentence = culprit.sentence + (f" No seed is given at {words.some(unseeded)}." if unseeded else "")
    file, _, line = culprit.site.rpartition(":")
    cause = "rng" if culprit.random and first.cause in ("unknown", "gradients") else first.cause
    report.findings[report.findings.index(first)] = replace(
        first,
        cause=cause,
        message=f"{first.message} {sentence}",
        file=file,
        fix=_SEED if culprit.random else _OP,
        details={**first.details, "line": int(line) if line.isdigit() else None},
    )
    if culprit.random and all(finding.cause != "rng" for finding in report.findings):
        own = report.findings[report.findings.index(next(f for f in report.findings if f.file == file))]
        report.findings.append(replace(own, cause="rng", message=sentence, keys=(), fix=None))


def _by_outputs(a: str, b: str, ignore: Patterns) -> Report:
    """For a job in which the probe sees no step."""
    found = outputs.compare_outputs(a, b, matcher(ignore))
    hidden = ["each step: the probe saw no torch optimizer, so only the last checkpoints were compared"]
    if found.different:
        message = f"The last checkpoints differ: {found.describe(found.different)}."
        findings = [Finding(cause="unknown", message=message, keys=[entry.key for entry in found.different])]
        return Report(
            check="repeat",
            summary="the runs end in different states",
            findings=findings,
            covered=found.compared,
            not_covered=hidden,
        )
    if not found.numbers or found.unreadable or found.missing:
        message = "no optimizer step was seen, and there are no readable checkpoints in {out} to compare"
        return Report(check="repeat", summary=message, findings=[blocked(message)])
    return Report(check="repeat", summary="the runs end in the same state", covered=found.compared, not_covered=hidden)
