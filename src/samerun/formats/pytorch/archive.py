"""torch.save's zip container."""

from typing import Any

from samerun.core.errors import SamerunError
from samerun.formats.base.files import File
from samerun.formats.base.nodes import Global, Object
from samerun.formats.base.part import Part
from samerun.formats.base.tree import describe_tree
from samerun.formats.base.zips import Zip
from samerun.formats.pickles.machine import Machine
from samerun.formats.pytorch.tensors import BUILDERS, storage_dtype, storage_in
from samerun.formats.registry import module_for, unrecognised

_LARGEST_CHECKED_PICKLE = 1 << 20


def load_saved(file: File, part: Part) -> Any:
    """The object in a torch.save file of either container, for a layout to interpret. The part gets its guards."""
    module = module_for(file.head())
    if module == "zipped":
        return Archive(Zip(file)).open(part)
    if module == "pytorch.legacy":
        from samerun.formats.pytorch.legacy import load

        return load(file)
    raise unrecognised(file, "a torch.save file")


class Archive:
    def __init__(self, zip: Zip) -> None:
        self.zip = zip
        self.prefix = next(iter(zip.entries), "").partition("/")[0] + "/"
        if self.prefix + "data.pkl" not in zip.entries:
            if any(name.endswith((".data/serialization_id", "/data.pkl", "/version")) for name in zip.entries):
                # Repacked with other entries first, or damaged.
                names = [name for name in zip.entries if name.count("/") == 1 and name.endswith("/data.pkl")]
                if len(names) != 1:
                    raise zip.file.unsupported("a PyTorch archive with no data.pkl, which torch.load does not read")
                self.prefix = names[0].removesuffix("data.pkl")
            else:
                raise zip.file.foreign("a zip that holds no checkpoint")
        if self.prefix + "constants.pkl" in zip.entries:
            raise zip.file.foreign("a TorchScript archive, which holds code", "Save the module's state_dict() instead.")
        order = self.prefix + "byteorder"
        self.swap = order in zip.entries and zip.entries[order].size == len("big")

    def describe(self, part: Part, path: tuple[Any, ...] = ()) -> None:
        root = self.open(part)
        with self.zip.file.parsing("the pickle"):
            describe_tree(part, root, self.zip.file.name, path)

    def open(self, part: Part) -> Any:
        """The saved object. The part gets the file's guards, and a flaw if the pickle fails its CRC."""
        self.zip.locate_all()
        part.guards += self.zip.guards()
        flaws = len(part.flaws)
        with part.surviving():
            if self.zip.entries[self.prefix + "data.pkl"].size <= _LARGEST_CHECKED_PICKLE:
                self.zip.read(self.prefix + "data.pkl")
        try:
            return self.load()
        except SamerunError:
            if len(part.flaws) > flaws:
                raise part.flaws.pop() from None
            raise

    def load(self) -> Any:
        pickle = self.zip.blob(self.prefix + "data.pkl")
        return Machine(pickle.file, BUILDERS, self._storage, expanded=pickle.wrapping and pickle.open()).load()

    def _storage(self, identifier: Any) -> Any:
        if identifier[0] != "storage":
            return Object(Global("pickle.persistent_id"), (identifier,), called=True)
        _, cls, key, _, count = identifier
        name = f"{self.prefix}data/{key + ''}"
        if name not in self.zip.entries:
            raise self.zip.file.damaged(f"the zip lacks the entry {name}")
        return storage_in(self.zip.blob(name), storage_dtype(cls), count, swap=self.swap)
