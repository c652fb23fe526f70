"""A summary stands for a tensor in the trace: `digest:dtype:sketch`.

The digest says whether two tensors differ. The sketch, a norm and a few evenly spaced values, says by about how much.
"""

import base64
import contextlib
import ctypes
import dataclasses
import struct
from array import array
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .. import digest

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_FLOATS = ctypes.POINTER(ctypes.c_float)
_MOST_LEAVES = 32
_MOST_PENDING = 100_000


class Summary:
    """Holds 8 bytes of digest, then float32s. They stay on the device until `settle`."""

    def __init__(self, dtype: torch.dtype, payload: Any) -> None:
        self.dtype, self.payload = dtype, payload

    def __str__(self) -> str:
        sketch = base64.b64encode(self.payload[8:]).decode()
        return f"{self.payload[7::-1].hex()}:{str(self.dtype).removeprefix('torch.')}:{sketch}"


_pending: dict[torch.device, list[Summary]] = {}


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide our ops from autograd, and from the user's tensor subclasses and dispatch modes."""
    modes = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()
    with torch.no_grad(), torch._C.DisableTorchFunction(), modes:
        yield


def summarise(tensor: torch.Tensor, *, norm: bool = False, whole: bool = True, samples: int = 8) -> Summary | None:
    """None if the tensor holds nothing that can be read. Without `whole`, only the samples are taken."""
    if not norm and (quick := _quick(tensor, whole, samples)):
        return quick
    if (flat := _flat(tensor)) is None:
        return None
    some = flat[_spread(flat.numel(), samples)]
    compiled = flat.is_cpu and digest.compiled
    # The digest goes first: it prefetches, and leaves the tensor in cache for the norm.
    value = digest.of_memory(flat.data_ptr(), flat.nbytes) if compiled and whole else 0
    size = _norm(flat) if norm and flat.is_floating_point() else None
    if compiled:
        sketch = array("f", [0.0 if size is None else size.item(), *some.tolist()])
        return Summary(flat.dtype, struct.pack("<Q", value) + sketch.tobytes())
    nothing = flat.new_zeros(2, dtype=torch.float32)
    head = digest.on_device(flat).view(torch.float32) if whole else nothing
    parts = [head, nothing[:1] if size is None else size.reshape(1), some.float()]
    made = Summary(flat.dtype, torch.cat([part.view(torch.int32) for part in parts]))
    _pending.setdefault(flat.device, []).append(made)
    if len(_pending[flat.device]) > _MOST_PENDING:  # a job without updates would never settle
        settle()
    return made


def _spread(count: int, samples: int) -> slice:
    stride = count // samples | 1  # an odd one does not stay in one column
    return slice(0, min(count, stride * samples), stride)


def _quick(tensor: torch.Tensor, whole: bool, samples: int) -> Summary | None:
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
    some = ctypes.cast(address, _FLOATS)[_spread(tensor.numel(), samples)]
    value = digest.of_memory(address, tensor.nbytes) if whole else 0
    return Summary(torch.float32, struct.pack(f"<Q{len(some) + 1}f", value, 0, *some)) if some else None


def settle() -> None:
    """Bring all summaries to the host: the step's one synchronisation, for each device."""
    while _pending:
        _, summaries = _pending.popitem()
        words = array("i", torch.cat([made.payload for made in summaries]).tolist())
        start = 0
        for made in summaries:
            end = start + len(made.payload)
            made.payload, start = words[start:end].tobytes(), end


def summaries_of(tensors: Mapping[str, torch.Tensor], **options: Any) -> dict[str, Summary]:
    return {name: made for name, tensor in tensors.items() if (made := summarise(tensor, **options))}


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
        flat: torch.Tensor = tensor.contiguous().view(-1)
        return flat.as_strided((1,), (1,)) if len(flat) == 1 else flat
    except (RuntimeError, ValueError):  # inside vmap, or not yet initialised
        return None


def _norm(flat: torch.Tensor) -> torch.Tensor:
    if flat.is_cpu and flat.dtype == torch.float32:
        return flat.dot(flat).sqrt()  # several times faster
    wide = flat if flat.element_size() in (2, 4) else flat.float()
    size: torch.Tensor = torch.linalg.vector_norm(wide, dtype=torch.float32)
    return size
