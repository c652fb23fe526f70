"""Findings on the values and gradients that cross modules' boundaries, and on the loss between the two."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator

from samerun.core import words
from samerun.core.report import Finding
from samerun.locate import wording
from samerun.locate.attributes import AttributeDifference
from samerun.locate.batches import is_data
from samerun.locate.sides import Sides
from samerun.probe.modules.recording import Record, Recording
from samerun.probe.modules.values import rounding_limit

_RNG_FIX = "Check that both make the same draws there, or switch dropout off in both."


def forward_findings(sides: Sides, step: int, attributes: list[AttributeDifference]) -> Iterator[Finding]:
    for measure in sides.failing("forward", step):
        module = (measure["origin"] or measure)["module"]
        settings = [each for each in attributes if each.module == module]
        # Other random numbers excuse a difference, but not another rate of dropout.
        if is_data(measure) or (measure["random"] and not settings):
            continue
        name = wording.module_name(module, sides)
        if measure["draws_otherwise"]:
            cause, fix = "rng", _RNG_FIX
            sentences = [f"From the same random state, {name} draws other numbers."]
        elif _is_loss(measure, sides):
            cause, fix = "loss", None
            sentences = [f"From the same logits, the loss that {name} returns is {_figure(measure, sides)}."]
        else:
            cause, fix = "forward", None
            sentences = _forward_sentences(measure, name, sides)
        sentences += [f"{each}." for each in settings[:3]]
        fields = {"rank": measure["rank"], "fix": fix, "details": _details(measure, module, sides)}
        yield sides.finding(cause, " ".join(sentences), _step_of(measure, sides), module, **fields)


def compiled_findings(sides: Sides, step: int) -> Iterator[Finding]:
    for name, side in sides.named.items():
        for record in side.records("compiled"):
            if record["step"] == step and not record["distance"] <= record["limit"]:
                message = f"Compiled and uncompiled, {name}'s model gives values {wording.apart(record)}."
                module = record["module"] if record["module"] in sides.modules else None
                yield sides.finding("forward", message, step, module, fix="Try it without torch.compile.")


def backward_findings(sides: Sides, step: int) -> Iterator[Finding]:
    for measure in sides.failing("backward", step):
        if measure["random"]:
            continue
        module = measure["module"]
        where = wording.boundary(measure, sides)
        fields = {"rank": measure["rank"], "details": _details(measure, module, sides)}
        if measure["is_first"] or module is None:
            message = (
                f"From the same values, the loss gives {where} a gradient that is {_figure(measure, sides)}. "
                "The loss is another function, or has other targets."
            )
            yield sides.finding("loss", message, step, module, **fields)
        else:
            message = (
                f"From the same values and gradients, the backward pass of {wording.module_name(module, sides)} "
                f"gives {where} a gradient that is {_figure(measure, sides)}."
            )
            yield sides.finding("backward", message, step, module, **fields)


def cut_gradient_findings(sides: Sides, step: int) -> Iterator[Finding]:
    """Where B lacks a gradient that A has, and that a weight or the caller of the model needs."""
    for record in sides.follower.records("no_gradient"):
        is_for_caller = record["at"][0] == "" and record["side"] == "inputs"
        if record["step"] == step and (is_for_caller or sides.failing("gradients", step)):
            message = (
                f"No gradient reaches {wording.boundary(record, sides)}, as it does in {sides.a}: "
                f"{wording.module_name(record['module'], sides)} detaches it, or does not use it."
            )
            cause = "loss" if record["module"] is None else "backward"
            yield sides.finding(cause, message, step, record["module"], rank=record["rank"])


def loss_value(sides: Sides, step: int) -> str | None:
    """How the step's loss differs, if it does. It is the sum over micro-batches, and the mean or sum over ranks."""
    a, b = _losses(sides.reference, step), _losses(sides.follower, step)
    if not a or not b:
        return None
    limit = 4 * rounding_limit(max(each["epsilon"] for each in sides.records("loss")), 1)
    is_close = functools.partial(math.isclose, rel_tol=limit, abs_tol=limit / 100)
    mean_a, mean_b = sum(a) / len(a), sum(b) / len(b)
    are_both_nan = math.isnan(mean_a) and math.isnan(mean_b)
    if are_both_nan or is_close(mean_a, mean_b) or is_close(sum(a), sum(b)):
        return None
    factor = f", {wording.times(mean_b / mean_a, sides)}" if mean_a and math.isfinite(mean_b / mean_a) else ""
    return f"From the same outputs, the loss that {sides.b} differentiates is {mean_b:.6g}{factor} {mean_a:.6g}."


def _losses(side: Recording, step: int) -> list[float]:
    """For each rank. Empty if one of the losses is no scalar."""
    by_rank = defaultdict(list)
    for record in side.records("loss"):
        if record["step"] == step:
            by_rank[record["rank"]].append(record["value"])
    return [] if any(None in each for each in by_rank.values()) else list(map(sum, by_rank.values()))


def _is_loss(measure: Record, sides: Sides) -> bool:
    return sides.reference.trains and measure["at"][0] == "" and not measure["shape"] and not measure["origin"]


def _step_of(measure: Record, sides: Sides) -> int:
    """In a program that only infers, each call of the model is a step."""
    return int(measure["step" if sides.reference.trains else "number"])


def _figure(measure: Record, sides: Sides) -> str:
    if wording.is_multiple(measure):
        return wording.times(measure["factor"], sides)
    return wording.apart(measure) if math.isfinite(measure["distance"]) else "finite on one side only"


def _forward_sentences(measure: Record, name: str, sides: Sides) -> list[str]:
    origin = measure["origin"]
    sentences = [f"From the same inputs and weights, {name} gives values {wording.apart(measure)}."]
    if wording.is_multiple(measure):
        sentences.append(f"They are {wording.times(measure['factor'], sides)}.")
    if origin and "shape_a" in origin:
        sentences.append(
            f"The shape of {wording.boundary(origin, sides)} is {origin['shape']}, not {origin['shape_a']}."
        )
    clauses = []
    if origin or measure["side"] == "inputs":
        clauses.append(f"in {wording.boundary(measure, sides)}")
    site = _site(measure, (origin or measure)["module"], sides)
    if site:
        clauses.append(f"at {wording.short_site(site)}")
    first = f"; the first element that differs is {measure['first']}" if "first" in measure else ""
    if clauses:
        sentences.append(f"It shows {', '.join(clauses)}{first}.")
    if measure["differing_inputs"]:
        inputs = [f"`{role}`" for role in measure["differing_inputs"]]
        sentences.append(f"It was also given another {words.some(inputs)}.")
    if measure["is_split"] and "BatchNorm" in sides.modules.get(measure["module"], {}).get("class", ""):
        sentences.append("Its statistics depend on how the batch is split.")
    return sentences


def _site(measure: Record, module: str | None, sides: Sides) -> str:
    """The line that passes the value on, or else the start of the module's code."""
    is_own = measure["what"] == "forward" and measure["module"] == module
    return str((is_own and measure["site"]) or sides.modules.get(module or "", {}).get("site", ""))


def _details(measure: Record, module: str | None, sides: Sides) -> Record:
    details = {
        "distance": measure["distance"],
        "limit": measure["limit"],
        "site": _site(measure, module, sides) or None,
    }
    if "picture" in measure:
        where = {field: measure[field] for field in ("shape", "first", "picture")}
        details["tensor"] = {"at": wording.boundary(measure, sides), **where}
    return details
