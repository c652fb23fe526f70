"""Hyperparameters, and which modules are in training mode."""

import itertools
import math

from samerun.core import words
from samerun.core.report import Finding
from samerun.runs import variables
from samerun.runs.differences import Difference, same_setting
from samerun.runs.inventory import NEVER_SAVED, NOT_LOADED
from samerun.runs.pairs import UpdatePair

_SCHEDULER_FIX = (
    "Save scheduler.state_dict() after scheduler.step(). To restore, build the scheduler first, then load the "
    "optimizer's state and the scheduler's."
)


def hyperparameters(found: Difference) -> Finding:
    pair, name = found.pair, found.names[0]
    owner, _, setting = name.partition(".")
    label = "the learning rate" if setting == "lr" else f"`{setting}`"
    if owner == "plateau":
        label = f"ReduceLROnPlateau's {label}"
    elif f"group1.{setting}" in pair.a.settings:
        label += f" of parameter group {owner.removeprefix('group')}"
    clue = _clue(pair, name) if pair.runs.restart and owner != "plateau" else ""
    message = f"At step {pair.step}, {label} is {pair.versus(pair.a.settings[name], pair.b.settings[name])}{clue}."
    if setting != "lr" and owner != "plateau":
        return pair.finding(message, keys=found.names, fix="Save what sets this value, and load it.")
    sentence, fate = _fate(pair) if pair.runs.restart else ("", None)
    fix = _SCHEDULER_FIX + (" A rate set by hand must follow the restored step." if fate == NEVER_SAVED else "")
    return pair.finding(message + sentence, keys=found.names, fix=fix, fate=fate)


def _fate(pair: UpdatePair) -> tuple[str, str | None]:
    """A sentence to append, and the fate of the schedule's state."""
    for variable in variables.differing(pair.runs):
        begins_again = not variables.gap(variable.pair.timeline[0], variable.pair.b, variable.name)
        if begins_again and variable.is_saved:
            return f" The checkpoint holds `{variable.name}`, but that is not loaded.", NOT_LOADED
    fates = [pair.runs.inventory.fate_of_key(word) for word in ("last_epoch", "sched")]
    if pair.a.framework == "torch" and all(fate == NEVER_SAVED for fate in fates):
        return " The checkpoint holds no scheduler's state.", NEVER_SAVED
    return "", None


def mode(found: Difference) -> Finding:
    pair, names = found.pair, found.names
    modes = ["in eval mode" if names[0] in side else "in training mode" for side in (found.a, found.b)]
    more = f" (and {words.count(len(names) - 1, 'more module')})" if len(names) > 1 else ""
    message = f"At step {pair.step}, `{names[0]}`{more} is {pair.versus(*modes)}."
    fix = "Set the mode before each training step, or after both loading and every evaluation."
    return pair.finding(message, keys=names, fix=fix)


def _clue(pair: UpdatePair, name: str) -> str:
    own = [index for index, update in enumerate(pair.timeline) if update.optimizer == pair.a.optimizer]
    curve = [pair.timeline[index].settings.get(name) for index in own]
    ahead = [pair, *itertools.islice((later for later in pair.later() if later.a.optimizer == pair.a.optimizer), 7)]
    got, here = [later.b.settings.get(name) for later in ahead], own.index(pair.index)
    resumed = sum(index < pair.runs.offset for index in own)
    for start in sorted(range(len(curve)), key=lambda other: (other != here - resumed, abs(other - here))):
        if len(curve[start:]) >= min(len(got), 2) and all(map(same_setting, curve[start:], got)):
            if start == here - resumed:
                return ": the schedule began again"
            if len(set(map(str, got))) > 1:
                shift = words.count(abs(start - here), "step")
                return f": the schedule is {shift} {'ahead' if start > here else 'behind'}"
    numbers = [(x, y) for x, y in zip(curve[here:], got, strict=False) if isinstance(x, float) and isinstance(y, float)]
    ratios = [y / x for x, y in numbers if x]
    if len(ratios) > 1 and len(set(map(str, got))) > 1 and math.isclose(min(ratios), max(ratios), rel_tol=1e-6):
        return f": it stays {ratios[0]:.4g} times the right value"
    if same_setting(curve[0], got[0]):
        return ": that is its first value"
    return ": it was right at the restart, but the place in the schedule was not" if here > resumed else ""
