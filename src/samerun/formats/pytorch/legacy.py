"""torch.save's container from before PyTorch 1.6: five pickles, then the storages."""

from typing import Any

from samerun.core.dtypes import DType
from samerun.formats.base import limits
from samerun.formats.base.blobs import Blob
from samerun.formats.base.fetching import preloaded
from samerun.formats.base.files import File
from samerun.formats.base.part import Part, natural_number, text_of
from samerun.formats.base.tree import describe_tree
from samerun.formats.pickles.machine import Machine
from samerun.formats.pytorch.tensors import BUILDERS, storage_dtype, storage_in

_STEPS_OF_A_STORAGE = 200


def describe(file: File) -> Part:
    part = Part("torch.save (legacy)")
    describe_tree(part, load(file), file.name)
    return part


def load(file: File, *, nested: bool = False) -> Any:
    """The saved object. Where the storages lie is known only after its pickle, so that is run twice.

    A `nested` file lies inside a pickle, and holds one storage.
    """
    sizes: dict[str, tuple[DType, int]] = {}
    blobs: dict[str, Blob] = {}

    def measure(identifier: Any) -> None:
        if identifier[0] == "storage":
            sizes.setdefault(text_of(identifier[2]), (storage_dtype(identifier[1]), natural_number(identifier[4])))

    def locate(identifier: Any) -> Any:
        if identifier[0] == "module":  # A class, with its source.
            return identifier[1]
        _, cls, key, _, count, view = identifier
        dtype, blob = storage_dtype(cls), blobs[key]
        if view:
            _, first, count = view
            blob = Blob(blob.file.slice(natural_number(first) * dtype.itemsize, natural_number(count) * dtype.itemsize))
        return storage_in(blob, dtype, count)

    machine = Machine(file, {}, measure, steps=_STEPS_OF_A_STORAGE if nested else limits.PICKLE_STEPS)
    for _ in ("magic number", "protocol version", "system"):
        machine.load()
    start = machine.end
    machine.load()
    keys = machine.load()
    offset = machine.end
    with file.parsing("the list of storages"):
        for key in keys:
            dtype, count = sizes[text_of(key)]
            blobs[key] = Blob(file.slice(offset + 8, count * dtype.itemsize))
            offset += 8 + count * dtype.itemsize
    counts = [blob.file._replace(offset=blob.file.offset - 8, size=8) for blob in blobs.values()]
    for key, stored in zip(blobs, preloaded(counts, lambda count: [count.span]), strict=True):
        if int.from_bytes(stored.read(), "little") != sizes[key][1]:
            raise stored.damaged("a storage's length disagrees with the pickle", 0, 8)
    if file.slice(offset, file.size - offset).head().startswith(b"\x80"):
        raise file.unsupported("several objects that were saved one after another", "Save each in a file of its own.")
    return Machine(file, {} if nested else BUILDERS, locate, end=start).load()
