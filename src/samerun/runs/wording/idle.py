"""The job's variables, and differences that no step shows."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from samerun.core import words
from samerun.core.report import Finding
from samerun.runs.inventory import NOT_LOADED
from samerun.runs.observe import Observation
from samerun.runs.variables import Behaviour, Variable
from samerun.runs.wording import streams


def finding(lost: Sequence[Variable], *, saved: bool) -> Finding:
    """An error if the checkpoint holds them, and else a warning."""
    pair, names = lost[0].pair, [variable.name for variable in lost]
    message = f"The restart begins with {listed(lost, 8)}. No step that was compared depends on that."
    if saved:
        message += " The checkpoint holds the right value."
        return pair.finding(message, keys=names, fix=fix(lost), fate=NOT_LOADED)
    advice = (
        "If anything depends on it, such as when to stop or which model to keep, save and load it. Else --ignore it."
    )
    return replace(pair.finding(message, keys=names, fix=advice), severity="warning")


def lost_copy(lost: Sequence[Variable]) -> Finding:
    """No step shows whether the job needs it, so no experiment can confirm this."""
    pair, names = lost[0].pair, [variable.name for variable in lost]
    shown = words.some([f"`{name}`" for name in names])
    message = f"The restart lacks the copy of the weights that {pair.runs.names[0]} keeps in {shown}."
    message += " That the job needs it is a suspicion."
    ignore = " ".join(f"--ignore {shlex.quote(name)}" for name in names)
    fix = f"Save it in the checkpoint, and load it. If it is a scratch copy, as for evaluation, give {ignore}."
    return replace(pair.finding(message, keys=names, fix=fix), cause="weights", details={"confirmed": False})


def listed(variables: Sequence[Variable], most: int = 4) -> str:
    return words.some([_both(variable) for variable in variables], most)


def fix(variables: Sequence[Variable]) -> str:
    if all(variable.behaviour is Behaviour.BOOKKEEPING for variable in variables):
        return "Only a restart changes this, so no step may depend on it: count from the start of the whole run."
    if all(variable.is_saved for variable in variables):
        return "Load it from the checkpoint. If it may differ, leave it out with --ignore."
    return "Save it in the checkpoint, and load it."


def harmless(observation: Observation, differing: list[Variable]) -> list[str]:
    reasons = dict(observation.excused)
    for variable in differing:
        if variable.behaviour is Behaviour.PASSING and variable.is_own:
            reasons[variable.name] = "it comes right again by itself"
    notes = []
    for reason in dict.fromkeys(reasons.values()):
        names = words.fold(name for name, why in reasons.items() if why == reason)
        notes.append(f"{words.some([streams.label_or_name(name) for name in names])} differed, but {reason}")
    return notes


def _both(variable: Variable) -> str:
    right, found = (f"{value:.6g}" if isinstance(value, float) else str(value) for value in variable.values)
    if variable.is_absent:
        return f"`{variable.name}` (not set)"
    if variable.is_copy or right == found == "None":
        return f"`{variable.name}` (empty)"
    if variable.is_array or right.startswith("text") or right.partition(" (")[0] == found.partition(" (")[0]:
        return f"`{variable.name}` (other contents)"
    return f"`{variable.name}` ({found.partition(' (')[0]}, not {right.partition(' (')[0]})"
