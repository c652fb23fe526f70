"""An ONNX model that was named alone, with the files of external data beside it."""

import posixpath

from samerun.core.errors import NotFoundError
from samerun.formats.base.files import File, Folder
from samerun.formats.base.part import Part
from samerun.storage import Location, Store, display, join, open_store, parent
from samerun.storage.gathered import Gathered


def with_neighbours(location: Location, model: Store, part: Part, names: list[str]) -> Store:
    """A store of the model and the files of these names, from which `part` can be read.

    Raises DamageError if one of them is missing or too short, and refuses one that leads out of the model's folder.
    """
    [model_name] = model.files()
    folder = Folder(display(parent(location)), "")
    stores = {model_name: model}
    for name in names:
        folder.require_inside(name)
        try:
            store = open_store(join(parent(location), posixpath.normpath(name)))
        except NotFoundError:
            raise folder.missing(name) from None
        if not store.single:
            raise folder.missing(name)
        stores[name] = store
    gathered = Gathered(model.location, stores)
    for tensor in part.tensors:
        for piece in tensor.pieces:
            file = File.whole(gathered, piece.file)
            if piece.offset + piece.length > file.size:
                raise file.cut_short(piece.offset + piece.length)
    return gathered
