"""From A's recording to a report, whether the programs are commands or modules in this process."""

import os
from collections.abc import Callable
from pathlib import Path

from samerun.core.errors import SamerunError
from samerun.core.report import Finding, Report, blocked
from samerun.locate import pairing
from samerun.locate.recordings import last_whole_step, open_recording
from samerun.locate.report import report_of
from samerun.locate.sides import Sides, is_failing, may_be_rounding
from samerun.probe.modules.recording import BudgetError, Recording
from samerun.probe.modules.values import FLOAT32_EPSILON
from samerun.probe.plan import ModulePlan

PairModel = Callable[[int, str], None]
"""Pairs one of B's models through its weights, given its number and the folder of B's records."""
Follow = Callable[[str, ModulePlan, PairModel], str]
"""Runs B under a name and a plan, whose folder it fills in. Gives that folder."""

_LARGER_BUDGET = "Ask for fewer --steps, use a smaller batch, or raise --disk-budget."
_NOISE_IN_FLOAT32 = 64
_NOISE_IN_NARROW_TYPES = 2


def compare(
    reference: Recording, follow: Follow, root: Path, wanted: range, *, budget: float, exact: bool, is_swapped: bool
) -> Report:
    """`wanted` are the steps that were asked for. `budget` is how many more bytes may be written."""
    names = ("B", "A") if is_swapped else ("A", "B")
    obstacles = _obstacles(reference, names[0])
    first = reference.ranks[0].process["first"]
    last = min(wanted[-1], last_whole_step(reference)) if reference.trains else wanted[-1]
    if last < wanted[0] or not last_whole_step(reference):
        if obstacles:
            raise SamerunError(obstacles[0].message, fix=obstacles[0].fix)
        raise SamerunError(f"{names[0]} ended before step {wanted[0]}")
    has_later_passes = any(recorded.number > last for recorded in reference.batches)
    if last == wanted[-1] and (reference.trains or has_later_passes):
        # What stopped the watch came after all that is wanted.
        obstacles = []
    answers = root / "pairing"
    answers.mkdir()

    def pair(index: int, folder: str) -> None:
        try:
            pairing.answer(reference, open_recording(folder), index, str(answers), budget)
        except BudgetError:
            raise SamerunError(
                "the weights in the other layout do not fit the disk budget", fix=_LARGER_BUDGET
            ) from None

    plan = ModulePlan("", first, last, budget, reference=reference.folder, answers=str(answers))
    follower = open_recording(follow("b", plan, pair))
    obstacles += _obstacles(follower, names[1])
    steps = _common_steps(reference, follower, range(wanted[0], last + 1), obstacles, names)
    went_on = any(end["reason"] == "done" for end in follower.records("end"))
    if reference.trains and last < wanted[-1] and went_on and not obstacles:
        obstacles.append(_ended_early(names, last, wanted))
    sides = Sides(reference, follower, str(answers), steps, wanted, is_swapped)
    doubtful = [each for each in sides.measures if is_failing(each) and may_be_rounding(each)]
    if doubtful:
        narrowest = max(each.get("epsilon", 0) for each in sides.measures)
        noise = max(_NOISE_IN_FLOAT32 * FLOAT32_EPSILON, _NOISE_IN_NARROW_TYPES * narrowest)
        last = max(each["step"] for each in doubtful) if reference.trains else last
        noisy = follow("b-with-noise", plan._replace(last=last, noise=noise), pair)
        sides.widen(open_recording(noisy), noise)
    return report_of(sides, obstacles, exact=exact)


def bytes_in(folder: str) -> int:
    return sum(entry.stat().st_size for entry in os.scandir(folder))


def _obstacles(side: Recording, name: str) -> list[Finding]:
    """Why the watch ended early, if it did. Raises SamerunError if it never began."""
    if not side.ranks:
        fix = "It must call a module that has weights, in Python 3.10 or later with NumPy, and keep its PYTHONPATH."
        raise SamerunError(f"{name} called no model, so there is nothing to pair", fix=fix)
    for end in side.records("end"):
        if end["reason"] == "budget":
            return [
                blocked(f"at step {end['step']}, {name}'s values no longer fit the disk budget", fix=_LARGER_BUDGET)
            ]
        if end["reason"] == "error":
            return [blocked(f"at step {end['step']}, the watch of {name} failed: {end['detail']}")]
    return []


def _common_steps(
    reference: Recording, follower: Recording, steps: range, obstacles: list[Finding], names: tuple[str, str]
) -> range:
    """Those that both programs took. If one took more, that is added to the obstacles."""
    a, b = names
    if not reference.trains:
        if follower.trains and not reference.ranks[0].process.get("forward_only"):
            obstacles.append(blocked(f"only {b} trains, so just the forward pass was compared"))
        return range(1, 2)
    if not follower.trains:
        if not follower.ranks[0].process.get("forward_only") and not obstacles:
            obstacles.append(blocked(f"only {a} trains, so just the forward pass was compared"))
        return range(1, 2)
    last = min(last_whole_step(follower), steps[-1])
    if last < steps[-1] and not obstacles:
        obstacles.append(_ended_early((b, a), last, steps))
    return range(steps[0], max(last, steps[0]) + 1)


def _ended_early(names: tuple[str, str], last: int, wanted: range) -> Finding:
    fix = f"To compare what both have, give --steps {last - wanted[0] + 1}." if last >= wanted[0] else None
    return blocked(f"{names[0]} ended after step {last}, and {names[1]} went on", fix=fix)
