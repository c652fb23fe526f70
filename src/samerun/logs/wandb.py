"""W&B's run file: its own package's messages, in LevelDB's log framing."""

import struct
import zlib
from collections.abc import Iterator
from typing import Any

from samerun.core.errors import DamageError, UnsupportedError, missing_extra
from samerun.core.series import Run
from samerun.logs import records
from samerun.logs.points import timing_from
from samerun.logs.reading import Reading
from samerun.storage import Store

MAGIC = b":W&B"

_PREAMBLE = MAGIC + b"\xe1\xbe\x00"
_BLOCK = 32768
_BLOCKS_A_READ = 512
_HEADER = struct.Struct("<IHB")
_WHOLE, _FIRST, _LAST = 1, 2, 4
# W&B adds these to each call of log(), and a trainer makes several calls at one step.
_BOOKKEEPING = ("_step", "_runtime", "_timestamp")


def read(store: Store, name: str, reading: Reading) -> Run:
    try:
        from wandb.proto.wandb_internal_pb2 import Record
    except ImportError:
        raise missing_extra("wandb", "Reading a .wandb file") from None
    file, notes, rows = store.describe(name), list[str](), list[dict[str, Any]]()
    for offset, message in _messages(store, name, notes):
        try:
            history = Record.FromString(message).history
        except Exception:  # Protobuf's implementations raise different types.
            raise DamageError("a record cannot be decoded", file=file, offset=offset) from None
        if history.item:
            row = {"_step": history.step.num}
            for item in history.item:
                row["/".join(item.nested_key) or item.key] = records.load_json(item.value_json, file)
            rows.append(row)
    step = (reading.step or _step_key(rows)) if rows else None
    run = records.from_records(enumerate(rows, 1), file, "wandb", Reading(step=step, decimal="."), notes, _BOOKKEEPING)
    runtime = run.series.get("_runtime")
    timing = timing_from(*runtime, start=0) if runtime else {}
    if timing:
        run.seconds, run.timer, run.clock = timing["seconds"], timing["timer"], timing["clock"]
    return run


def _step_key(rows: list[dict[str, Any]]) -> str:
    """`_step` counts calls to log(), so a trainer's own count wins."""
    for key in ("trainer/global_step", "train/global_step"):
        if any(key in row for row in rows):
            return key
    return "_step"


def _messages(store: Store, name: str, notes: list[str]) -> Iterator[tuple[int, bytes]]:
    parts: list[bytes] = []
    for offset, kind, data in _fragments(store, name, notes):
        if bool(parts) == (kind in (_WHOLE, _FIRST)):
            raise DamageError("a record lacks a part", file=store.describe(name), offset=offset)
        parts.append(data)
        if kind in (_WHOLE, _LAST):
            yield offset, b"".join(parts)
            parts = []
    if parts and not notes:
        notes.append("the last record is cut short, and was left out")


def _fragments(store: Store, name: str, notes: list[str]) -> Iterator[tuple[int, int, bytes]]:
    size, file = store.size(name), store.describe(name)
    if store.read(name, 0, min(size, len(_PREAMBLE))) != _PREAMBLE:
        raise UnsupportedError("not a W&B run file of a version that samerun reads", file=file)
    for start in range(0, size, _BLOCK * _BLOCKS_A_READ):
        data = store.read(name, start, min(_BLOCK * _BLOCKS_A_READ, size - start))
        at = 0 if start else len(_PREAMBLE)
        while at + _HEADER.size <= len(data):
            room = _BLOCK - at % _BLOCK
            if room < _HEADER.size or (not data[at + 6] and not any(data[at : at + room])):
                at += room
                continue
            checksum, length, kind = _HEADER.unpack_from(data, at)
            payload = data[at + _HEADER.size : at + _HEADER.size + length]
            if len(payload) < length <= room - _HEADER.size:
                notes.append("the last record is cut short, and was left out")
                return
            if zlib.crc32(payload, zlib.crc32(bytes([kind]))) != checksum:
                raise DamageError(f"the record at byte {start + at:,} fails its checksum", file=file, offset=start + at)
            yield start + at, kind, payload
            at += _HEADER.size + length
