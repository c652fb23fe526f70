"""For each kill: where the restart went on from, and what matched."""

from typing import Any

from samerun.core.report import Report
from samerun.render.terminal.repeat import kept, matches


def body(report: Report, verbose: bool) -> list[str]:
    lines = []
    for trial in report.details.get("comparisons", ()):
        if trial["kill"]:
            lines.append(f"{trial['verdict']}: {trial['title']}")
            lines += [f"  {line}" for line in _facts(trial) + matches(trial, verbose)]
    return lines + kept(report)


def _facts(trial: dict[str, Any]) -> list[str]:
    lines = []
    if trial["resumed_step"] is not None:
        stop = f"stopped after step {trial['killed_step']}"
        lines.append(f"restart   {stop}, went on after step {trial['resumed_step']}: {trial['evidence']}")
    elif trial["evidence"]:
        lines.append(f"restart   {trial['evidence']}")
    if trial["last_checkpoint"]:
        lines.append(f"end       the last checkpoints {trial['last_checkpoint']}")
    return lines
