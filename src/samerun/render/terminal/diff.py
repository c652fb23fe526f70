"""The tensors that differ most, the totals by layer, and the plain values that differ."""

import heapq
import math
from typing import Any

from samerun.core import words
from samerun.core.report import Report
from samerun.render.text import left_out, stacked, table

_MOST_ROWS = 6
_MOST_VALUES = 4
_MOST_LAYERS = 40
_FURTHEST_LAYERS = 8
_LONGEST_BAR = 20
_FIGURES = ("max_abs", "rel_l2", "cosine", "norm")


def body(report: Report, verbose: bool) -> list[str]:
    if "comparisons" in report.details:
        from samerun.render.terminal import repeat

        return repeat.body(report, verbose)
    if "equal" not in report.details:
        return []
    if verbose:
        return stacked([_tensors(report.tensors, None), _layers(report, verbose), _values(report.values, None)])
    # Findings come first on the screen, so each one past the third takes a row from the table.
    crowding = max(len(report.findings) - 3, 0)
    tensors = _tensors(report.tensors, max(_MOST_ROWS - crowding, 2))
    layers = _layers(report, verbose) if len(report.tensors) > _MOST_ROWS else []
    values = _values(report.values, _MOST_VALUES) if len(report.values) > 1 else []
    return stacked([tensors, layers, values])


def _layers(report: Report, verbose: bool) -> list[str]:
    """The totals of each layer, in order. Of very many layers, only those that moved furthest."""
    layers = [layer for layer in report.details.get("layers", ()) if layer["l2"]]
    repeats_the_tensors = len(layers) >= len(report.tensors) and len(layers) > _MOST_LAYERS
    if len(layers) < 2 or repeats_the_tensors:
        return []
    shown = layers
    if len(layers) > _MOST_LAYERS and not verbose:
        furthest = set(map(id, heapq.nlargest(_FURTHEST_LAYERS, layers, _severity)))
        shown = [layer for layer in layers if id(layer) in furthest]
    longest = max(filter(math.isfinite, map(_severity, shown)), default=0) or 1
    rows = [["layer", "differing", "max_abs", "l2", "rel_l2", ""]]
    for layer in shown:
        bar = "#" * round(_LONGEST_BAR * min(_severity(layer) / longest, 1))
        rows.append([layer["layer"], *_totals(layer), bar])
    rows.append(["all", *_totals(report.total), ""])
    return table(rows, right=range(1, 5)) + left_out(len(layers) - len(shown), "more layer")


def _totals(totals: dict[str, Any]) -> list[str]:
    figures = [_number(totals[name], 3) for name in ("max_abs", "l2", "rel_l2")]
    return [f"{totals['differing']:,} of {totals['tensors']:,}", *figures]


def _tensors(tensors: list[dict[str, Any]], limit: int | None) -> list[str]:
    if limit is not None:
        tensors = sorted((tensor for tensor in tensors if tensor["mismatched"]), key=_severity, reverse=True)
    if not tensors:
        return []
    figures = [name for name in _FIGURES if name in tensors[0]]
    rows = [["tensor", "cause", "mismatched", *figures, "" if limit else "explanation"]]
    for tensor in tensors[:limit]:
        numbers = [_number(tensor[name], 7 if name == "cosine" else 3) for name in figures]
        rows.append([tensor["key"], tensor["cause"], _share(tensor), *numbers, "" if limit else tensor["explanation"]])
    return table(rows, right=range(2, 3 + len(figures))) + _rest(len(tensors), limit)


def _values(values: list[dict[str, Any]], limit: int | None) -> list[str]:
    width = 40 if limit else 1000
    rows = [[value["key"], *words.contrast(value["a"], value["b"], width)] for value in values[:limit]]
    if not rows:
        return []
    return table([["value", "A", "B"], *rows]) + _rest(len(values), limit)


def _severity(tensor: dict[str, Any]) -> float:
    distance = float(tensor["rel_l2"] or 0)
    return math.inf if math.isnan(distance) else distance


def _share(tensor: dict[str, Any]) -> str:
    mismatched, elements = tensor["mismatched"], tensor["elements"]
    if not mismatched:
        return "-" if mismatched is None else "0"
    if mismatched == elements:
        return "all"
    if mismatched < max(1000, elements / 1000):
        return f"{mismatched:,}"
    return f"{min(mismatched / elements, 0.999):.1%}"


def _number(value: float | str | None, digits: int) -> str:
    return "-" if value is None else f"{float(value):.{digits}g}"


def _rest(count: int, limit: int | None) -> list[str]:
    return left_out(count - limit, "more", "more") if limit else []
