"""The report on two traces that both began at the start."""

from samerun.core import words
from samerun.core.globs import Patterns, matcher
from samerun.core.report import Finding, Report, blocked
from samerun.runs import replicas, straight, timeline
from samerun.traces import summaries
from samerun.traces.reader import Trace, step_numbers


def agreement(
    check: str, a: Trace, b: Trace, names: tuple[str, str], *, exact: bool = True, ignore: Patterns = ()
) -> Report:
    for name, trace in zip(names, (a, b), strict=True):
        if not trace.ranks:
            message = f"no optimizer step was seen in {name}, so there is nothing to compare"
            return Report(check=check, summary=message, findings=[blocked(message), *straight.probe_failures(trace)])
    runs, diagnosis = straight.compare_straight(a, b, names, matcher(ignore))
    findings = diagnosis.errors or straight.rounding(diagnosis.outcome, exact=exact)
    if a.ranks.keys() != b.ranks.keys():
        message = f"{names[0]} has {words.count(len(a.ranks), 'rank')}, and {names[1]} has {len(b.ranks)}."
        findings = [Finding(cause="unknown", message=message[0].upper() + message[1:]), *findings]
    elif not diagnosis.errors:
        findings += _lengths(a, b, names)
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
    report = Report(
        check=check,
        summary=summary,
        findings=findings + apart + straight.probe_failures(a, b),
        covered=[f"{steps} on {words.count(len(a.ranks), 'rank')}: {', '.join(comparison['timeline'])}"]
        * bool(runs.compared),
        not_covered=[*straight.unseen(a), *_sampled(a, b), "evaluation, and the files that the runs write"],
        details={
            "steps": runs.steps[-1],
            "ranks": len(a.ranks),
            "environment": [setting for setting in changed if setting["a"] != setting["b"]],
        },
    )
    report.details["comparisons"] = [{"title": summary, "verdict": report.verdict, **comparison}]
    return report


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
