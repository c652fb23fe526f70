"""A checkpoint's contents, with repeated layers folded."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from samerun.core import words
from samerun.core.report import Report
from samerun.render.text import left_out, table

Record = dict[str, Any]

_MOST_TENSOR_ROWS = 100
_MOST_VALUE_ROWS = 30


def body(report: Report, verbose: bool) -> list[str]:
    parts = [_tensors(report.tensors, verbose), _values(report.values, verbose)]
    if "fingerprint" in report.details:
        parts.append([f"fingerprint  {report.fingerprint}"])
    return [line for part in parts if part for line in ("", *part)][1:]


def _tensors(tensors: list[Record], verbose: bool) -> list[str]:
    if not tensors:
        return []
    digests = [name for name in ("sha256", "fingerprint") if name in tensors[0] and (verbose or name == "sha256")]
    # Whoever asks for each tensor's hash wants to see each.
    whole = verbose or bool(digests)
    groups = _grouped(tensors, None if whole else lambda tensor: (tensor["dtype"], *tensor["shape"]))
    stats = ["min", "max", ""] if "min" in tensors[0] else []
    rows = [["tensor", "dtype", "shape", "size", *stats, *digests]]
    for key, members in groups[: None if whole else _MOST_TENSOR_ROWS]:
        first, size = members[0], words.size(sum(member["bytes"] for member in members))
        ranges = _ranges(members) if stats else []
        rows.append([key, first["dtype"], str(first["shape"]), size, *ranges, *(first.get(d, "-") for d in digests)])
    return table(rows, right=(3, 4, 5) if stats else (3,)) + _rest(groups[len(rows) - 1 :], "tensor")


def _ranges(members: list[Record]) -> list[str]:
    ends = [
        pick((member[name] for member in members if member.get(name) is not None), default=None)
        for pick, name in ((min, "min"), (max, "max"))
    ]
    counts = {name: sum(member.get(name, 0) for member in members) for name in ("nan", "inf", "all_zero")}
    notes = [f"{counts[name]:,} {label}" for name, label in (("nan", "NaN"), ("inf", "inf")) if counts[name]]
    if "decoded_as" in members[0]:
        notes.append(f"decoded as {members[0]['decoded_as']}")
    if counts["all_zero"]:
        notes.append("all zero" if counts["all_zero"] == len(members) else f"{counts['all_zero']:,} all zero")
    return [*("-" if x is None else str(x) if isinstance(x, int) else f"{x:.3g}" for x in ends), ", ".join(notes)]


def _values(values: list[Record], verbose: bool) -> list[str]:
    groups = _grouped(values, None if verbose else lambda value: None)
    rows = [["value", ""]]
    for key, members in groups[: None if verbose else _MOST_VALUE_ROWS]:
        texts = [words.brief(member["value"], 1000 if verbose else 60) for member in members]
        rows.append([key, texts[0] if len(set(texts)) == 1 else words.some(texts, 3)])
    return table(rows) + _rest(groups[len(rows) - 1 :], "value") if values else []


def _grouped(records: list[Record], kind: Callable[[Record], Hashable] | None) -> list[tuple[str, list[Record]]]:
    """Records of one kind whose keys fold, in the order of their first. With no `kind`, nothing is folded."""
    if kind is None:
        return [(record["key"], [record]) for record in records]
    kinds: dict[Hashable, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, record in enumerate(records):
        kinds[kind(record)][record["key"]].append(index)
    groups = [
        ([index for key in keys for index in places[key]], folded)
        for places in kinds.values()
        for folded, keys in words.fold(places).items()
    ]
    return [(folded, [records[index] for index in indices]) for indices, folded in sorted(groups)]


def _rest(groups: list[tuple[str, list[Record]]], noun: str) -> list[str]:
    return left_out(sum(len(members) for _, members in groups), f"more {noun}")
