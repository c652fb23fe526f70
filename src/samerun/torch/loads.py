"""Verified loads of one torch.save or safetensors file."""

import ctypes
import io
import os
from typing import Any

import torch

from samerun.core.checkpoint import Tensor
from samerun.core.errors import DamageError, UnsupportedError, UsageError
from samerun.core.globs import Patterns, as_tuple, matcher
from samerun.formats.base.files import File
from samerun.formats.registry import module_for, unrecognised
from samerun.formats.safetensors import describe_as_stored
from samerun.integrity.audit import Audit
from samerun.storage import Location, Store, name_of
from samerun.torch.opening import VerifiedFile, sealed_as


def load(
    path: Location,
    map_location: Any = None,
    *,
    seal: Location | None = None,
    require_seal: bool | None = None,
    **options: Any,
) -> Any:
    """`torch.load`, with its options, but damage raises SamerunError.

    A sealed file is checked as it is read. With no seal, or with `mmap=True`, it is checked first and then loaded.
    """
    if name_of(path).endswith(".safetensors"):  # as `torch.load` does
        return load_safetensors(path, map_location or "cpu", seal=seal, require_seal=require_seal)
    file = VerifiedFile(path, sealed_as(path, seal), require_seal)
    file.require_sealed_size()
    if file.sealed is None or options.get("mmap"):
        _check_first(path, seal, file)
    stream = _Stream(file.store)
    with file.naming_damage():
        try:
            source = os.fspath(path) if options.get("mmap") else io.BufferedReader(stream)
            loaded = torch.load(source, map_location, **options)
        finally:
            if stream.error:
                raise stream.error from None
    return loaded


def load_safetensors(
    path: Location,
    device: str | int | torch.device = "cpu",
    *,
    only: Patterns = (),
    seal: Location | None = None,
    require_seal: bool | None = None,
) -> dict[str, torch.Tensor]:
    """`safetensors.torch.load_file`, but damage raises SamerunError. Only the tensors that match `only` are read."""
    file = VerifiedFile(path, sealed_as(path, seal), require_seal)
    patterns = as_tuple(only)
    if not patterns:
        file.require_sealed_size()
    if file.sealed is None:
        file.warn_unchecked()
    with file.naming_damage():
        whole = File.whole(file.store, file.name)
        # Not `head()`, which would read into the first tensor.
        if module_for(whole.read(0, min(whole.size, 16))) != "safetensors":
            raise unrecognised(whole, "a safetensors file")
        part = describe_as_stored(whole)
        if part.flaws:
            raise part.flaws[0]
        for pattern in patterns:
            if not any(map(matcher(pattern), (tensor.key for tensor in part.tensors))):
                raise UsageError(f"no tensor matches {pattern!r}", file=file.store.location)
        wanted = matcher(patterns or "*")
        return {tensor.key: _read(file, tensor).to(device) for tensor in part.tensors if wanted(tensor.key)}


def _read(file: VerifiedFile, tensor: Tensor) -> torch.Tensor:
    dtype, [piece] = getattr(torch, tensor.dtype.name, None), tensor.pieces
    if dtype is None:
        raise UnsupportedError(
            f"{tensor.key} is {tensor.dtype.name}, which this PyTorch lacks", file=file.store.location
        )
    result = torch.empty(piece.shape, dtype=dtype, device="cpu")
    if piece.length:
        # Not `.numpy()`, after which the storage could never be resized, as FSDP must.
        memory = (ctypes.c_ubyte * piece.length).from_address(result.data_ptr())
        file.store.read_into(file.name, piece.offset, memoryview(memory).cast("B"))
    return result


def _check_first(path: Location, seal: Location | None, file: VerifiedFile) -> None:
    audit = Audit(path, seal=seal)
    audit.run()
    findings = audit.findings()
    if findings:
        first = findings[0]
        reason = first.message.removeprefix(f"{file.name}: ")
        raise DamageError(reason, file=file.store.location, offset=first.offset, length=first.length)
    if audit.scan_result.unreadable:
        raise next(iter(audit.scan_result.unreadable.values()))
    if audit.unvouched or not (audit.scan_result.by_seal or audit.scan_result.by_crc):
        file.warn_unchecked()


class _Stream(io.RawIOBase):
    """The one file of a store, as `torch.load` wants it."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        [(self._name, self._size)] = store.files().items()
        self._position = 0
        self.error: Exception | None = None
        """The first failure, which torch's C++ reader would report as another."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = max((0, self._position, self._size)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        part = memoryview(buffer).cast("B")[: max(self._size - self._position, 0)]
        try:
            if part:
                self._store.read_into(self._name, self._position, part)
        except Exception as error:
            self.error = self.error or error
            raise
        self._position += len(part)
        return len(part)
