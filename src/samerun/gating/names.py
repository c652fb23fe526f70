"""Which series to gate: those that the user names, or the usual ones."""

import re
from collections.abc import Sequence

from samerun.core.errors import UsageError
from samerun.core.globs import as_tuple
from samerun.core.series import Run
from samerun.gating.baseline import Kind
from samerun.gating.rules import option

Names = str | Sequence[str] | None

_HELD_OUT = re.compile(r"\b(?:val|valid|validation|eval|evaluation|test|dev)\b")
_LOSS = re.compile(r"\b(?:loss|nll|cross ?entropy(?:loss)?)\b")
_NOT_LOSS = re.compile(r"\b(?:scale|scaler|vs|ppl|best|min|max|weight|coeff?|aux|z|time)\b")
_UNIT = r"(?:ms|s|sec|secs|second|seconds)"
_STEP = r"(?:step|iter|iteration|it|batch)"
_STEP_TIME = re.compile(
    rf"\b(?:{_STEP} ?(?:time|timing|duration|{_UNIT})|(?:time|{_UNIT}) (?:per )?{_STEP}|end to end|dt)"
    rf"(?: in)?(?: {_UNIT})?$"
)
_NOT_STEP_TIME = re.compile(r"\b(?:data|optimizer|inner|loading|total|remaining|vs)\b")
_THROUGHPUT = re.compile(
    rf"\b(?:(?:steps|iters|iterations|it|samples|tokens|tok|images|img|examples|seqs|batches|words)(?: per)? {_UNIT}"
    rf"|step (?:per|sec)(?: {_UNIT})?$|throughput$|tps|wps|ips|sps)\b"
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
    text = _words(name)
    if _LOSS.search(text):
        return None if _NOT_LOSS.search(text) else "loss"
    if _THROUGHPUT.search(text):
        return "throughput"
    return "step_time" if _STEP_TIME.search(text) and not _NOT_STEP_TIME.search(text) else None


def counts_steps(name: str) -> bool:
    """Whether a name says steps a second or seconds a step, rather than tokens or milliseconds."""
    text = _words(name)
    return (
        kind_by_name(name) not in (None, "loss")
        and bool(re.search(r"\b(?:step|it)", text))
        and "ms" not in text.split()
    )


def usual(run: Run) -> dict[str, Kind]:
    """At most one training loss, one held-out loss and one speed, in that order: each adds its false alarms."""
    groups: dict[tuple[bool, bool], list[str]] = {}
    for name, series in run.series.items():
        kind, held_out = kind_by_name(name), bool(_HELD_OUT.search(_words(name)))
        # A speed logged once is a closing summary, which the end-to-end time covers.
        if kind == "loss" or (kind and not held_out and (len(series.steps) > 1 or not run.seconds)):
            groups.setdefault((kind != "loss", held_out), []).append(name)

    def preference(name: str) -> tuple[bool, bool, int, int]:
        points = len(run.series[name].steps)
        return points == 1, kind_by_name(name) == "throughput", len(_words(name).split()), -points

    chosen = [min(groups[group], key=preference) for group in sorted(groups)]
    return {name: kind for name in chosen if (kind := kind_by_name(name))}


def _words(name: str) -> str:
    return " ".join(re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
