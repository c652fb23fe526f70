"""JAX-Toolbox baselines and Megatron-LM golden values, as baselines of one run."""

import dataclasses

import numpy as np

from samerun.core.errors import DamageError, UsageError
from samerun.core.series import Run, Series, list_names, match_name
from samerun.gating import names as naming
from samerun.gating.align import typical_gap
from samerun.gating.baseline import LARGEST_VALUE, Baseline, Gated, GoodRun, Kind, measurable
from samerun.gating.gate_results import TIME, GateResults
from samerun.gating.rules import Rules
from samerun.gating.timing import ONE_RUN_SLOWDOWN, step_times
from samerun.logs import golden

_MEGATRON_DECIMALS = 5
# The tag that JAX-Toolbox compares with its MaxText baselines.
_MAXTEXT_STEP_TIME = "perf/step_time_seconds"


def adopt(results: GateResults, theirs: Run, run: Run, named: dict[str, Kind], rules: Rules, timed: bool) -> Baseline:
    """Another tool's run as a baseline, under the new run's names. For --exact, rounds `run` as the file is rounded."""
    gated, series = {}, {}
    for name, kind in (named or _default_names(results, theirs, run, rules)).items():
        # JAX-Toolbox calls its steps a second "step times", so its users will too.
        kind = "throughput" if kind == "step_time" and naming.kind_by_name(name) == "throughput" else kind
        source = _source(theirs, name, kind)
        good, logged = measurable(theirs.series[source], kind), run.find(name)
        if not (np.abs(good.values) < LARGEST_VALUE).all():
            raise DamageError(f"{source!r} holds a value that is not finite", file=theirs.location)
        if logged and theirs.format == golden.MEGATRON_LIST:
            good = _by_position(good, logged, is_mean=source == golden.MEGATRON_MEAN_TIME)
        if source == golden.STEP_TIMES_OF_UNKNOWN_UNIT and logged:
            good = _of_unknown_unit(good, run, name, kind, theirs.location)
        elif kind != "loss" and _kind_of(source) not in (None, kind):
            good = _inverse(good)
        if logged and rules.exact and kind == "loss" and _is_rounded(theirs, good):
            rounded = [round(value, _MEGATRON_DECIMALS) for value in logged.values.tolist()]
            run.series[str(match_name(name, run.series))] = Series(logged.steps, np.array(rounded))
        gated[name], series[name] = Gated(kind, unit="s" if kind == "step_time" else None), good
    # Their times are the shell's, which a log's own times would undercut.
    time = timed or bool(theirs.seconds and not named and run.timer == "real")
    if theirs.seconds and not time:
        results.not_covered.append(f"{TIME} (--time-ratio gates it)")
    only = GoodRun(
        location=theirs.location, format=theirs.format, series=series, seconds=theirs.seconds, timer=theirs.timer
    )
    return Baseline(gated=gated, runs=[only], time=time, rules=rules)


def _default_names(results: GateResults, theirs: Run, run: Run, rules: Rules) -> dict[str, Kind]:
    """The file's training loss and speed, under the run's names for them."""
    ours, chosen = naming.usual(run), {}
    for is_loss in (True, False):
        source = _usual(theirs, is_loss)
        if source is None:
            continue
        if is_loss:
            alike = [name for name, kind in ours.items() if kind == "loss"]
        else:
            alike = [name for name, kind in ours.items() if naming.counts_steps(run, name, kind)]
        if alike and not run.find(source):
            chosen[alike[0]] = ours[alike[0]]
        elif run.find(source) or is_loss or rules.speed_ratio:
            chosen[source] = _kind_of(source) or "step_time"
        else:
            results.not_covered.append("speed (name the run's series with --step-time or --throughput)")
    if not chosen:
        raise UsageError(f"name a series to gate; the baseline has {list_names(theirs.series)}", file=theirs.location)
    return chosen


def _kind_of(source: str) -> Kind | None:
    return "step_time" if source == golden.MEGATRON_MEAN_TIME else naming.kind_by_name(source)


def _usual(theirs: Run, is_loss: bool) -> str | None:
    for name in (golden.MEGATRON_MEAN_TIME, golden.STEP_TIMES_OF_UNKNOWN_UNIT):
        if not is_loss and name in theirs.series:
            return name
    usual = naming.usual(dataclasses.replace(theirs, seconds=None))
    return next((name for name, kind in usual.items() if (kind == "loss") == is_loss), None)


def _source(theirs: Run, name: str, kind: Kind) -> str:
    """The file's series of that name, or else its usual one of that kind."""
    source = match_name(name, theirs.series) or _usual(theirs, kind == "loss")
    if source is None:
        raise UsageError(
            f"the baseline has nothing for {name!r}; it has {list_names(theirs.series)}", file=theirs.location
        )
    return source


def _of_unknown_unit(good: Series, run: Run, name: str, kind: Kind, file: str) -> Series:
    """JAX-Toolbox's `step_times` in the unit of the run's series, when the file's end-to-end time allows both units.

    JAX-Toolbox itself compares like with like: seconds for MaxText, which it logs at every step, and else steps a
    second. For any other run, the verdict must hold under both readings.
    """
    is_maxtext = typical_gap(good.steps) == 1 or name == _MAXTEXT_STEP_TIME
    if kind == ("step_time" if is_maxtext else "throughput"):
        return good
    logged = run.find(name, "s" if kind == "step_time" else None)
    assert logged
    readings = [good, _inverse(good)]
    fast, slow = sorted(readings, key=lambda series: _mean_seconds(series, kind))
    allowed = 1 + ONE_RUN_SLOWDOWN
    if allowed * _mean_seconds(fast, kind) < _mean_seconds(logged, kind) < allowed * _mean_seconds(slow, kind):
        raise UsageError(
            f"step_times may be seconds or steps a second, and {name} is too slow under just one of these readings",
            file=file,
            fix="Record a baseline of your own with samerun baseline, or gate the loss alone with --loss.",
        )
    return fast


def _mean_seconds(series: Series, kind: Kind) -> float:
    return float(1 / np.mean(1 / step_times(series.values, kind)))


def _inverse(series: Series) -> Series:
    return Series(series.steps, 1 / np.maximum(series.values, 1 / LARGEST_VALUE))


def _by_position(good: Series, logged: Series, *, is_mean: bool) -> Series:
    """Megatron-LM's lists hold every nth logged value. Positions past the run's end count on at its pace."""
    if is_mean:
        # The mean of the last two thirds of the logged times.
        steps = logged.steps[len(logged.steps) // 3 :]
        return Series(steps, np.full(len(steps), good.values[0]))
    gap = max(typical_gap(logged.steps), 1)
    if len(logged.steps) == len(good.steps) and gap == typical_gap(good.steps) > 1:
        return Series(logged.steps, good.values)
    positions = np.maximum(good.steps - good.steps[0], 0) + max(good.steps[0] - 1, 0)
    inside = np.minimum(positions, len(logged.steps) - 1)
    return Series(logged.steps[inside] + (positions - inside) * gap, good.values)


def _is_rounded(theirs: Run, good: Series) -> bool:
    is_megatron = theirs.format != golden.JAX_TOOLBOX
    return is_megatron and all(round(value, _MEGATRON_DECIMALS) == value for value in good.values.tolist())
