"""What `locate` saw, what it did not, and whether that is enough for a pass."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator

from samerun.core import words
from samerun.core.report import Finding, blocked
from samerun.locate import wording
from samerun.locate.sides import Sides
from samerun.probe.modules.interface import MOST_TENSORS
from samerun.probe.modules.paths import ancestors, owner
from samerun.probe.modules.recording import Record, Recording, Unwatched

_NO_DROPOUT = "Switch dropout off in both programs, or give both the same micro-batches and ranks."
_UNWATCHED: dict[Unwatched, str] = {
    "evaluation": "passes without gradients between steps, such as evaluations",
    "later_pass": "passes without gradients after the first {watched} in a step",
    "thread": "calls from other threads",
    "traced": "calls under a tracer or a transform such as vmap",
    "many_tensors": f"any inputs or outputs of a call after the first {MOST_TENSORS}",
}


def compared_modules(sides: Sides) -> set[str]:
    """Those of the follower with a value at their own boundary that was held against the reference's."""
    return {each["at"][0] for each in sides.measures if each["what"] == "forward"}


def obstacles(sides: Sides) -> Iterator[Finding]:
    """Why the lack of an error is no pass."""
    weighted = _weighted_modules(sides)
    compared = weighted & compared_modules(sides)
    if not compared or 2 * len(compared) < len(weighted):
        message = (
            f"only {len(compared):,} of the {len(weighted):,} modules of {sides.b} that have weights could be paired"
        )
        yield blocked(message, fix="Give both programs the same weights and the same samples.")
    hiding = weighted | sides.parents | {each["module"] for each in _random_measures(sides) if not each["is_dropout"]}
    random = [module for module in _random_modules(sides) if module in hiding]
    if random:
        message = f"{words.some(list(words.fold(random)))} could not be checked: random numbers are drawn there"
        yield blocked(f"{message}, and the two programs split the batch otherwise", fix=_NO_DROPOUT)
    for record in sides.follower.records("unsettled"):
        if record["step"] in sides.steps and not sides.measured("gradients", record["step"]):
            shapes = f" Its shape is {record['shape']}, not {record['shape_a']}." if "shape_a" in record else ""
            yield blocked(f"{wording.boundary(record, sides)} differs, and nothing after it could be compared.{shapes}")
            break
    if not sides.reference.trains:
        yield from _unchecked_results(sides)
    elif any(each["step"] == sides.steps[0] and _is_nan(each["value"]) for each in sides.reference.records("loss")):
        yield blocked(f"the loss is NaN from step {sides.steps[0]} on in both programs, which hides any difference")
    if sides.steps[0] > 1 and sides.unpaired_constants:
        yield blocked(f"some of {sides.b}'s weights start out constant and have no partner, so --at cannot set them")
    has_gradients = any(each["what"] in ("backward", "gradients") for each in sides.measures)
    if sides.reference.trains and sides.follower.trains and not has_gradients:
        yield blocked("no gradient could be compared")


def covered(sides: Sides) -> list[str]:
    forward = [each for each in sides.measures if each["what"] == "forward"]
    if not forward:
        return []
    kinds = {each["what"] for each in sides.measures}
    parts = [name for name in ("forward", "backward", "gradients", "update") if name in kinds]
    steps = sides.steps if sides.reference.trains else sorted({each["number"] for each in forward})
    noun = "step" if sides.reference.trains else "call"
    span = f"{noun} {steps[0]}" if len(steps) == 1 else f"{noun}s {steps[0]} to {steps[-1]}"
    lines = [f"{words.count(len(compared_modules(sides)), 'module')} in {span}: {', '.join(parts)}"]
    limits = [each["limit"] for each in forward if each["limit"]]
    if limits:
        usual, loosest = wording.percent(statistics.median(limits)), wording.percent(max(limits))
        at_most = "" if loosest == usual else f" ({loosest} at most)"
        lines.append(f"a fault shows from {usual} of a module's values{at_most}")
    return lines


