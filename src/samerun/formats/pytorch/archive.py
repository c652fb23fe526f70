"""torch.save's zip container."""

from collections.abc import Iterator
from typing import Any

from samerun.core.checkpoint import Guard
from samerun.core.errors import DamageError, UnsupportedError
from samerun.formats.base.files import File
from samerun.formats.base.nodes import Global, Object
from samerun.formats.base.part import Part, text_of
from samerun.formats.base.tree import describe_tree
from samerun.formats.base.zips import Zip
from samerun.formats.pickles.machine import Machine
from samerun.formats.pytorch.tensors import BUILDERS, storage_dtype, storage_in
from samerun.formats.registry import module_for, unrecognised

_LARGEST_CHECKED_PICKLE = 1 << 20


def describe_archive(zip: Zip) -> Part:
    """If its pickle fails its CRC, it is still described where it can be, so that other damage gets a name."""
    part, archive = Part("torch.save"), Archive(zip)
    part.guards += archive.guards()
    with part.surviving():
        archive.check_pickle()
    try:
        with zip.file.parsing("the pickle"):
            describe_tree(part, archive.load(), zip.file.name)
    except (DamageError, UnsupportedError):
        if part.flaws:
            raise part.flaws[0] from None
        raise
    return part


def load_saved(file: File, part: Part) -> Any:
    """The object in a torch.save file of either container, for a layout to interpret. The part gets its guards."""
    module = module_for(file.head())
    if module == "zipped":
        archive = Archive(Zip(file))
        part.guards += archive.guards()
        archive.check_pickle()
        return archive.load()
    if module == "pytorch.legacy":
        from samerun.formats.pytorch.legacy import load

        return load(file)
    raise unrecognised(file, "a torch.save file")


class Archive:
    def __init__(self, zip: Zip) -> None:
        self.zip = zip
        pickles = [name for name in zip.entries if name.endswith("/data.pkl") and name.count("/") == 1]
        if len(pickles) != 1:
            raise zip.file.foreign("a zip that holds no checkpoint")
        self.prefix = pickles[0].removesuffix("data.pkl")
        if self.prefix + "constants.pkl" in zip.entries:
            raise zip.file.foreign("a TorchScript archive, which holds code", "Save the module's state_dict() instead.")
        order = self.prefix + "byteorder"
        self.swap = order in zip.entries and zip.entries[order].size == len("big")

    def guards(self) -> Iterator[Guard]:
        self.zip.locate_all()
        return self.zip.guards()

    def check_pickle(self) -> None:
        """Check the CRC of a small pickle, where a flipped bit would silently change keys and shapes."""
        if self.zip.entries[self.prefix + "data.pkl"].size <= _LARGEST_CHECKED_PICKLE:
            self.zip.read(self.prefix + "data.pkl")

    def load(self) -> Any:
        pickle = self.zip.blob(self.prefix + "data.pkl")
        return Machine(pickle.file, BUILDERS, self._storage, expanded=pickle.open() if pickle.wrapping else None).load()

    def _storage(self, identifier: Any) -> Any:
        if identifier[0] != "storage":
            return Object(Global("pickle.persistent_id"), (identifier,), called=True)
        _, cls, key, _, count = identifier
        # Lightning's incremental saver, which litgpt uses, numbers its storages.
        name = f"{self.prefix}data/{key if type(key) is int else text_of(key)}"
        if name not in self.zip.entries:
            raise self.zip.file.damaged(f"the zip lacks the entry {name}")
        return storage_in(self.zip.blob(name), storage_dtype(cls), count, swap=self.swap)
