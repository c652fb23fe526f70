"""Numbers and lists of keys, worded for people."""

import re
from collections.abc import Iterable, Sequence

INDEX = re.compile(r"\d(?<![^._/]\d)\d{0,17}(?![^._/])")  # the digit comes first, so that a search can skip to it
"""A number that stands alone in a key, as in `layers.7` or `dense_7`."""
_AROUND_INDEX = re.compile(f"({INDEX.pattern})")


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.5 or unit == "TB":
            break
        nbytes /= 1000
    return f"{nbytes:.3g} {unit}"


def brief(value: object, limit: int = 40) -> str:
    text = hex(value) if isinstance(value, int) and value.bit_length() > 256 else repr(value)
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def contrast(a: object, b: object, limit: int = 40) -> tuple[str, str]:
    """Both in brief. Long texts that begin alike are shown from shortly before they part."""
    if isinstance(a, str | bytes) and isinstance(b, type(a)) and brief(a, limit) == brief(b, limit):
        x, y = repr(a), repr(b)
        parting = next((i for i, (p, q) in enumerate(zip(x, y, strict=False)) if p != q), 0)
        start = max(parting - limit // 3, 0)
        end = start + limit - 6
        return _excerpt(x, start, end), _excerpt(y, start, end)
    return brief(a, limit), brief(b, limit)


def _excerpt(text: str, start: int, end: int) -> str:
    return f"...{text[start:end]}" + ("..." if len(text) > end else "")


def some(names: Sequence[str], limit: int = 3) -> str:
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def natural(text: str) -> list[str | int]:
    """A sort key under which `layers.2` comes before `layers.10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]{1,18})", text))]


def masked(text: str) -> str:
    """The same for names that differ only in their numbers."""
    return re.sub(r"[0-9]+", "#", text)


def fold(keys: Iterable[str]) -> dict[str, list[str]]:
    """Group keys that differ in one index: `layers.{0..31}.weight` maps to the keys that it stands for."""
    families: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for key in keys:
        parts = _AROUND_INDEX.split(key)
        families.setdefault(tuple(parts[::2]), []).append((key, *parts[1::2]))
    folded: dict[str, list[str]] = {}
    for fixed, rows in families.items():
        _fold_family(fixed, rows, folded)
    return folded


def _fold_family(parts: tuple[str, ...], rows: list[tuple[str, ...]], folded: dict[str, list[str]]) -> None:
    """Each row is a key and then its indices."""
    members, *indices = map(list, zip(*rows, strict=True))
    columns = [list(dict.fromkeys(column)) for column in indices]
    combinations = 1
    for column in columns:
        combinations *= len(column)
    if combinations == len(set(members)):
        braces = [*map(_braces, columns), ""]
        folded["".join(part + index for part, index in zip(parts, braces, strict=True))] = members
        return
    # Not every combination exists, so one pattern would name keys that are not there.
    varying = next(i for i, column in enumerate(columns) if len(column) > 1)
    groups: dict[str, list[tuple[str, ...]]] = {}
    for row in rows:
        groups.setdefault(row[1 + varying], []).append(row)
    for group in groups.values():
        _fold_family(parts, group, folded)


def _braces(indices: list[str]) -> str:
    if len(indices) == 1:
        return indices[0]
    runs: list[list[str]] = []
    for index in sorted(indices, key=int):
        if runs and int(index) == int(runs[-1][-1]) + 1:
            runs[-1].append(index)
        else:
            runs.append([index])
    return "{" + ",".join(run[0] if len(run) == 1 else f"{run[0]}..{run[-1]}" for run in runs) + "}"
