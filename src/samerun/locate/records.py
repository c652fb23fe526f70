"""The fields of a stored recording's records, by kind, so that one from elsewhere can be checked before it is used."""

from typing import Annotated, Any, NotRequired, TypedDict

import msgspec

from samerun.formats.base.limits import DIMENSIONS
from samerun.probe.modules.recording import Record, Recording, Unwatched
from samerun.probe.modules.values import epsilon_of

_Index = Annotated[int, msgspec.Meta(ge=0, lt=1 << 48)]
_Ordinal = Annotated[int, msgspec.Meta(ge=1, lt=1 << 48)]
# A larger one would raise the limits until any fault passed.
_Epsilon = Annotated[float, msgspec.Meta(ge=0, le=epsilon_of("bfloat16"))]


class _Process(TypedDict):
    rank: _Index
    world: _Ordinal
    environment: dict[str, Any]
    compiles: bool
    first: _Ordinal
    last: _Ordinal


class _Module(TypedDict):
    attributes: dict[str, Any]
    site: str


class _Model(TypedDict):
    index: _Index
    modules: Annotated[dict[str, _Module], msgspec.Meta(min_length=1)]
    shapes: dict[str, Annotated[list[_Index], msgspec.Meta(max_length=DIMENSIONS)]]
    buffers: list[str]
    tied: dict[str, str]


class _InStep(TypedDict):
    step: _Ordinal


class _Pass(_InStep):
    number: _Ordinal
    trains: bool


class _Call(TypedDict):
    module: str
    ordinal: _Index
    epsilon: _Epsilon
    draws: bool
    random: tuple[Any, Any]


class _Unwatched(_InStep):
    reason: Unwatched
    watched: NotRequired[_Index]


class _Tensors(_InStep):
    what: str


class _Loss(_InStep):
    value: float | None
    epsilon: _Epsilon


class _Clip(_InStep):
    norm: float
    max_norm: float


class _Update(_InStep):
    optimizer: str
    settings: dict[str, dict[str, Any]]


class _Compiled(_InStep):
    module: str
    distance: float
    limit: float


class _End(_InStep):
    reason: str
    detail: str


# The reader itself checks the tensors, and the numbers by which records refer to each other.
_KINDS = {
    "pass": _Pass,
    "call": _Call,
    "unwatched": _Unwatched,
    "process": _Process,
    "model": _Model,
    "tensors": _Tensors,
    "loss": _Loss,
    "clip": _Clip,
    "update": _Update,
    "compiled": _Compiled,
    "skipped": _InStep,
    "step_end": _InStep,
    "end": _End,
}


def check_records(recording: Recording) -> None:
    """Raises ValueError for a record that lacks a field, or has one of another type."""
    for kind, fields in _KINDS.items():
        for rank in recording.ranks:
            for record in rank.records[kind]:
                _check(record, kind, fields)
    for rank in recording.ranks:
        if rank.process["first"] > rank.process["last"] or rank.number >= rank.process["world"]:
            raise ValueError("a process has an impossible rank, or no steps")


def _check(record: Record, kind: str, fields: Any) -> None:
    try:
        msgspec.convert(record, fields)
    except msgspec.ValidationError as error:
        raise ValueError(f"in a record of the kind {kind}: {error}") from None
