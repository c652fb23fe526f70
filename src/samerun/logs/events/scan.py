"""Every scalar in one event file."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from samerun.core.series import MOST_SECONDS, Floats, Series, Steps
from samerun.logs.events import framing
from samerun.logs.events.framing import Offsets, Rows
from samerun.logs.events.places import EventPlaces, Scalar, places_in
from samerun.logs.points import whole_steps
from samerun.storage import Store

# Past this many layouts among records of one length, trying each on all records would be quadratic.
_MOST_LAYOUTS = 64


@dataclass
class Scan:
    tags: dict[str, Series] = field(default_factory=dict)
    """In the order logged, so steps may still repeat or go back."""
    opened: float | None = None
    restart: int | None = None
    """The earliest step from which the file declares that it starts again."""
    span: tuple[float, ...] = ()
    """The times of the first and the last scalar."""
    clock: Series | None = None
    """When the tag with the most points was logged."""


def scan(store: Store, name: str, notes: list[str]) -> Scan:
    file, result = store.describe(name), Scan()
    parts: dict[str, list[tuple[Any, ...]]] = {}
    restarts: list[tuple[int, int]] = []
    for batch in framing.batches(store, name, notes):
        for places, offsets, rows in _by_layout(*batch, file):
            steps = _varints(rows[:, places.step]) if places.step else np.zeros(len(rows), np.int64)
            times = _fixed(rows[:, places.time], "<f8") if places.time else np.full(len(rows), np.nan)
            if places.opens and result.opened is None and abs(times[0]) < MOST_SECONDS:
                result.opened = float(times[0])
            if places.restarts:
                restarts += zip(offsets.tolist(), steps.tolist(), strict=True)
            for scalar in places.scalars:
                values = _values(rows, scalar)
                for tag, kept in _by_tag(rows[:, scalar.tag]):
                    parts.setdefault(tag, []).append((offsets[kept], steps[kept], values[kept], times[kept]))
    result.restart = min((step for _, step in restarts), default=None)
    for tag in sorted(parts, key=lambda tag: min(part[0][0] for part in parts[tag])):
        offsets, steps, values, times = map(np.concatenate, zip(*parts.pop(tag), strict=True))
        order = np.argsort(offsets, kind="stable")
        for offset, step in restarts:
            order = order[(offsets[order] > offset) | (steps[order] < step)]
        if len(order) and not tag.startswith("_hparams_"):
            result.tags[tag] = Series(whole_steps(steps[order], tag, file), values[order])
            _note_times(result, Series(steps[order], times[order]))
    return result


def _note_times(result: Scan, clock: Series) -> None:
    clock = clock.where((clock.values > 0) & (clock.values < MOST_SECONDS))
    if len(clock.steps):
        times = (*result.span, float(clock.values.min()), float(clock.values.max()))
        result.span = min(times), max(times)
        if result.clock is None or len(clock.steps) > len(result.clock.steps):
            result.clock = clock


def _by_layout(offsets: Offsets, rows: Rows, file: str) -> Iterator[tuple[EventPlaces, Offsets, Rows]]:
    checked = rows.shape[1] <= framing.ALWAYS_CHECKED
    if checked:
        framing.check(offsets, rows, file)
    tried = 0
    while len(rows):
        try:
            places = places_in(rows[0, :-4].tobytes())
        except ValueError:
            raise framing.damaged(file, int(offsets[0])) from None
        tried += 1
        same: Any = slice(0, 1)
        rest: Any = slice(1, None)
        if tried <= _MOST_LAYOUTS and len(rows) > 1:
            mask = np.frombuffer(places.mask, np.uint8)
            columns = np.flatnonzero(mask)
            rest = ((rows[:, columns] ^ rows[0, columns]) & mask[columns]).any(axis=1)
            same = ~rest
        if places.scalars and not checked:
            framing.check(offsets[same], rows[same], file)
        if places.scalars or places.opens or places.restarts:
            yield places, offsets[same], rows[same]
        offsets, rows = offsets[rest], rows[rest]


def _by_tag(columns: Rows) -> Iterator[tuple[str, Any]]:
    if (columns == columns[0]).all():
        yield columns[0].tobytes().decode(errors="replace"), slice(None)
        return
    order = np.lexsort(columns.T)
    ordered = columns[order]
    for group in np.split(order, np.flatnonzero((ordered[1:] != ordered[:-1]).any(axis=1)) + 1):
        yield columns[group[0]].tobytes().decode(errors="replace"), group


def _values(rows: Rows, scalar: Scalar) -> Floats:
    columns = rows[:, scalar.value]
    if not scalar.varint:
        return _fixed(columns, scalar.dtype)
    numbers = _varints(columns)
    if scalar.dtype in ("<f2", "bfloat16"):
        return _fixed(numbers.astype("<u2")[:, None].view(np.uint8), scalar.dtype)
    return (numbers.view(np.uint64) if scalar.dtype == "<u8" else numbers).astype(np.float64)


def _fixed(columns: Rows, dtype: str) -> Floats:
    if dtype == "bfloat16":
        columns, dtype = np.hstack([np.zeros_like(columns), columns]), "<f4"
    return np.ascontiguousarray(columns).view(dtype)[:, 0].astype(np.float64)


def _varints(columns: Rows) -> Steps:
    numbers = np.zeros(len(columns), np.uint64)
    for position, column in enumerate(columns.T):
        numbers |= (column & 0x7F).astype(np.uint64) << np.uint64(7 * position)
    return numbers.view(np.int64)
