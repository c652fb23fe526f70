"""An ONNX model that was named alone, with the files of external data beside it."""

import posixpath

from samerun.core.errors import NotFoundError
from samerun.formats.base.files import File, Folder
from samerun.formats.base.part import Part
from samerun.formats.onnx.graph import describe_model
from samerun.storage import Location, Store, display, join, open_store, parent
from samerun.storage.gathered import Gathered


def describe_with_neighbours(location: Location, model: Store, names: list[str]) -> tuple[Store, Part]:
    """Raises DamageError if one of the names is missing, and refuses one that leads out of the model's folder."""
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
    return gathered, describe_model(File.whole(gathered, model_name), lambda name: File.whole(gathered, name))
