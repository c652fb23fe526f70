"""What an experiment showed, or that a finding is only a suspicion."""

from collections.abc import Sequence
from dataclasses import replace

from samerun.core import words
from samerun.core.report import Finding
from samerun.runs import wording
from samerun.runs.confirm import Cures, Result
from samerun.runs.suspects import Suspect
from samerun.runs.wording import streams

_SUBJECTS = {
    "ties": "the ties",
    "weights": "the weights",
    "buffers": "the buffers",
    "optimizer": "the optimizer's state",
    "scaler": "the scaler's state",
    "schedule": "each step's hyperparameters",
    "modes": "the modes",
    "gradients": "the gradients and their flags",
}


def findings(suspect: Suspect, cures: Cures) -> list[Finding]:
    """Putting back what differs removes that difference in any case. It is proof once whole steps then match."""
    worded = wording.findings(suspect)
    if suspect.found[0].pair.step not in cures.result.matched:
        return [unproved(finding, tried=True) for finding in worded]
    told = sentence(_subject(suspect), cures.result, alone=len(cures.cured) == 1)
    return [
        replace(finding, message=f"{finding.message} {told}", details={**finding.details, "confirmed": True})
        for finding in worded
    ]


def sentence(subject: str, result: Result, *, alone: bool = True) -> str:
    steps, runs = result.matched, result.runs
    span = f"steps {steps[0]} to {steps[-1]} match" if len(steps) > 1 else f"step {steps[0]} matches"
    how = "to rounding" if result.observation.rounding or runs.handover else "bit for bit"
    return f"With {subject} put back{'' if alone else ', and the other causes mended'}, {span} {how}."


def unproved(finding: Finding, *, tried: bool) -> Finding:
    why = "no experiment cured the run" if tried else "no experiment was made"
    message = f"{finding.message} That this is the cause is a suspicion: {why}."
    return replace(finding, message=message, details={**finding.details, "confirmed": False})


def quoted(names: Sequence[str]) -> str:
    return words.some([f"`{name}`" for name in words.fold(names)])


def _subject(suspect: Suspect) -> str:
    remedy = suspect.remedies[0]
    with_batch = " and the first batch" if any(other.part == "batch" for other in suspect.remedies[1:]) else ""
    if remedy.part in ("streams", "draws"):
        return " and ".join(map(streams.label, remedy.names)) + with_batch
    if remedy.part == "variables":
        return quoted(remedy.names) + with_batch
    if remedy.part == "batch":
        return "the right batches" if remedy.every_step else "the first step's inputs"
    return _SUBJECTS[remedy.part]
