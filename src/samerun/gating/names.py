"""Which series to gate: those that the user names, or the usual ones."""

import re
from collections.abc import Sequence

import numpy as np

from samerun.core.errors import UsageError
from samerun.core.globs import as_tuple
from samerun.core.series import BESIDE, SECONDS_IN, Run, Series
from samerun.gating.baseline import Kind
from samerun.gating.rules import option

Names = str | Sequence[str] | None

_FEWEST_TO_SEE_A_COUNTER = 4
# No step takes this long in any unit, but a timestamp is larger.
_TIMESTAMP = 1e9

_HELD_OUT = re.compile(r"\b(?:val|valid|validat(?:e|ing|ion)|eval|evaluat(?:e|ing|ion)|test|testing|dev)\b")
_LOSS = re.compile(r"\b(?:loss|nll|cross ?entropy(?:loss)?)\b")
_NOT_LOSS = re.compile(r"\b(?:scale|scaler|vs|ppl|best|min|max|weight|coeff?|aux|z|time)\b")
_UNIT = r"(?:ms|s|sec|secs|second|seconds)"
_STEP = r"(?:step|iter|iteration|it|batch)"
_STEP_TIME = re.compile(
    rf"\b(?:{_STEP} ?(?:time|timing|duration)|{_STEP}(?: avg)? {_UNIT}|(?:time|{_UNIT}) (?:per )?{_STEP}|end to end|dt)"
    rf"(?: in)?(?: {_UNIT})?$"
)
_NOT_STEP_TIME = re.compile(r"\b(?:data|optimizer|inner|loading|total|remaining|eta|vs)\b")
_ANY_TIME = re.compile(rf"\btime(?: {_UNIT})?$")
_OF_GRADIENTS = re.compile(r"\b(?:grads?|gradients?|gradnorm|gnorm)\b|^(?!.*(?:param|weight)).*\bnorm\b")
_THROUGHPUT = re.compile(
    rf"\b(?:(?:steps|iters|iterations|it|samples|tokens|tok|images|img|examples|seqs|batches|words|items)"
    rf"(?: per)? {_UNIT}"
    rf"|step (?:per|sec)(?: {_UNIT})?$|\w*(?:samples|tokens)persec|throughput$|tps|wps|ips|sps)\b"
)


def named(loss: Names, step_time: Names, throughput: Names) -> dict[str, Kind]:
    kinds: dict[str, Kind] = {}
    given: dict[Kind, Names] = {"loss": loss, "step_time": step_time, "throughput": throughput}
    for kind, names in given.items():
        for name in as_tuple(names):
            if kinds.setdefault(name, kind) != kind:
                raise UsageError(f"{name!r} is named both as {option(kinds[name])} and as {option(kind)}")
    return kinds


def kind_by_name(name: str) -> Kind | None:
    text = _words(name.partition(BESIDE)[0])
    if _LOSS.search(text):
        return None if _NOT_LOSS.search(text) else "loss"
    if _THROUGHPUT.search(text):
        return "throughput"
    return "step_time" if _STEP_TIME.search(text) and not _NOT_STEP_TIME.search(text) else None


def is_of_gradients(name: str) -> bool:
    """True if the name is that of a gradient's statistic, which a loss scaler's overflow makes infinite."""
    return bool(_OF_GRADIENTS.search(_words(name)))


def counts_steps(run: Run, name: str, kind: Kind) -> bool:
    """True if the series is in steps a second, in seconds a step, or in a known unit of time."""
    text = _words(name)
    if kind == "step_time" and name in run.units:
        return True
    return kind != "loss" and bool(re.search(r"\b(?:step|it)", text)) and "ms" not in text.split()


def usual(run: Run) -> dict[str, Kind]:
    """At most one training loss, one held-out loss and one speed, in that order: each adds its false alarms.

    Names and units propose the candidates, and their values rule out or rank them.
    """
    losses = [name for name in run.series if kind_by_name(name) == "loss"]
    training = [name for name in losses if not _is_held_out(name)]
    held_out = [name for name in losses if _is_held_out(name)]
    chosen: dict[str, Kind] = {}
    for candidates in (training, held_out):
        if candidates:
            chosen[min(candidates, key=lambda name: _loss_rank(run, name))] = "loss"
    speeds = [name for name in speed_candidates(run) if why_not_a_speed(run, name) is None]
    if speeds:
        best = min(speeds, key=lambda name: _speed_rank(run, name))
        chosen[best] = kind_by_name(best) or "step_time"
    return chosen


def speed_candidates(run: Run) -> list[str]:
    """The series whose name or unit suggests the speed of training."""
    candidates = []
    for name in run.series:
        kind, text = kind_by_name(name), _words(name)
        is_a_time = name in run.units or _ANY_TIME.search(text)
        may_be_step_time = kind is None and is_a_time and not _NOT_STEP_TIME.search(text)
        if (kind in ("step_time", "throughput") or may_be_step_time) and not _is_held_out(name):
            candidates.append(name)
    return candidates


def why_not_a_speed(run: Run, name: str) -> str | None:
    """What in a series' values shows that it is no step time or throughput, if anything does."""
    series = run.series[name]
    values = series.values[np.isfinite(series.values)]
    if 2 * (values > 0).sum() < max(len(values), 1):
        return "mostly not above zero"
    if len(series.steps) == 1 and (run.seconds or kind_by_name(name) is None):
        return "logged once"
    if _is_counter(series) or (kind_by_name(name) is None and values.min() > _TIMESTAMP):
        return "a counter or a clock"
    return None


def _is_counter(series: Series) -> bool:
    """True if the values only rise or only fall, far and at an even pace, as a total or a countdown does."""
    values = series.values[np.isfinite(series.values)]
    if len(values) < _FEWEST_TO_SEE_A_COUNTER:
        return False
    moves = np.diff(values)
    one_way = (moves >= 0).all() or (moves <= 0).all()
    early, late = (abs(half.sum()) for half in np.array_split(moves, 2))
    return bool(one_way and values.max() > 1.5 * values.min() and min(early, late) > max(early, late) / 10)


def _loss_rank(run: Run, name: str) -> tuple[bool, int, int]:
    """Lower is better: a loss that changes, with a short name and many points."""
    series = run.series[name]
    return _is_constant(series), len(_words(name).split()), -len(series.steps)


def _speed_rank(run: Run, name: str) -> tuple[bool, bool, int, float, int]:
    """Lower is better. Of times that no name marks as the step's, the longest is likeliest to include the others."""
    series, kind = run.series[name], kind_by_name(name)
    by_kind = ("step_time", "throughput", None).index(kind)
    seconds = float(np.nanmedian(series.values)) * SECONDS_IN[run.units.get(name, "s")]
    within_kind = len(_words(name).split()) if kind else -seconds
    longest = max(len(other.steps) for other in run.series.values())
    is_rare = len(series.steps) == 1 or (kind is None and 4 * len(series.steps) < longest)
    return is_rare, _is_constant(series), by_kind, within_kind, -len(series.steps)


def _is_constant(series: Series) -> bool:
    return bool((series.values == series.values[0]).all())


def _is_held_out(name: str) -> bool:
    return bool(_HELD_OUT.search(_words(name)))


def _words(name: str) -> str:
    """The name in lower case, as words with spaces between: `train/GradNorm` gives `train grad norm`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[a-z0-9]+", spaced.lower()))
