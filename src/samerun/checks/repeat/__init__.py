"""`repeat`: do two runs of this command agree?"""

import os
from collections.abc import Iterator
from dataclasses import replace

from samerun.checks.repeat.agreement import agreement
from samerun.core import words
from samerun.core.errors import UsageError
from samerun.core.globs import Patterns, matcher
from samerun.core.report import Finding, Report, blocked, check
from samerun.launch.job import Job, JobError
from samerun.launch.workspace import Command, Workspace, arguments, workspace
from samerun.probe.folder import Version
from samerun.probe.plan import Plan
from samerun.resume.outputs import beyond_clocks, compare_outputs, describe
from samerun.resume.report import NO_STEPS, failed_job
from samerun.resume.saves import CheckpointFiles
from samerun.resume.watching import watch
from samerun.runs.op_trace import Culprit, find_culprit
from samerun.runs.straight import probe_failures, unseen
from samerun.traces.reader import Trace, read_trace, step_numbers

_NAMES = ("the first run", "the second run")
_SEED = "Seed it. `samerun run --` and samerun.deterministic() seed the global generators of Python, NumPy and torch."
_OP = "Try --deterministic. If the op has no deterministic kernel, or takes a clock or the like, replace it."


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
            (first, versions), (second, _) = _twice(space, "run", _NAMES, split, Plan(park=steps))
            a, b = read_trace(first.trace), read_trace(second.trace)
            if a.ranks or b.ranks:
                report = agreement("repeat", a, b, _NAMES, exact=exact, ignore=ignore)
                _name_the_line(report, space, split, a)
            else:
                layout = CheckpointFiles(None)
                layout.learn_lasting(first.out)
                layout.learn_logs(a, versions, first.out)
                report = _by_outputs(first.out, second.out, layout, ignore)
                report.findings += probe_failures(a, b)
                report.not_covered += unseen(a)
        except JobError as error:
            report = failed_job("repeat", error)
        if space.kept:
            report.details["folder"] = str(space.root)
        return report


def _twice(
    space: Workspace, name: str, titles: tuple[str, str], command: list[str], plan: Plan
) -> Iterator[tuple[Job, list[Version]]]:
    """Each run, with the files that were seen in its folder."""
    for number, title in enumerate(titles, 1):
        with space.start(f"{name}-{number}", title, command, plan) as job:
            _, versions = watch(job, job.all_parked)
        job.require_success()
        yield job, versions


def _name_the_line(report: Report, space: Workspace, command: list[str], trace: Trace) -> None:
    steps = step_numbers(trace.updates)
    if report.verdict != "fail" or (first := report.findings[0]).step not in steps:
        return
    start = steps.index(first.step) + 1
    plan = Plan(op_trace=start, park=start + steps.count(first.step) - 1)
    culprit = _second_pass(space, command, plan, first)
    if culprit and first.cause == "rng":
        # A number drawn outside torch reaches an op as a plain argument, so the op only seems not to repeat.
        culprit = culprit._replace(random=True)
    if not (culprit and culprit.site) and trace.entropy:
        culprit = Culprit(f"The generator made at {trace.entropy[0]} has no seed.", trace.entropy[0], True)
    if culprit is None or culprit.site is None:
        report.not_covered.append("which line is to blame: a second pass did not show it")
        return
    unseeded = [site for site in trace.entropy if site != culprit.site and culprit.random]
    sentence = culprit.sentence + (f" No seed is given at {words.some(unseeded)}." if unseeded else "")
    file, _, line = culprit.site.rpartition(":")
    report.findings[0] = located = replace(
        first,
        cause="rng" if culprit.random and first.cause in ("unknown", "gradients") else first.cause,
        message=f"{first.message} {sentence}",
        file=file,
        fix=_SEED if culprit.random else _OP,
        details={**first.details, "line": int(line) if line.isdigit() else None},
    )
    if culprit.random and all(finding.cause != "rng" for finding in report.findings):
        upstream = replace(located, cause="rng", message=sentence, keys=())
        report.findings[:1] = [upstream, first] if first.cause == "data" else [located, replace(upstream, fix=None)]


def _second_pass(space: Workspace, command: list[str], plan: Plan, finding: Finding) -> Culprit | None:
    """Run twice more, up to the step at which the runs part, and watch each op of that step."""
    title = f"a closer look at step {finding.step}"
    try:
        a, b = (read_trace(job.trace) for job, _ in _twice(space, "closer", (title, title), command, plan))
    except JobError:
        return None
    return next(filter(None, (find_culprit(a, b, rank) for rank in [finding.rank or 0, *a.ranks])), None)


def _by_outputs(a: str, b: str, layout: CheckpointFiles, ignore: Patterns) -> Report:
    """For a job in which the probe sees no step."""
    found = compare_outputs(a, b, matcher(ignore), layout)
    different = beyond_clocks(a, found, found.different)
    if not different and (found.skipped or not found.compared):
        message = "no optimizer step was seen, and there are no readable checkpoints in {out} to compare"
        return Report(check="repeat", summary=message, findings=[blocked(message)])
    report = Report(
        check="repeat",
        summary=f"the runs end in {'different states' if different else 'the same state'}",
        covered=[f"the last checkpoints: {words.some(found.compared)}"],
        not_covered=[NO_STEPS],
    )
    if different:
        message = f"The last checkpoints differ: {describe(different)}."
        report.findings.append(Finding(cause="unknown", message=message, keys=[entry.key for entry in different]))
    elif found.different:
        message = f"The tensors are the same, but a value differs, as a clock would: {describe(found.different)}."
        keys = [entry.key for entry in found.different]
        report.findings.append(Finding(cause="state", severity="warning", message=message, keys=keys))
    return report
