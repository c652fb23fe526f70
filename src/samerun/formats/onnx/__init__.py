"""ONNX. Keys are the names of initializers, and of the outputs of Constant nodes."""

from collections.abc import Iterator

from samerun.core.errors import DamageError
from samerun.formats.base.files import File, Folder
from samerun.formats.base.part import NeedsNeighboursError, Part
from samerun.formats.onnx.graph import describe_model
from samerun.formats.registry import module_for


def describe(file: File) -> Part:
    """Raises NeedsNeighboursError for a model with external data."""
    needed: dict[str, None] = {}

    def note(name: str) -> File:
        needed[name] = None
        return File(file.store, name, 0, 1 << 64)  # its size is not known yet

    part = describe_model(file, note)
    if needed:
        raise NeedsNeighboursError(file, part, list(needed))
    return part


def claim(folder: Folder) -> Iterator[Part]:
    """Each model, with its external data. Models may share a file of data."""
    data_files: dict[str, File] = {}

    def take(name: str) -> File:
        if name not in data_files:
            data_files[name] = folder.take(name)
        return data_files[name]

    for match in folder.matching(r"(.*)\.onnx"):
        file = folder.find(match[0])
        if file is None or module_for(file.head()) != "onnx":
            continue
        try:
            part = describe_model(folder.take(match[0]), take)
        except DamageError as flaw:
            part = Part("", flaws=[flaw])
        part.name = (match[1],)
        part.suffixed = match[0]
        yield part
