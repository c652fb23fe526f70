"""The findings of all steps, in order of execution. A fault is told once, and what it explains is left out."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator

from samerun.core import words
from samerun.core.report import Finding
from samerun.locate import batches, boundaries, weights, wording
from samerun.locate.attributes import AttributeDifference, differing_attributes
from samerun.locate.sides import Sides, is_failing
from samerun.probe.modules.paths import ancestors, owner
from samerun.probe.modules.recording import Record

_MOST_ATTRIBUTES = 5


def findings_of(sides: Sides, *, exact: bool) -> list[Finding]:
    attributes = differing_attributes(sides)
    judge = _Judge(sides, attributes)
    for step in sides.steps:
        judge.step(step)
        # Weights that have no partner cannot be set to A's, so a fault leaves them behind for every later step.
        if judge.has_errors and sides.unpaired_constants:
            break
    findings = list(judge.findings.values())
    if exact and not judge.has_errors:
        findings += _first_inexact(sides)
    blamed = set(map(sides.module_of, findings))
    findings += _attribute_warnings(sides, [each for each in attributes if each.module not in blamed])
    findings += _odd_layers(sides, blamed)
    return sorted(findings, key=lambda finding: finding.severity != "error")


class _Judge:
    def __init__(self, sides: Sides, attributes: list[AttributeDifference]) -> None:
        self.findings: dict[object, Finding] = {}
        self._sides = sides
        self._attributes = attributes
        self._told: dict[str, set[str]] = defaultdict(set)
        """For each cause, the weights that a finding has named."""
        for position, finding in enumerate(weights.starting_findings(sides)):
            self.findings["weights", position] = finding

    @property
    def has_errors(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings.values())

    def step(self, step: int) -> None:
        sides = self._sides
        self._keep(list(weights.drift_findings(sides, step)))
        inputs = self._keep([*batches.data_findings(sides, step), *batches.rng_findings(sides, step)])
        has_other_data = any(finding.cause == "data" for finding in inputs)
        forward = list(boundaries.forward_findings(sides, step, self._attributes))
        if has_other_data:
            forward = [finding for finding in forward if finding.cause != "loss"]
        self._keep(forward or list(boundaries.compiled_findings(sides, step)))
        if not sides.follower.trains:
            return
        faulty = {self._sides.module_of(finding) for finding in forward}
        backward = self._backward(step, faulty)
        loss = [finding for finding in [*forward, *backward] if finding.cause == "loss"]
        backward = [finding for finding in backward if finding.cause != "loss"]
        faulty |= set(map(self._sides.module_of, backward))
        gradients = [] if has_other_data or loss else self._gradients(step, faulty)
        if not has_other_data:
            self._keep(self._loss(step, loss, bool(gradients)))
        self._keep([*backward, *gradients])
        self._updates(step, faulty, has_other_data)

    def _backward(self, step: int, faulty: set[str | None]) -> list[Finding]:
        """Findings on gradients at boundaries, but not in faulty modules, nor in callers that pass a fault on."""
        cuts = list(boundaries.cut_gradient_findings(self._sides, step))
        unfed = {self._sides.module_of(cut) for cut in cuts} | (faulty if self._sides.pairings else set())
        explained = {module for module in faulty if module is not None}
        callers: set[str] = set()
        for module in unfed:
            callers.update(ancestors(module or ""))
        found = list(boundaries.backward_findings(self._sides, step))
        found = [each for each in found if each.cause == "loss" or self._sides.module_of(each) not in callers]
        return [each for each in (*cuts, *found) if self._sides.module_of(each) not in explained]

    def _gradients(self, step: int, faulty: set[str | None]) -> list[Finding]:
        """Findings on the weights' gradients, but for those that a `faulty` module explains."""
        sides = self._sides
        random = {each["module"] for each in sides.failing("forward", step) if each["random"]}
        explained = faulty | random
        failing = sides.failing("gradients", step)
        failing = [each for each in failing if owner(each["name"]) not in explained]
        failing = [each for each in failing if each["is_fed"] or not explained]
        if faulty and any(record["step"] == step for record in sides.follower.records("no_gradient")):
            failing = [each for each in failing if each["lacking"] != "b"]
        if (faulty or weights.clip_limits(sides, step)) and weights.was_clipped(sides, step):
            failing = [each for each in failing if not each.get("beyond_factor", math.inf) <= each["limit"]]
        if failing:
            return list(weights.gradient_findings(sides, step, self._new("gradients", failing)))
        return [] if explained else list(weights.clip_findings(sides, step))

    def _loss(self, step: int, found: list[Finding], gradients_differ: bool) -> list[Finding]:
        """One finding on the loss at most. Another value is an error only if the gradients differ too."""
        sentence = boundaries.loss_value(self._sides, step)
        if found or sentence is None:
            return found[:1]
        if gradients_differ:
            return [self._sides.finding("loss", sentence, step)]
        is_split = not all(batch["is_whole"] for batch in self._sides.follower.records("batch"))
        if is_split or any(finding.cause == "gradients" for finding in self.findings.values()):
            return []
        return [self._sides.finding("loss", f"{sentence} The gradients agree.", step, severity="warning")]

    def _updates(self, step: int, faulty: set[str | None], has_other_data: bool) -> None:
        settings = self._keep(list(weights.setting_findings(self._sides, step)))
        # Other settings leave other optimizer state behind.
        for finding in settings:
            self._told["update"].update(finding.keys)
        is_sound = not (faulty or has_other_data or self._sides.failing("gradients", step))
        failing = [each for each in self._sides.failing("update", step) if each["has_equal_gradient"] or is_sound]
        self._keep(list(weights.update_findings(self._sides, step, self._new("update", failing))))

    def _new(self, cause: str, measures: list[Record]) -> list[Record]:
        new = [each for each in measures if each["name"] not in self._told[cause]]
        self._told[cause].update(each["name"] for each in measures)
        return new

    def _keep(self, findings: list[Finding]) -> list[Finding]:
        """Store those that were not found before. Returns the errors among them, new or not."""
        for finding in findings:
            place = self._sides.module_of(finding) if finding.cause != "loss" else None
            keys = tuple(finding.keys) if finding.cause in ("gradients", "update") else ()
            identity = finding.cause, finding.severity, place, keys, finding.details.get("setting")
            self.findings.setdefault(identity, finding)
        return [finding for finding in findings if finding.severity == "error"]


