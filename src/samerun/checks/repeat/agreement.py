"""The report on two traces that both began at the start."""

from dataclasses import replace

from samerun.core import words
from samerun.core.globs import Patterns, matcher
from samerun.core.report import Finding, Report, blocked
from samerun.runs import replicas, splits, straight, timeline
from samerun.traces import summaries
from samerun.traces.reader import Trace, step_numbers

_LOCATE = "`samerun locate CMD_A CMD_B` runs the two commands, and names the module in which they part."


def agreement(
    check: str,
    a: Trace,
    b: Trace,
    names: tuple[str, str],
    *,
    exact: bool = True,
    ignore: Patterns = (),
    rtol: float = 0.0,
) -> Report:
    """Rounding is an error under `exact`, unless outputs and gradients stay within `rtol` of their size."""
    for name, trace in zip(names, (a, b), strict=True):
        if not trace.ranks:
            message = f"no optimizer step was seen in {name}, so there is nothing to compare"
            return Report(check=check, summary=message, findings=[blocked(message), *straight.probe_failures(trace)])
    sides, unseen = (a, b), straight.unseen(a)
    if splits.differ(a, b):
        how = f"a step is {splits.described(a)} in {names[0]}, and {splits.described(b)} in {names[1]}"
        if splits.is_sharded(a) or splits.is_sharded(b):
            message = f"{how}, and no rank is seen to hold all the weights, so the traces cannot be compared"
            return Report(check=check, summary=message, findings=[blocked(message, fix=_LOCATE)])
        sides = splits.whole_job(a), splits.whole_job(b)
        unseen = [f"batches, outputs, buffers and random state: {how}"]
    runs, diagnosis = straight.compare_straight(*sides, names, matcher(ignore), rtol)
    accepted = not exact or (rtol > 0 and diagnosis.observation.drift <= rtol)
    findings = diagnosis.errors or straight.rounding(diagnosis.observation, exact=not accepted) + _lengths(
        *sides, names
    )
    if check == "diff":
        findings = list(map(_with_next_step, findings))
    comparison = timeline.summarise(runs, diagnosis)
    steps = words.count(comparison["last_step"] or 0, "step")
    errors = [finding for finding in findings if finding.severity == "error"]
    if errors:
        summary = f"the runs part at step {min(finding.step or 1 for finding in errors)}"
    else:
        summary = f"the runs agree {'to rounding' if findings else 'bit for bit'} over {steps}"
    apart = replicas.drifted(a.ranks, runs.ignored) or replicas.drifted(b.ranks, runs.ignored)
    if apart and not errors:
        summary += f", but their ranks drift apart in step {apart[0].step}"
    keys = dict.fromkeys([*a.environment, *b.environment])
    changed = [{"key": key, "a": a.environment.get(key), "b": b.environment.get(key)} for key in keys]
    covered = f"{steps} on {words.count(len(a.ranks), 'rank')}: {', '.join(comparison['timeline'])}"
    report = Report(
        check=check,
        summary=summary,
        findings=findings + apart + straight.probe_failures(a, b),
        covered=[covered] if runs.compared else [],
        not_covered=[*unseen, *_sampled(a, b), "evaluation, and the files that the runs write"],
        details={
            "steps": runs.steps[-1],
            "ranks": len(a.ranks),
            "environment": [setting for setting in changed if setting["a"] != setting["b"]],
        },
    )
    report.details["comparisons"] = [{"title": summary, "verdict": report.verdict, **comparison}]
    return report


def _with_next_step(finding: Finding) -> Finding:
    """Traces show only whole steps, and cannot be run again."""
    if finding.cause == "rounding" and finding.severity == "error":
        return replace(finding, fix="To accept that, give --rtol the most that they may differ by.")
    return replace(finding, fix=_LOCATE) if finding.cause in ("unknown", "gradients") else finding


def _sampled(*traces: Trace) -> list[str]:
    """Early releases kept no digest of the weights after an update, and later ones keep only that."""
    last = [summary for trace in traces for summary in trace.updates[-1].after.values()]
    whole = all(summaries.parse(summary).digest for summary in last)
    return [] if whole else ["the weights after the last update, but for a few samples: a trace has no digest of them"]


def _lengths(a: Trace, b: Trace, names: tuple[str, str]) -> list[Finding]:
    for rank in a.ranks:
        if len(a.ranks[rank]) != len(b.ranks[rank]):
            x, y = (step_numbers(trace.ranks[rank])[-1] for trace in (a, b))
            message = f"The runs agree as far as both go, but {names[0]} ends after step {x}, and {names[1]} after {y}."
            return [Finding(cause="unknown", message=message, step=min(x, y) + 1)]
    return []
