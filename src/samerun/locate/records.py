"""The fields of a stored recording's records, by kind, so that one from elsewhere can be checked before it is used."""

from typing import Any, TypedDict

import msgspec

from samerun.probe.modules.recording import Recording


class _Process(TypedDict):
    rank: int
    world: int
    environment: dict[str, Any]
    compiles: bool
    first: int
    last: int


class _Module(TypedDict):
    attributes: dict[str, Any]
    site: str


class _Model(TypedDict):
    index: int
    modules: dict[str, _Module]
    shapes: dict[str, list[int]]
    buffers: list[str]
    tied: dict[str, str]


class _InStep(TypedDict):
    step: int


class _Tensors(_InStep):
    what: str


class _Loss(_InStep):
    value: float | None
    epsilon: float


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


# The reader itself checks `pass`, `call` and `gradient`.
_KINDS = {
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
        for record in recording.records(kind):
            try:
                msgspec.convert(record, fields)
            except msgspec.ValidationError as error:
                raise ValueError(f"in a record of the kind {kind}: {error}") from None