def _first_inexact(sides: Sides) -> Iterator[Finding]:
    by_step = sorted(sides.measures, key=lambda each: each["step"])
    first = next((each for each in by_step if each["distance"] and not each.get("random")), None)
    if first is None:
        return
    if "name" in first:
        module = owner(first["name"])
        what = {"gradients": "the gradient of ", "update": "the update of "}.get(first["what"], "") + first["name"]
    else:
        module = first["module"]
        what = wording.boundary(first, sides)
        if first["what"] == "backward":
            what = f"the gradient of {what}"
    message = f"The first value that differs at all is {what}, by {wording.percent(first['distance'])}."
    yield sides.finding("rounding", message, first["step"], module, rank=first["rank"], fix="Leave out --exact.")


def _attribute_warnings(sides: Sides, attributes: list[AttributeDifference]) -> Iterator[Finding]:
    groups = defaultdict(list)
    for each in attributes:
        groups[each.name, repr(each.a), repr(each.b)].append(each)
    for first, *others in list(groups.values())[:_MOST_ATTRIBUTES]:
        likewise = f", and likewise in {words.count(len(others), 'more module')}" if others else ""
        finding = sides.finding("forward", f"In {sides.b}, {first}{likewise}.", sides.steps[0], first.module)
        yield dataclasses.replace(finding, severity="warning", step=None, keys=[each.key for each in (first, *others)])


def _odd_layers(sides: Sides, blamed: set[str | None]) -> Iterator[Finding]:
    """Warn of a module that differs within rounding, if the same module of every other layer agrees bit for bit."""
    families: dict[str, dict[str, float]] = defaultdict(dict)
    for each in sides.measures:
        if each["what"] == "forward" and each["module"] and not is_failing(each):
            family = families[words.INDEX.sub("#", each["module"], count=1)]
            family[each["module"]] = max(family.get(each["module"], 0), each["distance"])
    for family in families.values():
        differing = [module for module, distance in family.items() if distance]
        if len(differing) == 1 and len(family) > 2 and differing[0] not in blamed:
            message = (
                f"{differing[0]} gives values {wording.percent(family[differing[0]])} apart. Rounding allows that, but "
                f"its like in the other {len(family) - 1} layers agree bit for bit."
            )
            finding = sides.finding("forward", message, sides.steps[0], differing[0], severity="warning")
            yield dataclasses.replace(finding, step=None)
