"""A summary stands for a tensor in the trace: `digest:dtype:sketch`.

The digest says whether two tensors differ. The sketch, a norm and a few evenly spaced values, says by about how much.
"""

import base64
import contextlib
import ctypes
import dataclasses
import functools
import itertools
import os
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .. import digest
from . import device_digest

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_FLOATS = ctypes.POINTER(ctypes.c_float)
_MOST_LEAVES = 32
_MOST_PENDING = 100_000

_Key = TypeVar("_Key")


class TensorSummary:
    """`payload` is 8 bytes of digest, then float32s. For a tensor on a GPU it is empty until `settle`."""

    def __init__(self, dtype: torch.dtype, payload: bytes = b"") -> None:
        self.dtype, self.payload = dtype, payload

    def __str__(self) -> str:
        sketch = base64.b64encode(self.payload[8:]).decode()
        return f"{self.payload[7::-1].hex()}:{str(self.dtype).removeprefix('torch.')}:{sketch}"


class _SummaryBatch:
    """The summaries of flat tensors of one device and dtype, taken together in a few kernel launches."""

    def __init__(self, flats: list[torch.Tensor], norm: bool, whole: bool, samples: int) -> None:
        self.summaries = [TensorSummary(flat.dtype) for flat in flats]
        sampled = [flat[digest.sampled(flat.numel(), samples)] for flat in flats]
        self._sample_counts = [len(values) for values in sampled]
        self._lengths = [flat.nbytes for flat in flats]
        self._samples = torch.cat(sampled)
        self._norms = _norms(flats) if norm and flats[0].is_floating_point() else None
        self._block_sums = device_digest.block_sums(flats) if whole else None

    def finish(self) -> None:
        """Wait for the device, and fill in the summaries."""
        digests = norms = [0] * len(self.summaries)
        if self._block_sums is not None:
            digests = device_digest.digests(self._block_sums.cpu(), self._lengths)
        if self._norms is not None:
            norms = self._norms.tolist()
        samples = iter(self._samples.tolist())
        for summary, value, norm, count in zip(self.summaries, digests, norms, self._sample_counts, strict=True):
            sketch = array("f", [norm, *itertools.islice(samples, count)])
            summary.payload = struct.pack("<q", value) + sketch.tobytes()


class _Pending:
    """The batches whose results are still on a device."""

    def __init__(self) -> None:
        self.batches: list[_SummaryBatch] = []
        self.summaries = 0


# By process id: a forked loader worker must neither read nor free its parent's device tensors.
_pending: defaultdict[int, _Pending] = defaultdict(_Pending)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide our ops from autograd, and from the user's tensor subclasses and dispatch modes."""
    modes = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()
    with torch.no_grad(), torch._C.DisableTorchFunction(), modes:
        yield


