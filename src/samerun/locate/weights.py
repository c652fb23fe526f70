"""Findings on the weights: how they start, their gradients, the optimizer's settings, and the update."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from samerun.core import words
from samerun.core.report import Finding, blocked
from samerun.locate import wording
from samerun.locate.sides import Sides, is_failing
from samerun.probe.modules.paths import owner
from samerun.probe.modules.recording import Record, Recording

_SETTING_TOLERANCE = 1e-6


def starting_findings(sides: Sides) -> Iterator[Finding]:
    starts = [each for each in sides.measures if each["what"] == "weights" and each["step"] < sides.steps.stop]
    failing = sorted(filter(is_failing, starts), key=lambda each: each["step"])
    if failing:
        first = failing[0]
        if "shapes" in first:
            how = f"has the shape {first['shapes'][1]}, not {first['shapes'][0]}"
        elif wording.is_multiple(first):
            how = f"is {wording.times(first['factor'], sides)}"
        else:
            how = f"is {wording.percent(first['distance'])} from {sides.a}'s"
        names = _names(failing)
        message = f"{sides.b} starts with {words.count(len(names), 'other weight')}: {first['name']} {how}."
        fix = f"Give both the same seed or checkpoint. {sides.b} was given {sides.a}'s weights, to look further."
        yield _about(sides, "weights", message, first["step"], failing, fix=fix)
    for pairing in sides.pairings:
        for side, other, keys in ((sides.b, sides.a, pairing["only_b"]), (sides.a, sides.b, pairing["only_a"])):
            if keys:
                message = (
                    f"{side} has {words.count(len(keys), 'weight')} whose values {other} lacks: {words.some(keys)}."
                )
                module = owner(keys[0]) if side == sides.b else None
                yield sides.finding("weights", message, 1, module, keys=keys)


def drift_findings(sides: Sides, step: int) -> Iterator[Finding]:
    failing = sides.failing("drift", step)
    if failing:
        worst = max(failing, key=lambda each: each["distance"])
        message = (
            f"Before step {step}, the weights had drifted up to {wording.percent(worst['distance'])} apart, in "
            f"{worst['name']}. {sides.b} was given {sides.a}'s weights and optimizer state there."
        )
        yield sides.finding("weights", message, step, severity="warning")


def gradient_findings(sides: Sides, step: int, failing: list[Record]) -> Iterator[Finding]:
    """`failing` are those that no fault in a module explains."""
    for side, other, lacking in ((sides.b, sides.a, "b"), (sides.a, sides.b, "a")):
        group = [each for each in failing if each["lacking"] == lacking]
        if group:
            message = f"{side} has no gradient for {_listed(group)}, as {other} has."
            yield _about(sides, "gradients", message, step, group)
    group = [each for each in failing if not each["lacking"]]
    if not group:
        return
    worst = max(group, key=lambda each: each["distance"])
    subject = f"From the same values and gradients, the gradients of {_listed(group)}"
    factor = _common_factor(group)
    if _differ_between_ranks(sides, step, group):
        message = f"The gradients of {_listed(group)} are not reduced across ranks: each rank has its own."
    elif factor is not None:
        message = f"{subject} are {wording.times(factor, sides)}."
    else:
        message = f"{subject} {_differ(worst)}."
        factors = sorted({round(each["loss_factor"], 3) for each in sides.measured("backward", step)} - {1.0})
        if len(factors) > 1:
            message += f" The micro-batches count from {factors[0]:g} to {factors[-1]:g} times as much as in {sides.a}."
    clips = [bool(_clips(side, step)) for side in (sides.reference, sides.follower)]
    if clips[0] != clips[1]:
        message += f" Only {sides.a if clips[0] else sides.b} calls clip_grad_norm_."
    yield _about(sides, "gradients", message + _other_ties(sides), step, group)


def _other_ties(sides: Sides) -> str:
    """A sentence, if only one side ties weights."""
    a, b = (_ties(side) for side in (sides.reference, sides.follower))
    if bool(a) == bool(b):
        return ""
    name, first = next(iter((a or b).items()))
    return f" Only {sides.a if a else sides.b} ties {name} to {first}."


def _ties(side: Recording) -> dict[str, str]:
    ties = {}
    for model in side.records("model"):
        ties.update(model["tied"])
    return ties


def clip_findings(sides: Sides, step: int) -> Iterator[Finding]:
    """Where the norms before clipping differ. Afterwards a multiple of the right gradients would look right."""
    limit = max((each["limit"] for each in sides.measured("gradients", step)), default=math.inf)
    in_a, in_b = _clips(sides.reference, step), _clips(sides.follower, step)
    if len(in_a) != len(in_b):
        return
    for a, b in zip(in_a, in_b, strict=True):
        if a["norm"] and math.isfinite(a["norm"]) and not math.isclose(a["norm"], b["norm"], rel_tol=limit):
            message = f"Before clipping, the norm of the gradients is {wording.times(b['norm'] / a['norm'], sides)}."
            yield sides.finding("gradients", message, step)


def setting_findings(sides: Sides, step: int) -> Iterator[Finding]:
    """The optimizer's settings that differ: any number, and a switch such as `foreach` if the update shows it."""
    a, b = _settings(sides.reference, step), _settings(sides.follower, step)
    moved_otherwise = {each["name"] for each in sides.failing("update", step)}
    numbers, switches = defaultdict(list), defaultdict(list)
    for name, ours in b.items():
        theirs = a.get(sides.source_of(name), {})
        for setting in ours.keys() & theirs.keys() - {"initial_lr"}:
            values = theirs[setting], ours[setting]
            difference = setting, words.brief(values[0]), words.brief(values[1])
            if _is_same_setting(*values):
                continue
            if all(map(_is_number, values)):
                numbers[difference].append(name)
            elif name in moved_otherwise:
                switches[difference].append(name)
    for (setting, in_a, in_b), names in sorted((numbers or switches).items()):
        which = "" if len(names) == len(b) else f", for {words.count(len(names), 'weight')}"
        message = f"{setting} is {in_b} in {sides.b} and {in_a} in {sides.a}{which}."
        yield sides.finding("hyperparameters", message, step, keys=names, details={"setting": setting})
    yield from _clip_setting_findings(sides, step)


