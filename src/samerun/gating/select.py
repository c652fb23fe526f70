"""From a baseline file, ours or another tool's, to the baseline that one run is judged by."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from samerun.core.errors import DamageError, UnsupportedError, UsageError
from samerun.core.series import Run, Series, list_names, match_name, require_name
from samerun.gating import file as baseline_file
from samerun.gating import names as naming
from samerun.gating.align import typical_gap
from samerun.gating.baseline import LARGEST_VALUE, Baseline, Gated, GoodRun, Kind, measurable
from samerun.gating.gate_results import TIME, GateResults
from samerun.gating.rules import Rules, option
from samerun.logs import golden

_MEGATRON_DECIMALS = 5


def understand(document: Any, file: str) -> Baseline | Run:
    """Our own file as a Baseline, or another tool's as the one run that it describes."""
    if baseline_file.is_ours(document):
        return baseline_file.from_document(document, file)
    if isinstance(document, Mapping) and golden.recognises(document):
        return golden.read(document, file)
    raise UnsupportedError(
        "not a baseline of samerun, JAX-Toolbox or Megatron-LM", file=file, fix="Make one with: samerun baseline"
    )


def narrow(
    results: GateResults, stored: Baseline, named: dict[str, Kind], rules: Rules, timed: bool, file: str
) -> Baseline:
    """The stored baseline under the given rules, and with only the named series if any are named."""
    gated = {} if named else stored.gated
    for name, kind in named.items():
        found = require_name(name, stored.gated, file)
        if stored.gated[found].kind != kind:
            recorded = option(stored.gated[found].kind)
            raise UsageError(f"{name!r} was recorded as {recorded}, not {option(kind)}", file=file)
        gated[found] = stored.gated[found]
    time = timed or (stored.time and not named)
    left_out = [name for name in stored.gated if name not in gated]
    if stored.time and not time:
        left_out.append(TIME)
    results.not_covered += [f"{name} (not named)" for name in left_out]
    return dataclasses.replace(stored, gated=gated, time=time, rules=rules.over(stored.rules))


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
        if kind != "loss" and _kind_of(source) not in (None, kind):
            good = Series(good.steps, 1 / np.maximum(good.values, 1 / LARGEST_VALUE))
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
        alike = [name for name, kind in ours.items() if (kind == "loss" if is_loss else naming.counts_steps(name))]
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
    if not is_loss and golden.MEGATRON_MEAN_TIME in theirs.series:
        return golden.MEGATRON_MEAN_TIME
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