def not_covered(sides: Sides) -> list[str]:
    lines = []
    called = _called(sides)
    called_in_a = sides.reference.called_modules()
    partners = {sides.partners[module] for module in compared_modules(sides) & sides.partners.keys()}
    unpaired = ((sides.b, called - compared_modules(sides)), (sides.a, called_in_a - partners))
    for name, modules in unpaired:
        if modules:
            lines.append(f"modules of {name} that count only as part of their callers: {_folded(modules)}")
    unseen = sides.modules.keys() - sides.parents - called
    if unseen:
        lines.append(f"modules that {sides.b} never called: {_folded(unseen)}")
    for record in sides.follower.ranks[0].records["never_called"][-1:]:
        if record["classes"]:
            lines.append(f"models that {sides.b} never called, such as an EMA: {_folded(set(record['classes']))}")
    lines += _unwatched(sides)
    random = _random_modules(sides)
    if random:
        lines.append(f"{_folded(set(random))} (other random numbers)")
    if sides.unpaired_constants:
        constant = _folded(sides.unpaired_constants)
        lines.append(f"the gradients of weights that start out constant, and so have no partner: {constant}")
    if any(each.get("in_padding") for each in sides.measures):
        lines.append("padding positions, where the values differ")
    if sides.records("skipped"):
        lines.append("the gradients of a step that a loss scaler skipped, and the updates from then on")
    for name, side in sides.named.items():
        if side.ranks[0].process["compiles"]:
            rest = "but for its first forward pass" if side.records("compiled") else "which ran uncompiled"
            lines.append(f"what {name} compiles, {rest}")
    if not sides.reference.trains:
        lines.append("what the programs make of their models' last outputs")
    if sides.reference.trains and not sides.follower.trains:
        lines.append(f"the backward pass and the update, which {sides.b} does not show")
    return lines


def _unwatched(sides: Sides) -> list[str]:
    programs: dict[str, set[str]] = defaultdict(set)
    for name, side in sides.named.items():
        for record in side.records("unwatched"):
            # Where A only infers, the later passes are later steps, and were not asked for.
            is_later_step = record["reason"] == "later_pass" and not sides.reference.trains
            if record["step"] in sides.steps and not is_later_step:
                programs[_UNWATCHED[record["reason"]].format(watched=record.get("watched", 0))].add(name)
    return [f"in {' and '.join(sorted(names))}, {what}" for what, names in programs.items()]


def _unchecked_results(sides: Sides) -> Iterator[Finding]:
    """With no gradients to show a fault, what each outermost module gives must itself have been compared."""
    forward = [each for each in sides.measures if each["what"] == "forward"]
    checked = {each["at"][0] for each in forward if each["side"] == "outputs"}
    checked_in_a = {visit["partner"][0] for visit in sides.follower.records("visit") if visit["partner"]}
    unchecked = {
        sides.b: _outermost(sides.follower, _called(sides)) - checked,
        sides.a: _outermost(sides.reference, sides.reference.called_modules()) - checked_in_a,
    }
    for name, modules in unchecked.items():
        if modules:
            yield blocked(f"in {name}, the output of {_folded(modules)} could not be held against any of the other's")


def _outermost(side: Recording, called: set[str]) -> set[str]:
    """The called modules that lie within no other called one."""
    found = set()
    for model in side.records("model"):
        own = called & model["modules"].keys()
        found |= {module for module in own if own.isdisjoint(ancestors(module))}
    return found


def _called(sides: Sides) -> set[str]:
    return {visit["module"] for visit in sides.follower.records("visit")}


def _is_nan(loss: float | None) -> bool:
    return loss is not None and math.isnan(loss)


def _weighted_modules(sides: Sides) -> set[str]:
    """The follower's called modules that have weights of their own; or, if one kernel does all, the outermost."""
    owners: set[str] = set()
    for model in sides.follower.records("model"):
        owners.update(map(owner, model["shapes"]))
    return owners & _called(sides) or _outermost(sides.follower, _called(sides))


def _random_measures(sides: Sides) -> list[Record]:
    """Of the forward values that differ where both programs drew random numbers."""
    measures = []
    for step in sides.steps:
        measures += [each for each in sides.failing("forward", step) if each["random"]]
    return measures


def _random_modules(sides: Sides) -> list[str]:
    return list(dict.fromkeys(each["module"] for each in _random_measures(sides)))


def _folded(modules: set[str]) -> str:
    names = sorted((module or "the model" for module in modules), key=words.natural)
    return words.some(list(words.fold(names)))
