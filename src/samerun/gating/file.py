"""The baseline file. docs/gate.md describes it."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from samerun.core.errors import DamageError, UnsupportedError, UsageError
from samerun.core.series import LARGEST_STEP, SECONDS_IN, Series, Steps
from samerun.gating.baseline import LARGEST_VALUE, Baseline, Gated, GoodRun, Kind, NonFinite
from samerun.gating.rules import Rules
from samerun.logs import Reading, limits
from samerun.logs.records import check_size, load_document
from samerun.logs.text import decode, read_whole
from samerun.storage import Store

FORMAT = "samerun-baseline"
FORMAT_VERSION = 2
# Version 2 added `nonfinite`, `dropped_nonfinite` and `never_blank` to each run, and `two_sided` to the rules.
_READABLE_VERSIONS = (1, 2)

_ITEMS_PER_LINE = 8
_Step = Annotated[int, Meta(gt=-LARGEST_STEP, lt=LARGEST_STEP)]
_Count = Annotated[int, Meta(ge=0, lt=LARGEST_STEP)]
_Stride = Annotated[int, Meta(gt=0, lt=2 * LARGEST_STEP)]


class _Series(Struct, forbid_unknown_fields=True):
    steps: list[tuple[_Step, _Step, _Stride]]
    values: Annotated[list[float], Meta(min_length=1)]


class _Gated(Struct, omit_defaults=True, forbid_unknown_fields=True):
    kind: Kind
    window: _Stride = 1
    unit: str | None = None

    def __post_init__(self) -> None:
        if self.unit not in (None, *SECONDS_IN):
            raise ValueError(f"{self.unit!r} is not a unit of time")


class _Reading(Struct, omit_defaults=True, forbid_unknown_fields=True):
    pattern: list[str] = []
    step: str | None = None
    decimal: str | None = None


class _Run(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    source: str
    format: str = "unknown"
    recorded: str | None = None
    commit: str | None = None
    seconds: Annotated[float, Meta(gt=0, lt=LARGEST_VALUE)] | None = None
    timer: str | None = None
    clock: _Series | None = None
    nonfinite: dict[str, tuple[_Count, _Count]] | None = None
    dropped_nonfinite: _Count = 0
    never_blank: list[str] = []
    series: dict[str, _Series]


class _File(Struct, kw_only=True, forbid_unknown_fields=True):
    format: str
    version: int
    series: Annotated[dict[str, _Gated], Meta(min_length=1)]
    time: bool = False
    rules: Rules = msgspec.field(default_factory=Rules)
    reading: _Reading = msgspec.field(default_factory=_Reading)
    runs: Annotated[list[_Run], Meta(min_length=1)]


def load(store: Store, name: str) -> Any:
    """The JSON of a baseline, ours or another tool's."""
    file = store.describe(name)
    text = decode(read_whole(store, name), file)
    if not text.lstrip().startswith("{"):
        raise UnsupportedError("not a baseline: no JSON object", file=file, fix="The order is: samerun gate FILE RUN.")
    document = load_document(text, file)
    store.assert_unchanged()
    return document


def is_ours(document: Any) -> bool:
    return isinstance(document, Mapping) and document.get("format") == FORMAT


def from_document(document: Mapping[str, Any], file: str) -> Baseline:
    if document.get("version") not in _READABLE_VERSIONS:
        raise UnsupportedError(
            f"the baseline has version {document.get('version')!r}, and this samerun reads up to {FORMAT_VERSION}",
            file=file,
            fix="Upgrade samerun.",
        )
    try:
        stored = msgspec.convert(document, _File)
        return Baseline(
            gated={name: Gated(entry.kind, entry.window, entry.unit) for name, entry in stored.series.items()},
            runs=[_good_run(run, stored.series) for run in stored.runs],
            time=stored.time,
            rules=stored.rules,
            reading=Reading(**msgspec.structs.asdict(stored.reading)),
        )
    except (ValueError, UsageError) as error:
        raise DamageError(f"not a valid baseline: {error}", file=file) from None


