"""A file written by `pickle.dump`."""

from samerun.formats.base.files import File
from samerun.formats.base.part import Part
from samerun.formats.base.tree import describe_tree
from samerun.formats.pickles.machine import Machine
from samerun.formats.pytorch.tensors import BUILDERS


def describe(file: File) -> Part:
    if b"joblib.numpy_pickle" in file.read(0, min(file.size, 16 << 10)):
        raise file.foreign("a joblib file")
    part = Part("pickle")
    machine = Machine(file, BUILDERS)
    root = machine.load()
    if machine.end < file.size:
        raise file.foreign("a pickle followed by other data")
    describe_tree(part, root, file.name)
    return part
