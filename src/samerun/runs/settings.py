"""Hyperparameters, and which modules are in training mode."""

import math
from collections.abc import Iterator
from typing import Any

from samerun.core import words
from samerun.core.report import Finding
from samerun.runs.inventory import NEVER_SAVED
from samerun.runs.pairs import Pair
from samerun.traces import summaries

_SCHEDULER_FIX = (
    "Save scheduler.state_dict() after scheduler.step(). To restore, build the scheduler first, then load the "
    "optimizer's state and the scheduler's."
)
_COUNTERS = ("step", "steps", "k", "t")


def differing_settings(pair: Pair, *, exact: bool = True) -> list[str]:
    """Unless the runs are still `exact`, a rate that follows the loss may rightly differ."""
    a, b = pair.a.settings, pair.b.settings
    names = [name for name in a if name in b and not _equal(a[name], b[name]) and not pair.runs.ignored(name)]
    if not exact and "plateau.best" in a:
        return [name for name in names if not name.startswith("plateau.") and not name.endswith(".lr")]
    return names


def follows_from_lost_optimizer(pair: Pair) -> bool:
    """The rate is in the optimizer's state_dict. If the schedule keeps its shape, it was not lost as well."""
    if not (pair.is_optimizers_first and pair.a.state and not pair.b.state):
        return False
    later = [at for at in pair.later() if at.a.optimizer == pair.a.optimizer]
    for name in differing_settings(pair):
        rates = [(at.a.settings.get(name), at.b.settings.get(name)) for at in later]
        if not name.endswith(".lr") or not all(isinstance(rate, float) for both in rates for rate in both):
            return False
        ratios = [y / x for x, y in rates if x and y is not None]
        if not ratios or not math.isclose(min(ratios), max(ratios), rel_tol=1e-6):
            return False
        if ratios[0] != 1 and len({x for x, _ in rates}) == 1:
            return False
    return bool(differing_settings(pair))


def hyperparameters(pair: Pair, *, exact: bool) -> Iterator[Finding]:
    if not (names := differing_settings(pair, exact=exact)) or pair.a.optimizer != pair.b.optimizer:
        return
    name = names[0]
    owner, _, setting = name.partition(".")
    label = "the learning rate" if setting == "lr" else f"`{setting}`"
    if owner == "plateau":
        label = f"ReduceLROnPlateau's {label}"
    elif f"group1.{setting}" in pair.a.settings:
        label += f" of parameter group {owner.removeprefix('group')}"
    clue = _clue(pair, name) if pair.runs.restart and owner != "plateau" else ""
    message = f"At step {pair.step}, {label} is {pair.versus(pair.a.settings[name], pair.b.settings[name])}{clue}."
    if setting in _COUNTERS:
        yield pair.finding("optimizer", message, keys=names, fix="Save optimizer.state_dict(), and load it.")
    elif setting != "lr" and owner != "plateau":
        yield pair.finding("hyperparameters", message, keys=names, fix="Save what sets this value, and load it.")
    elif pair.runs.restart and pair.runs.inventory.fate_of_key("last_epoch") == NEVER_SAVED:
        message += " The checkpoint holds no scheduler's state."
        fix = f"{_SCHEDULER_FIX} A rate set by hand must follow the restored step."
        yield pair.finding("hyperparameters", message, keys=names, fix=fix, fate=NEVER_SAVED)
    else:
        yield pair.finding("hyperparameters", message, keys=names, fix=_SCHEDULER_FIX)


def mode(pair: Pair, idle: set[str]) -> Iterator[Finding]:
    """Most modules do the same in either mode, and scripts leave them either way. `idle` gathers those."""
    sides = [(x.evaluating, y.evaluating) for x, y in pair.calls if x.module == y.module]
    for a, b in sides or [(pair.a.evaluating, pair.b.evaluating)]:
        if names := [name for name in dict.fromkeys(a + b) if (name in a) != (name in b) and name not in idle]:
            if pair.forward_differs or summaries.distance(pair.a.buffers, pair.b.buffers) > pair.runs.tolerance:
                yield _mode_finding(pair, names, names[0] in a)
                return
            idle.update(names)


def other_modes(pair: Pair) -> Iterator[Finding]:
    """Of models whose calls are not seen, such as a teacher, or that do not seem to mind: blamed if nothing else is."""
    a, b = pair.a.evaluating, pair.b.evaluating
    models = {name.partition(".")[0] for name in pair.a.weights.keys() & pair.b.weights.keys()}
    if names := [name for name in a + b if (name in a) != (name in b) and name.partition(".")[0] in models]:
        yield _mode_finding(pair, names, names[0] in a)


def _mode_finding(pair: Pair, names: list[str], evaluating: bool) -> Finding:
    modes = ("in eval mode", "in training mode")[:: 1 if evaluating else -1]
    more = f" (and {words.count(len(names) - 1, 'more module')})" if len(names) > 1 else ""
    message = f"At step {pair.step}, `{names[0]}`{more} is {pair.versus(*modes)}."
    fix = "Set the mode before each training step, or after both loading and every evaluation."
    return pair.finding("mode", message, keys=names, fix=fix)


def _equal(a: Any, b: Any) -> bool:
    """A closed form and a recurrence give the same schedule to the last few bits of a double."""
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_equal, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-11)
    return bool(a == b or (not a and not b))


def _clue(pair: Pair, name: str) -> str:
    own = [index for index, update in enumerate(pair.timeline) if update.optimizer == pair.a.optimizer]
    curve = [pair.timeline[index].settings.get(name) for index in own]
    ahead = [pair, *(later for later in pair.later() if later.a.optimizer == pair.a.optimizer)][:8]
    got, here = [later.b.settings.get(name) for later in ahead], own.index(pair.index)
    resumed = sum(index < pair.runs.offset for index in own)
    for start in sorted(range(len(curve)), key=lambda other: (other != here - resumed, abs(other - here))):
        if len(curve[start:]) >= min(len(got), 2) and all(map(_equal, curve[start:], got)):
            if start == here - resumed:
                return ": the schedule began again"
            if len(set(map(str, got))) > 1:
                shift = words.count(abs(start - here), "step")
                return f": the schedule is {shift} {'ahead' if start > here else 'behind'}"
    numbers = [(x, y) for x, y in zip(curve[here:], got, strict=False) if isinstance(x, float) and isinstance(y, float)]
    ratios = [y / x for x, y in numbers if x]
    if len(ratios) > 1 and len(set(map(str, got))) > 1 and math.isclose(min(ratios), max(ratios), rel_tol=1e-6):
        return f": it stays {ratios[0]:.4g} times the right value"
    if _equal(curve[0], got[0]):
        return ": that is its first value"
    return ": it was right at the restart, but the place in the schedule was not" if here > resumed else ""