def clip_limits(sides: Sides, step: int) -> tuple[float, float] | None:
    """The norms at which A and B clip, if both do, and at different ones."""
    for first, second in zip(_clips(sides.reference, step), _clips(sides.follower, step), strict=False):
        if first["max_norm"] != second["max_norm"]:
            return first["max_norm"], second["max_norm"]
    return None


def _clip_setting_findings(sides: Sides, step: int) -> Iterator[Finding]:
    """Another norm to clip at is an error. One side not clipping is only a warning, as it may clip by hand."""
    a, b = _clips(sides.reference, step), _clips(sides.follower, step)
    details = {"setting": "max_norm"}
    limits = clip_limits(sides, step)
    if limits:
        message = f"{sides.b} clips gradients at {limits[1]:g}, and {sides.a} at {limits[0]:g}."
        yield sides.finding("hyperparameters", message, step, details=details)
    elif bool(a) != bool(b) and not was_clipped(sides, step) and math.isfinite((a or b)[0]["max_norm"]):
        message = (
            f"Only {sides.a if a else sides.b} calls clip_grad_norm_. The gradients stayed below its norm of "
            f"{(a or b)[0]['max_norm']:g} here, but may not later."
        )
        yield sides.finding("hyperparameters", message, step, severity="warning", details=details)


