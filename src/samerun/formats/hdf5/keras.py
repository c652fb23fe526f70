"""Keras's .keras: a zip of the weights, the model's configuration and its assets."""

from samerun.formats.base.part import Part
from samerun.formats.base.tree import describe_tree
from samerun.formats.base.zips import Zip
from samerun.formats.registry import describe_file

_WEIGHTS = ("model.weights.h5", "model.weights.npz")
_BOOKKEEPING = "metadata.json"  # the version of Keras, and the time of the save


def describe_keras(archive: Zip) -> Part:
    part = Part("keras")
    if not any(name in archive.entries for name in _WEIGHTS):
        raise archive.file.foreign("a .keras file with no weights in it")
    for name in archive.entries:
        blob = archive.blob(name)
        if name in _WEIGHTS:
            part.include(describe_file(blob.open()).wrapped_in(blob))
        elif name == "config.json":
            archive.read(name)  # checks its CRC
            describe_tree(part, blob.open().json(), archive.file.name, ("config",))
        elif name != _BOOKKEEPING and not name.endswith("/"):
            describe_tree(part, archive.read(name), archive.file.name, tuple(name.split("/")))
    # These are memory addresses, which say only that two layers are one object.
    part.values = [value for value in part.values if value.path[-1] != "shared_object_id"]
    part.guards = list(archive.guards())
    return part
