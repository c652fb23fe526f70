"""JAX-Toolbox baselines and Megatron-LM golden values, each read as one run."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from samerun.core.errors import DamageError
from samerun.core.series import MOST_SECONDS, Run, Series
from samerun.logs import limits
from samerun.logs.points import build_run, whole_steps

JAX_TOOLBOX, MEGATRON, MEGATRON_LIST = "jax-toolbox", "megatron", "megatron-list"
MEGATRON_MEAN_TIME = "iteration_timing_avg"
# JAX-Toolbox's `step_times` are steps a second for T5x and PAX, and seconds for MaxText. The file does not say which.
STEP_TIMES_OF_UNKNOWN_UNIT = "step_times"


def recognises(document: Mapping[str, Any]) -> bool:
    return "loss_values" in document or any(map(_is_metric, document.values()))


def read(document: Mapping[str, Any], file: str) -> Run:
    limits.SERIES.check(len(document), file)
    try:
        with np.errstate(all="ignore"):
            return _jax_toolbox(document, file) if "loss_values" in document else _megatron(document, file)
    except KeyError as error:
        raise DamageError(f"the baseline lacks {error}", file=file) from None
    except (TypeError, ValueError, OverflowError) as error:
        raise DamageError(f"the baseline holds something other than a number: {error}", file=file) from None


def _is_metric(entry: Any) -> bool:
    return isinstance(entry, dict) and "values" in entry and "start_step" in entry


def _jax_toolbox(document: Mapping[str, Any], file: str) -> Run:
    losses = _listed(document, document["loss_values"], file)
    if losses.end != document["end_step"]:
        raise DamageError(f"loss_values ends at step {losses.end}, but end_step is {document['end_step']}", file=file)
    seconds = float(document.get("e2e_time_seconds") or 0)
    logged = {"loss": losses}
    speeds = _step_times(document, losses, file)
    if speeds is not None:
        logged[_name_by_unit(speeds, seconds)] = speeds
    return build_run(file, JAX_TOOLBOX, logged, seconds=seconds if 0 < seconds < MOST_SECONDS else None, timer="real")


def _step_times(document: Mapping[str, Any], losses: Series, file: str) -> Series | None:
    if document.get("step_times"):
        speeds = _listed(document, document["step_times"], file)
        # JAX-Toolbox judges by the stored mean, which people edit.
        scale = float(document.get("step_time_avg", 0)) / (float(speeds.values.mean()) or 1)
        edited = scale > 0 and not math.isclose(scale, 1)
        return Series(speeds.steps, speeds.values * scale) if edited else speeds
    if "step_time_avg" in document:
        return Series(losses.steps, np.full(len(losses.steps), float(document["step_time_avg"])))
    return None


def _name_by_unit(speeds: Series, e2e_seconds: float) -> str:
    """Name the series after its unit, if the steps fit into the end-to-end time in just one of the two."""
    gaps, values = np.diff(speeds.steps), speeds.values[1:]
    fits_as_seconds = (gaps * values).sum() <= e2e_seconds
    fits_as_rate = (gaps / values).sum() <= e2e_seconds
    if fits_as_seconds == fits_as_rate:
        return STEP_TIMES_OF_UNKNOWN_UNIT
    return "seconds_per_step" if fits_as_seconds else "steps_per_second"


def _megatron(document: Mapping[str, Any], file: str) -> Run:
    logged, by_position = {}, False
    for name, entry in document.items():
        if not _is_metric(entry) or not entry["values"]:
            continue
        if isinstance(entry["values"], dict):
            # The string "nan" stands where a step has no value; a loss that was NaN is a bare NaN.
            points = {float(step): float(value) for step, value in entry["values"].items() if value != "nan"}
            logged[name] = Series(whole_steps(list(points), name, file), np.array(list(points.values())))
        else:
            positions, values = _listed(entry, entry["values"], file)
            logged[name], by_position = Series(positions + 1, values), True
    if not by_position:
        return build_run(file, MEGATRON, logged)
    if MEGATRON_MEAN_TIME in document:
        end = max(series.end for series in logged.values())
        logged[MEGATRON_MEAN_TIME] = Series(np.array([end]), np.array([float(document[MEGATRON_MEAN_TIME])]))
    return build_run(file, MEGATRON_LIST, logged, ["the file counts logged values, not steps: the first is step 1"])


def _listed(entry: Mapping[str, Any], values: Any, file: str) -> Series:
    if not isinstance(values, list) or not values or not float(entry["step_interval"]) > 0:
        raise DamageError("the baseline needs a list of values and a positive step_interval", file=file)
    steps = float(entry["start_step"]) + float(entry["step_interval"]) * np.arange(len(values))
    return Series(whole_steps(steps, "start_step", file), np.array([float(value) for value in values]))