def summaries_of(
    tensors: Mapping[_Key, torch.Tensor], *, norm: bool = False, whole: bool = True, samples: int = 8
) -> dict[_Key, TensorSummary]:
    """Of each tensor that holds something to read, in order. Without `whole`, no digest is taken.

    Nothing waits for a GPU. Many tensors in one call cost about as many kernel launches as one.
    """
    found: dict[_Key, TensorSummary] = {}
    groups: defaultdict[Any, dict[_Key, torch.Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not norm and (quick := _quick(tensor, whole, samples)):
            found[key] = quick
        elif (flat := _flat(tensor)) is None:
            continue
        elif flat.is_cpu and digest.compiled:
            found[key] = _on_host(flat, norm, whole, samples)
        else:
            groups[flat.device, flat.dtype][key] = flat
    for (device, _), flats in groups.items():
        batch = _SummaryBatch(list(flats.values()), norm, whole, samples)
        found.update(zip(flats, batch.summaries, strict=True))
        if device.type == "cpu":
            batch.finish()
        else:
            _defer(batch)
    return {key: found[key] for key in tensors if key in found}


def summarise(tensor: torch.Tensor, **options: Any) -> TensorSummary | None:
    """`summaries_of` for one tensor. None if it holds nothing that can be read."""
    return summaries_of({"": tensor}, **options).get("")


def settle() -> None:
    """Bring this process's summaries to the host. This is where a step waits for the GPU."""
    if pending := _pending.pop(os.getpid(), None):
        for batch in pending.batches:
            batch.finish()


def _defer(batch: _SummaryBatch) -> None:
    pending = _pending[os.getpid()]
    pending.batches.append(batch)
    pending.summaries += len(batch.summaries)
    if pending.summaries > _MOST_PENDING:  # a job without updates would never settle
        settle()


def _on_host(flat: torch.Tensor, norm: bool, whole: bool, samples: int) -> TensorSummary:
    # The digest goes first: it prefetches, and leaves the tensor in cache for the norm.
    value = digest.of_memory(flat.data_ptr(), flat.nbytes) if whole else 0
    size = _norm(flat).item() if norm and flat.is_floating_point() else 0.0
    sketch = array("f", [size, *flat[digest.sampled(flat.numel(), samples)].tolist()])
    return TensorSummary(flat.dtype, struct.pack("<Q", value) + sketch.tobytes())


def _quick(tensor: torch.Tensor, whole: bool, samples: int) -> TensorSummary | None:
    """The same summary for the usual tensor, read straight from memory: torch ops would cost more than the digest."""
    usual = (
        type(tensor) in _PLAIN and tensor.dtype == torch.float32 and tensor.is_cpu and tensor.layout == torch.strided
    )
    if not usual or (whole and not digest.compiled):
        return None
    try:
        if not (tensor.is_contiguous() and tensor.untyped_storage().nbytes() and (address := tensor.data_ptr())):
            return None
    except RuntimeError:
        return None
    some = ctypes.cast(address, _FLOATS)[digest.sampled(tensor.numel(), samples)]
    value = digest.of_memory(address, tensor.nbytes) if whole else 0
    return TensorSummary(torch.float32, struct.pack(f"<Q{len(some) + 1}f", value, 0, *some)) if some else None


def leaves(value: Any, prefix: str = "", most: int = _MOST_LEAVES) -> dict[str, torch.Tensor]:
    """The first tensors in a nest of containers, by their path."""
    found = {}
    unvisited = [(prefix, value, 0)]
    for path, item, depth in unvisited:
        if isinstance(item, torch.Tensor):
            found[path] = item
        elif depth < 4 and len(unvisited) < 4 * most:
            unvisited += [(f"{path}.{key}".lstrip("."), child, depth + 1) for key, child in _children(item)[:most]]
    return found


def _children(item: Any) -> list[tuple[Any, Any]]:
    if isinstance(item, Mapping):
        return list(item.items())
    if isinstance(item, list | tuple):
        return list(enumerate(item))
    if dataclasses.is_dataclass(item):
        return list(getattr(item, "__dict__", {}).items())
    return []


def _flat(tensor: Any) -> torch.Tensor | None:
    while hasattr(tensor, "__tensor_flatten__"):  # of a DTensor, the local shard
        tensor = tensor.wait() if hasattr(tensor, "wait") else getattr(tensor, tensor.__tensor_flatten__()[0][0])
    try:
        tensor = tensor.detach()
        if tensor.layout != torch.strided:
            tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
        if tensor.is_quantized:
            tensor = tensor.int_repr()
        # FSDP frees storage under live tensors, and reading that would crash the process.
        if not tensor.numel() or tensor.is_meta or not tensor.untyped_storage().nbytes() or not tensor.data_ptr():
            return None
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj())
        if _is_packed(tensor.dtype):
            tensor = tensor.view(torch.uint8 if tensor.element_size() == 1 else torch.int16)
        flat: torch.Tensor = tensor.contiguous().view(-1)
        return flat.as_strided((1,), (1,)) if len(flat) == 1 else flat
    except (RuntimeError, ValueError):  # inside vmap, or not yet initialised
        return None


@functools.cache
def _is_packed(dtype: torch.dtype) -> bool:
    """True if torch only stores this type and cannot read its elements as numbers, as with float4."""
    try:
        torch.zeros(8, dtype=torch.uint8, device="cpu").view(dtype).tolist()
    except RuntimeError:
        return True
    return False


def _norms(flats: list[torch.Tensor]) -> torch.Tensor:
    if flats[0].is_cpu:
        return torch.stack([_norm(flat) for flat in flats])
    return torch.stack(torch._foreach_norm([_summable(flat) for flat in flats], 2, dtype=torch.float32))


def _norm(flat: torch.Tensor) -> torch.Tensor:
    if flat.dtype == torch.float32:
        return flat.dot(flat).sqrt()  # several times faster on a CPU
    size: torch.Tensor = torch.linalg.vector_norm(_summable(flat), dtype=torch.float32)
    return size


def _summable(flat: torch.Tensor) -> torch.Tensor:
    """A float32 norm is refused for float8 and for float64."""
    return flat if flat.element_size() in (2, 4) else flat.float()
