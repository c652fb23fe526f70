"""Good runs into a baseline."""

import math
import os
from datetime import UTC, datetime

import numpy as np

from samerun.core.errors import UsageError
from samerun.core.series import Run, Series, list_names, require_name
from samerun.gating import names as naming
from samerun.gating import nonfinite
from samerun.gating.align import band_of, typical_gap
from samerun.gating.baseline import LARGEST_VALUE, Baseline, Gated, GoodRun, Kind, measurable
from samerun.gating.rules import Rules, option
from samerun.gating.windows import windowed
from samerun.logs import Reading

_MOST_POINTS = 5000
_WINDOWS = 1000
_CLOCK_POINTS = 16
_COMMIT_VARIABLES = ("GITHUB_SHA", "CI_COMMIT_SHA", "BUILDKITE_COMMIT", "GIT_COMMIT")


def start(runs: list[Run], named: dict[str, Kind], rules: Rules, reading: Reading) -> Baseline:
    """A baseline with no runs yet."""
    first = runs[0]
    kinds = named or naming.usual(first)
    if not kinds:
        raise UsageError(
            f"no series has a usual name; the run has {list_names(first.series)}",
            file=first.location,
            fix="Name them with --loss, --step-time or --throughput.",
        )
    gated = {}
    for name, kind in kinds.items():
        name = require_name(name, first.series, first.location)
        steps = first.series[name].steps
        whole = len(steps) <= _MOST_POINTS or (kind == "loss" and rules.pointwise)
        window = 1 if whole else math.ceil(len(steps) / _WINDOWS) * typical_gap(steps)
        gated[name] = Gated(kind, window, first.units.get(name))
    time = not named and all(run.seconds for run in runs)
    return Baseline(gated=gated, runs=[], time=time, rules=rules, reading=reading)


def add(baseline: Baseline, runs: list[Run]) -> None:
    baseline.runs += [_good_run(baseline, run) for run in runs]
    for run in baseline.runs:
        if baseline.time and not run.seconds:
            raise UsageError("the run has no end-to-end time", file=run.location, fix="Give it with --e2e-time.")
    for name, gated in baseline.gated.items():
        band = band_of(baseline.series(name))
        if band is None:
            raise UsageError(f"the runs have no stretch of steps in common for {name!r}")
        if gated.kind != "loss" and not (band.values > 0).all(axis=0).any():
            raise UsageError(f"{name!r} is never above zero, so it cannot be a {option(gated.kind)}")
        if gated.kind == "loss" and baseline.rules.exact:
            differing = band.steps[(band.values != band.values[0]).any(axis=0)]
            if len(differing):
                raise UsageError(
                    f"--exact cannot hold: the runs themselves differ in {name!r}, from step {differing[0]:,}",
                    fix="Find the cause with samerun repeat, or leave out --exact.",
                )


def _good_run(baseline: Baseline, run: Run) -> GoodRun:
    kept = {}
    for name, gated in baseline.gated.items():
        own_name = require_name(name, run.series, run.location)
        logged = run.find(own_name, gated.unit)
        assert logged
        series = measurable(logged, gated.kind)
        broken = series.where(~(np.abs(series.values) < LARGEST_VALUE))
        if len(broken.steps):
            raise UsageError(
                f"{name} is {broken.values[0]} at step {broken.steps[0]:,}, so this is not a good run",
                file=run.location,
            )
        for entry in run.dropped:
            if entry.nonfinite and entry.series == own_name:
                message = f"{name} has a non-finite value that was dropped in reading, so this is not a good run"
                raise UsageError(message, file=run.location)
        kept[name] = windowed(series, gated.window)
    return GoodRun(
        location=run.location,
        format=run.format,
        series=kept,
        seconds=run.seconds and max(round(run.seconds, 6), 1e-6),
        timer=run.timer,
        clock=run.clock and _thinned(run.clock),
        nonfinite=nonfinite.summarise(run),
        dropped_nonfinite=sum(entry.nonfinite for entry in run.dropped),
        never_blank=nonfinite.never_blank(run, kept),
        recorded=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        commit=next((os.environ[name] for name in _COMMIT_VARIABLES if os.environ.get(name)), None),
    )


def _thinned(clock: Series) -> Series:
    stride = math.ceil(len(clock.steps) / _CLOCK_POINTS)
    kept = clock.where(np.arange(len(clock.steps) - 1, -1, -stride)[::-1])
    return Series(kept.steps, kept.values.round(3))
