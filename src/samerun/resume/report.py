"""From trials to the report."""

from dataclasses import dataclass, field
from typing import Any

from samerun.core import words
from samerun.core.report import Finding, Report, Verdict
from samerun.launch.job import Job, JobError
from samerun.resume.request import Request
from samerun.traces.reader import Trace

IGNORED = (
    "Load the newest checkpoint when the job starts. If it needs a flag for that, give it with --restart-args; if this "
    "file is not its checkpoint, name that with --checkpoint."
)
ATOMIC = "Write each checkpoint under a temporary name, and rename it when it is whole. Remove old ones after that."
NO_STEPS = "each step: the probe saw none, so the job is judged by its checkpoints alone"
_ABORTS = ("terminate called", "SIGABRT", "SIGSEGV")
_FIELDS = (
    "kill", "checkpoint", "checkpoint_step", "killed_step", "resumed_step", "evidence", "first_step", "last_step",
    "departure_step", "last_checkpoint",
)  # fmt: skip


@dataclass
class Trial:
    """One kill and its restart. `fields` go into its entry of the report's `comparisons`."""

    title: str
    findings: list[Finding]
    fields: dict[str, Any] = field(default_factory=dict)
    covered: str = ""
    unseen: list[str] = field(default_factory=list)
    foreign: list[str] = field(default_factory=list)
    """Variables of libraries that the restart lost, and that no step used."""
    partly_seen: list[str] = field(default_factory=list)
    """Variables that lead to more than the probe looked at."""
    steps_follow: bool = False
    """True if the restart ends with the right weights, whatever else it has lost."""
    variables_follow: bool = False
    """True if the restart lost none of the variables that were seen, whether the job's or a library's."""

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def verdict(self) -> Verdict:
        covered = [self.covered] if self.covered else []
        return Report(check="", summary="", findings=self.findings, covered=covered).verdict


def build(trials: list[Trial], not_covered: list[str], details: dict[str, Any]) -> Report:
    """A cause that several trials show is told once, by the first."""
    order = ("fail", "inconclusive", "pass")
    ranked = sorted(trials, key=lambda trial: order.index(trial.verdict))
    findings: list[Finding] = []
    for trial in ranked:
        told = {finding.cause for finding in findings}
        findings += [finding for finding in trial.findings if finding.cause not in told]
    if ranked[0].verdict == "fail":
        findings = [finding for finding in findings if (finding.cause, finding.severity) != ("rounding", "warning")]
        findings.sort(key=lambda finding: finding.severity != "error")
    comparisons = [
        {
            "title": t.title,
            "verdict": t.verdict,
            **dict.fromkeys(_FIELDS),
            "same": [],
            "harmless": [],
            "timeline": {},
            **t.fields,
        }
        for t in trials
    ]
    return Report(
        check="resume",
        summary=_summary(ranked, findings),
        findings=findings,
        covered=list(dict.fromkeys(trial.covered for trial in trials if trial.covered)),
        not_covered=list(dict.fromkeys([*_unseen(trials), *not_covered])),
        details={**details, "comparisons": comparisons},
    )


def _unseen(trials: list[Trial]) -> list[str]:
    notes = [note for trial in trials for note in trial.unseen]
    foreign = dict.fromkeys(name for trial in trials for name in trial.foreign)
    if foreign:
        shown = words.some(list(words.fold(foreign)))
        notes.append(f"{shown}: kept by libraries, different after the restart, and used by no step")
    cut = sorted({name for trial in trials for name in trial.partly_seen})
    if cut:
        notes.append(f"parts of the variables {words.some(cut, 8)}: too large or too deep to look at in full")
    return notes


def _summary(ranked: list[Trial], findings: list[Finding]) -> str:
    worst = ranked[0]
    if worst.verdict == "fail":
        first = worst.errors[0]
        if first.cause == "checkpoint":
            return f"{worst.title}; the restart does not carry on as it should"
        if first.step is None:
            return f"{worst.title}; the restart ends in another state"
        return f"{worst.title}; the restart departs at step {min(error.step or first.step for error in worst.errors)}"
    if worst.verdict == "inconclusive":
        return f"{worst.title}; the restart cannot be judged" if "kill" in worst.fields else worst.title
    how = "the same to rounding" if any(finding.cause == "rounding" for finding in findings) else "the same"
    if worst.fields.get("first_step") is None:
        return f"killed {words.count(len(ranked), 'time')}; judged by its checkpoints alone, the job ends {how}"
    return f"killed {words.count(len(ranked), 'time')}; after each restart the run is {how}"


def failed_job(check: str, error: JobError) -> Report:
    return Report(check=check, summary=str(error), findings=[job_finding(error)])


def job_finding(error: JobError) -> Finding:
    return Finding(severity="warning", cause=error.cause, message=str(error), fix=error.fix, details={"log": error.log})


def crashed_restart(job: Job, trace: Trace, request: Request, fix: str | None, *, trained: bool = False) -> Finding:
    """An error, or only a warning if a mistyped command, a busy port or an abort at shutdown may be behind it."""
    log = job.tail()
    if not job.status:
        message = "The restart does not train on the same ranks." if trace.ranks else "The restart ends without a step."
        fix = fix or "Restore the count of finished steps, and do not take a killed run for a finished one."
        return Finding(cause="checkpoint", message=message, fix=fix, details={"log": log})
    if trained and (job.status < 0 or any(sign in line for line in log for sign in _ABORTS)):
        return job_finding(JobError(f"The restart made all its steps, and then {job.ending()}.", log))
    mistyped = request.restart != request.command and not trace.reads and not fix
    if mistyped or any("address already in use" in line.lower() or "EADDRINUSE" in line for line in log):
        return job_finding(JobError(f"The restart {job.ending()} before it read a checkpoint.", log))
    when = f" after {words.count(len(trace.updates), 'update')}" if trace.updates else ""
    read = f", having read {trace.reads[-1]}" if trace.reads and not when else ""
    return Finding(
        cause="checkpoint", message=f"The restart {job.ending()}{when}{read}.", fix=fix, details={"log": log}
    )
