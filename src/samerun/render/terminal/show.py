"""A checkpoint's contents, with repeated layers folded."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import chain
from typing import Any

from samerun.core import words
from samerun.core.report import Report
from samerun.render.text import left_out, stacked, table

Record = dict[str, Any]

_MOST_TENSOR_ROWS = 100
_MOST_VALUE_ROWS = 30


def body(report: Report, verbose: bool) -> list[str]:
    parts = [_tensors(report.tensors, verbose), _values(report.values, verbose)]
    if "fingerprint" in report.details:
        parts.append([f"fingerprint  {report.fingerprint}"])
    return stacked(parts)


def _tensors(tensors: list[Record], verbose: bool) -> list[str]:
    if not tensors:
        return []
    digests = [name for name in ("sha256", "fingerprint") if name in tensors[0] and (verbose or name == "sha256")]
    # Whoever asks for each tensor's hash wants to see each.
    whole = verbose or bool(digests)
    groups = _grouped(tensors, None if whole else lambda tensor: (tensor["dtype"], *tensor["shape"]))
    stats = ["min", "max", ""] if "min" in tensors[0] else []
    rows = [["tensor", "dtype", "shape", "size", *stats, *digests]]
    shown = groups if whole else groups[:_MOST_TENSOR_ROWS]
    for key, members in shown:
        first = members[0]
        size = words.size(sum(member["bytes"] for member in members))
        row = [key, first["dtype"], str(first["shape"]), size]
        if stats:
            row += [_extreme(members, "min", min), _extreme(members, "max", max), _notes(members)]
        rows.append(row + [first.get(name, "-") for name in digests])
    return table(rows, right=(3, 4, 5) if stats else (3,)) + _rest(groups[len(shown) :], "tensor")


def _extreme(members: list[Record], field: str, pick: Callable[[list[float]], float]) -> str:
    known = [member[field] for member in members if member.get(field) is not None]
    if not known:
        return "-"
    value = pick(known)
    return str(value) if isinstance(value, int) else f"{value:.3g}"


def _notes(members: list[Record]) -> str:
    notes = []
    for field, label in (("nan", "NaN"), ("inf", "inf")):
        if count := sum(member.get(field, 0) for member in members):
            notes.append(f"{count:,} {label}")
    if "decoded_as" in members[0]:
        notes.append(f"decoded as {members[0]['decoded_as']}")
    if zero := sum(member.get("all_zero", 0) for member in members):
        notes.append("all zero" if zero == len(members) else f"{zero:,} all zero")
    return ", ".join(notes)


def _values(values: list[Record], verbose: bool) -> list[str]:
    if not values:
        return []
    groups = _grouped(values, None if verbose else lambda value: None)
    shown = groups if verbose else groups[:_MOST_VALUE_ROWS]
    rows = [["value", ""]]
    for key, members in shown:
        texts = [words.brief(member["value"], 1000 if verbose else 60) for member in members]
        rows.append([key, texts[0] if len(set(texts)) == 1 else words.some(texts, 3)])
    return table(rows) + _rest(groups[len(shown) :], "value")


def _grouped(records: list[Record], kind: Callable[[Record], Hashable] | None) -> list[tuple[str, list[Record]]]:
    """Groups of records of one `kind` whose keys fold into a pattern, in order. With no `kind`, each stands alone."""
    if kind is None:
        return [(record["key"], [record]) for record in records]
    kinds: dict[Hashable, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, record in enumerate(records):
        kinds[kind(record)][record["key"]].append(index)
    groups = []
    for places in kinds.values():
        for pattern, keys in words.fold(places).items():
            indices = list(chain.from_iterable(places[key] for key in keys))
            groups.append((indices, pattern, [records[index] for index in indices]))
    groups.sort(key=lambda group: group[0])
    return [(pattern, members) for _, pattern, members in groups]


def _rest(groups: list[tuple[str, list[Record]]], noun: str) -> list[str]:
    return left_out(sum(len(members) for _, members in groups), f"more {noun}")
