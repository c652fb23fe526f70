"""The fixed rules. They keep the warm-up, and those for the loss are two-sided."""

import numpy as np

from samerun.core import words
from samerun.core.series import Floats, Series
from samerun.gating.align import Band, Paired
from samerun.gating.baseline import Kind
from samerun.gating.factor import constant_factor
from samerun.gating.gate_results import GateResults, percent
from samerun.gating.rules import Rules


def exact(results: GateResults, name: str, whole: Band, paired: Paired) -> None:
    if (whole.values != whole.values[0]).any():
        results.block(f"The baseline's own runs differ in {name}, so --exact cannot hold.", "Leave out --exact.")
        return
    same_step = paired.run.steps == paired.band.steps
    differing = np.flatnonzero(same_step & (paired.run.values != paired.band.center))
    count = len(differing)
    if not results.measure(name, "steps that differ (exact)", count, 0, (f"{count:,}", "0"), not count):
        first = differing[0]
        step = int(paired.run.steps[first])
        found, wanted = float(paired.run.values[first]), float(paired.band.center[first])
        message = f"{name} is {found!r} at step {step:,}, and the baseline's is {wanted!r}"
        results.fail("loss", name, f"{message}; {count:,} of {words.count(int(same_step.sum()), 'step')} differ.", step)
    lacking = np.setdiff1d(whole.steps, paired.run.steps)
    if len(lacking) and not results.errors(name):
        message = f"{name} has no value at step {lacking[0]:,}, and --exact needs every step of the baseline."
        results.fail("missing", name, message, int(lacking[0]))


def tolerance(results: GateResults, name: str, paired: Paired, rules: Rules) -> Floats:
    """Apply --rtol and --atol, and return the distance that they allow at each point."""
    center, steps = paired.band.center, paired.run.steps
    allowed: Floats = (rules.atol or 0) + (rules.rtol or 0) * np.abs(center)
    distance = paired.moved - center
    outside = np.flatnonzero(~(np.abs(distance) <= allowed))
    worst = int(np.nan_to_num(np.abs(distance) / allowed, nan=0).argmax())
    measured, limit = float(distance[worst]), float(allowed[worst])
    text = f"{measured:+.3g}", f"within {limit:.3g}"
    if rules.rtol is not None and center[worst]:
        measured, limit = measured / abs(center[worst]), limit / abs(center[worst])
        text = percent(measured), f"within {percent(limit, '')}"
    rule = f"farthest point (step {steps[worst]:,})"
    if not results.measure(name, rule, measured, limit, text, not len(outside)):
        first = int(outside[0])
        message = (
            f"{name} leaves the tolerance at step {steps[first]:,}, with {paired.moved[first]:.6g} against the "
            f"baseline's {center[first]:.6g}; {len(outside):,} of {words.count(len(steps), 'step')} lie outside."
        )
        results.fail("loss", name, message + constant_factor(paired, first), int(steps[first]))
    return allowed


def final_loss(results: GateResults, name: str, run: Series, highest: float) -> None:
    final = float(run.values[-1])
    text = f"{final:.6g}", f"<= {highest:.6g}"
    if not results.measure(name, "final value", final, highest, text, final <= highest):
        results.fail("loss", name, f"{name} ends at {final:.6g}, above the limit of {highest:.6g}.", run.end)


def speed_ratio(results: GateResults, name: str, kind: Kind, whole: Band, run: Series, least: float) -> None:
    good = _mean_speed(whole.values[:, whole.steps <= max(run.end, whole.steps[0])], kind)
    if not good > 0:
        results.block(f"The baseline's {name} is never above zero.")
        return
    within_baseline = run.steps <= max(whole.steps[-1], run.steps[0])
    ratio = _mean_speed(run.values[within_baseline], kind) / good
    if not results.measure(name, "mean speed ratio", ratio, least, (f"{ratio:.3f}", f"> {least:g}"), ratio > least):
        message = f"By {name}, the mean speed is {ratio:.3f} of the baseline's, and must be above {least:g}."
        results.fail("speed", name, message)


def _mean_speed(values: Floats, kind: Kind) -> float:
    speeds = values if kind == "throughput" else 1 / values[values > 0]
    return float(speeds.mean()) if speeds.size else 0.0
