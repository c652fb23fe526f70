"""Orbax: a saved tree, or a step of a CheckpointManager with its items."""

import re
from collections.abc import Iterator
from typing import Any

from samerun.core.checkpoint import KeyPath, Tensor
from samerun.core.errors import DamageError
from samerun.core.reader import Reader
from samerun.formats import text
from samerun.formats.base.blobs import Blob, Wrapping
from samerun.formats.base.fetching import with_heads
from samerun.formats.base.files import File, Folder
from samerun.formats.base.part import Part, text_of
from samerun.formats.base.tree import describe_tree
from samerun.formats.orbax.zarr import Arrays
from samerun.formats.pickles.numpy import scalar_value

_EMPTY: dict[str, Any] = {"None": None, "Dict": {}, "List": [], "Tuple": [], "NamedTuple": []}
_BOOKKEEPING = r"commit_success\.txt|orbax\.checkpoint"
_TREE_HANDLERS = (".PyTreeCheckpointHandler", ".StandardCheckpointHandler", ".PyTreeHandler")
_JSON_HANDLERS = (".JsonCheckpointHandler", ".JsonHandler", ".MetricsHandler")
_SEQUENCE = 1


def claim(folder: Folder) -> Iterator[Part]:
    part = Part("orbax")
    handlers: Any = None
    with part.surviving():
        handlers = _step_handlers(part, folder)
    if _is_tree(folder) or (isinstance(handlers, str) and handlers.endswith(_TREE_HANDLERS)):
        _add_tree(part, folder, ())
    items = handlers if isinstance(handlers, dict) else {}
    part.flaws += [folder.missing(name) for name in items if name not in folder.folders]
    for name, item in folder.folders.items():
        _drop_bookkeeping(item)
        handler = str(items.get(name))
        if _is_tree(item) or handler.endswith(_TREE_HANDLERS):
            _add_tree(part, item, (name,))
        elif handler.endswith(_JSON_HANDLERS) and len(item.files) <= 1:
            with part.surviving():
                file = item.take(next(iter(item.files), "metadata"))
                part.include(text.describe(file, "metadata", "json"), (name,))
    _drop_bookkeeping(folder)
    yield part


def _step_handlers(part: Part, folder: Folder) -> Any:
    """What wrote the folder, or each of its items."""
    if "_CHECKPOINT_METADATA" not in folder.files:
        return None
    file = folder.take("_CHECKPOINT_METADATA")
    step = file.json()
    with file.parsing("Orbax's metadata"):
        if not step.get("commit_timestamp_nsecs"):
            part.flaws.append(folder.unfinished("_CHECKPOINT_METADATA has no commit time"))
    # On Google Cloud Storage a folder cannot be renamed, so this file is what ends a save.
    if folder.location.startswith(("gs://", "gcs://")) and "commit_success.txt" not in folder.files:
        part.flaws.append(folder.unfinished("commit_success.txt is missing"))
    return step.get("item_handlers")


def _is_tree(folder: Folder) -> bool:
    return bool(folder.matching(r"_METADATA|manifest\.ocdbt") or "ocdbt.process_0" in folder.folders)


def _drop_bookkeeping(folder: Folder) -> None:
    for match in folder.matching(_BOOKKEEPING):
        folder.take(match[0])


def _add_tree(part: Part, folder: Folder, prefix: KeyPath) -> None:
    if "_METADATA" not in folder.files and "checkpoint" in folder.files:
        raise folder.unsupported("an Orbax tree from before _METADATA, with its structure in a msgpack file")
    files = folder.take_all()
    # No value comes from these, but Orbax cannot restore the tree if one is there and does not parse.
    needed = {
        name: file for name, file in files.items() if re.fullmatch(r"_sharding|array_metadatas/process_\d+", name)
    }
    for _, file in with_heads(needed):
        with part.surviving():
            file.json()
    with part.surviving():
        if "_METADATA" not in files:
            raise folder.missing("_METADATA")
        metadata = files["_METADATA"].json()
        with files["_METADATA"].parsing("Orbax's metadata"):
            _add_leaves(part, folder, files, metadata, prefix)


def _add_leaves(part: Part, folder: Folder, files: dict[str, File], metadata: Any, prefix: KeyPath) -> None:
    in_files = not metadata.get("use_ocdbt", "manifest.ocdbt" in files)
    if not in_files:
        from samerun.formats.orbax.ocdbt import read_tree

        blobs = read_tree(part, folder, files)
    else:
        headers = {name: file for name, file in files.items() if name.endswith(("/.zarray", "/zarr.json"))}
        blobs = {name: Blob(file) for name, file in files.items()}
        blobs |= {name: Blob(file, Wrapping(held=file.read())) for name, file in with_heads(headers)}
    every_chunk = bool(metadata.get("store_array_data_equal_to_fill_value"))
    arrays = Arrays(part, folder, blobs, in_files=in_files, every_chunk=every_chunk)
    strings = files["_strings.json"].json() if "_strings.json" in files else {}
    for leaf in metadata["tree_metadata"].values():
        keys, kind = leaf["key_metadata"], leaf["value_metadata"]["value_type"]
        path = prefix + tuple(int(key["key"]) if key["key_type"] == _SEQUENCE else text_of(key["key"]) for key in keys)
        name = ".".join(key["key"] for key in keys)
        with part.surviving():
            if kind in _EMPTY:
                describe_tree(part, _EMPTY[kind], files["_METADATA"].name, path)
            elif leaf["value_metadata"].get("skip_deserialize"):
                raise folder.unsupported(f"{name} is kept in Orbax's old msgpack aggregate, which is not read")
            elif kind == "string":
                if name not in strings:
                    raise DamageError(f"it lacks {name}", kind="missing", file=folder.describe("_strings.json"))
                describe_tree(part, strings[name], files["_strings.json"].name, path)
            else:
                _add_array(part, arrays.tensor(name, path), kind, files["_METADATA"])
    used = ("_METADATA", "_strings.json", "_sharding", "commit_success.txt", "orbax.checkpoint", "manifest.ocdbt")
    for name in files.keys() - arrays.used - set(used):
        if not name.startswith(("array_metadatas/", "d/", "ocdbt.process_")):
            folder.skip(name, "Orbax's metadata does not name it")


def _add_array(part: Part, tensor: Tensor, kind: str, file: File) -> None:
    if kind == "scalar" and not tensor.shape and tensor.pieces:
        data = Reader(file.store).read(tensor.window()).tobytes()
        describe_tree(part, scalar_value(tensor.dtype, data), tensor.pieces[0].file, tensor.path)
    else:
        part.tensors.append(tensor)