def update_findings(sides: Sides, step: int, failing: list[Record]) -> Iterator[Finding]:
    """`failing` are those that no earlier fault explains."""
    if not failing:
        return
    unfed = [each for each in sides.measured("update", step) if not each["is_fed"]]
    is_sure = any(each["is_fed"] or not each["factor"] or not each["norm"] for each in failing)
    if not is_sure and 2 * len(failing) < len(unfed):
        yield blocked(
            f"At step {step}, the update of {_listed(failing)} differs. No torch optimizer holds them, so they could "
            "not be given equal gradients, and a rule like Adam's turns rounding into such differences."
        )
        return
    factor = _common_factor(failing)
    if all(abs(each["factor"]) < min(each["limit"], 0.1) for each in failing):
        message = f"{sides.b} leaves {_listed(failing)} unchanged, and {sides.a} does not."
    elif factor is not None:
        message = f"From the same gradients, the update of {_listed(failing)} is {wording.times(factor, sides)}."
    else:
        worst = max(failing, key=lambda each: each["distance"])
        message = f"From the same gradients, the updates of {_listed(failing)} {_differ(worst)}."
    a, b = _optimizers(sides.reference), _optimizers(sides.follower)
    if a != b and a and b:
        message += f" {sides.b} uses {' and '.join(b)}, and {sides.a} {' and '.join(a)}."
    yield _about(sides, "update", message, step, failing)


def _optimizers(side: Recording) -> list[str]:
    return sorted({each["optimizer"] for each in side.records("update")})


def _differ(worst: Record) -> str:
    if not math.isfinite(worst["distance"]):
        return "are finite on one side only"
    return f"are up to {wording.apart(worst)}" if worst["limit"] else "differ"


def _about(sides: Sides, cause: str, message: str, step: int, measures: list[Record], **fields: Any) -> Finding:
    """A finding on the weights of these measures. It names a module if they are of just one."""
    names = _names(measures)
    owners = set(map(owner, names))
    return sides.finding(cause, message, step, owners.pop() if len(owners) == 1 else None, keys=names, **fields)


def _names(measures: list[Record]) -> list[str]:
    return list(dict.fromkeys(each["name"] for each in measures))


def _listed(measures: list[Record]) -> str:
    names = _names(measures)
    return " and ".join(names) if len(names) <= 2 else words.count(len(names), "weight")


def _common_factor(measures: list[Record]) -> float | None:
    """The one factor that explains all of them, if any. Tensors so small that they are mostly rounding do not count."""
    telling = [each for each in measures if each.get("share", 1) == 1]
    if not telling or not all(each["beyond_factor"] <= 4 * each["limit"] for each in telling):
        return None
    factor: float = statistics.median(each["factor"] for each in telling)
    return factor if all(math.isclose(each["factor"], factor, rel_tol=4 * each["limit"]) for each in telling) else None


def _differ_between_ranks(sides: Sides, step: int, failing: list[Record]) -> bool:
    norms = defaultdict(list)
    for each in sides.measured("gradients", step):
        if each.get("own_norm") is not None:
            norms[each["name"]].append(each["own_norm"])
    return any(len(set(norms[name])) > 1 for name in _names(failing))


def was_clipped(sides: Sides, step: int) -> bool:
    clips = _clips(sides.reference, step) + _clips(sides.follower, step)
    return any(clip["norm"] > clip["max_norm"] for clip in clips)


def _clips(side: Recording, step: int) -> list[Record]:
    return [each for each in side.ranks[0].records["clip"] if each["step"] == step]


def _settings(side: Recording, step: int) -> dict[str, Record]:
    """By weight."""
    settings = {}
    for update in reversed(side.records("update")):
        if update["step"] == step:
            settings.update(update["settings"])
    return settings


def _is_number(value: Any) -> bool:
    return all(map(_is_number, value)) if isinstance(value, list) else type(value) in (int, float)


def _is_same_setting(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_is_same_setting, a, b))
    if _is_number(a) and _is_number(b) and not isinstance(a, list) and not isinstance(b, list):
        return math.isclose(a, b, rel_tol=_SETTING_TOLERANCE)
    return bool(a == b)