def _good_run(run: _Run, gated: Mapping[str, _Gated]) -> GoodRun:
    lacking = [name for name in gated if name not in run.series]
    if lacking:
        raise ValueError(f"the run from {run.source} lacks {lacking[0]!r}")
    nonfinite = None
    if run.nonfinite is not None:
        nonfinite = {name: NonFinite(*lengths) for name, lengths in run.nonfinite.items()}
    return GoodRun(
        location=run.source,
        format=run.format,
        series={name: _unpack(series) for name, series in run.series.items()},
        seconds=run.seconds,
        timer=run.timer,
        clock=_unpack(run.clock) if run.clock else None,
        recorded=run.recorded,
        commit=run.commit,
        nonfinite=nonfinite,
        dropped_nonfinite=run.dropped_nonfinite,
        never_blank=run.never_blank,
    )


def _unpack(series: _Series) -> Series:
    counts = [(last - first) // stride + 1 for first, last, stride in series.steps]
    if sum(counts) != len(series.values) or min(counts) < 1:
        raise ValueError(f"a series has {len(series.values)} values for {sum(counts)} steps")
    steps = np.concatenate([np.arange(first, last + 1, stride) for first, last, stride in series.steps])
    values = np.array(series.values)
    if not ((np.diff(steps) > 0).all() and (np.abs(values) < LARGEST_VALUE).all()):
        raise ValueError("steps must rise, and values be finite")
    return Series(steps, values)


def to_document(baseline: Baseline) -> dict[str, Any]:
    reading = baseline.reading
    stored = _File(
        format=FORMAT,
        version=FORMAT_VERSION,
        series={name: _Gated(*gated) for name, gated in baseline.gated.items()},
        time=baseline.time,
        rules=baseline.rules,
        reading=_Reading(list(reading.pattern), reading.step, reading.decimal),
        runs=[_stored_run(run) for run in baseline.runs],
    )
    document: dict[str, Any] = json.loads(json.dumps(msgspec.to_builtins(stored)))
    return document


def _stored_run(run: GoodRun) -> _Run:
    return _Run(
        source=run.location,
        format=run.format,
        recorded=run.recorded,
        commit=run.commit,
        seconds=run.seconds,
        timer=run.timer,
        clock=_pack(run.clock) if run.clock else None,
        nonfinite=None if run.nonfinite is None else dict(run.nonfinite),
        dropped_nonfinite=run.dropped_nonfinite,
        never_blank=run.never_blank,
        series={name: _pack(series) for name, series in run.series.items()},
    )


def _pack(series: Series) -> _Series:
    return _Series(_ranges(series.steps), series.values.tolist())


def _ranges(steps: Steps) -> list[tuple[int, int, int]]:
    """The steps as (first, last, stride), with `last` included."""
    first, *others = steps.tolist()
    ranges = [(first, first, 1)]
    for step in others:
        first, last, stride = ranges[-1]
        if first == last or step - last == stride:
            ranges[-1] = first, step, step - last
        else:
            ranges.append((step, step, 1))
    return ranges


def encode(document: Mapping[str, Any], file: str) -> bytes:
    """The file's bytes. Each run is one block of short lines, so that adding a run only adds lines."""
    text = _layout(document, "") + "\n"
    # Refuse to write a file that is too large to read back.
    limits.BYTES.check(len(text), file)
    check_size(text, file)
    return text.encode()


def _layout(value: Any, indent: str) -> str:
    if not isinstance(value, dict | list) or (len(value) <= _ITEMS_PER_LINE and len(json.dumps(value)) <= 72):
        return json.dumps(value, allow_nan=False)
    inner = indent + " "
    if isinstance(value, dict):
        lines = [f"{json.dumps(key)}: {_layout(item, inner)}" for key, item in value.items()]
    elif isinstance(value[0], dict):
        lines = [_layout(item, inner) for item in value]
    else:
        rows = [value[i : i + _ITEMS_PER_LINE] for i in range(0, len(value), _ITEMS_PER_LINE)]
        lines = [json.dumps(row, allow_nan=False)[1:-1] for row in rows]
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    return f"{opening}\n" + ",\n".join(inner + line for line in lines) + f"\n{indent}{closing}"
