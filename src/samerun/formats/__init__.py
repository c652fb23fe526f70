"""Describing a checkpoint of any format from its headers."""

import gc
import os
import re
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from samerun.core import words
from samerun.core.checkpoint import Checkpoint
from samerun.core.errors import UnsupportedError
from samerun.formats.base import limits
from samerun.formats.base.files import File, Folder, ForeignError
from samerun.formats.base.part import NeedsNeighboursError, Part
from samerun.formats.registry import describe_named
from samerun.seals import is_ours
from samerun.storage import Location, Store, name_of, open_store

__all__ = ["File", "Folder", "Part", "open_checkpoint"]

_NEVER_ALONE = re.compile(
    r".*\.distcp|(__\d+)?\.metadata|.*\.index\.json|shard-\d+-model-\d+-of-\d+\.safetensors|_METADATA|manifest\.ocdbt"
)


def open_checkpoint(checkpoint: Any) -> Checkpoint:
    """Describe a checkpoint's tensors and plain values, without reading any tensor.

    `checkpoint` is the path or URL of a file or folder, or a state in memory: nested dicts and lists of tensors,
    arrays, plain values, objects with a `state_dict` method, and JAX's trees. Only JAX's arrays are copied, so later
    changes to any other tensor show.

    Raises SamerunError for what cannot be described at all. Damage that leaves some of it readable is in `flaws`.
    """
    if isinstance(checkpoint, Checkpoint):
        return checkpoint
    is_stored = isinstance(checkpoint, str | os.PathLike | Store)
    with _without_collections():
        if is_stored:
            store, part = _describe_stored(checkpoint)
        else:
            from samerun.formats.memory import describe_state

            store, part = describe_state(checkpoint)
    described = Checkpoint(
        location=store.location,
        format=part.format,
        source=store,
        tensors=part.tensors,
        values=part.values,
        flaws=part.flaws,
        unread=dict(sorted(part.unread.items())),
        guards=part.guards,
    )
    if is_stored:
        _check_claimed_size(described, store)
    return described


def _describe_stored(what: Location | Store) -> tuple[Store, Part]:
    store = what if isinstance(what, Store) else open_store(what)
    weakref.finalize(store, _forget, store.token)
    if not store.single:
        return store, _describe_folder(store)
    try:
        return store, _describe_file(store)
    except NeedsNeighboursError as error:
        [name] = store.files()
        is_in_an_archive = error.model != File.whole(store, name)
        if isinstance(what, Store) or is_in_an_archive:
            raise
        from samerun.formats.neighbours import with_neighbours

        return with_neighbours(what, store, error.part, error.names), error.part


def _describe_file(store: Store) -> Part:
    [name] = store.files()
    if _NEVER_ALONE.fullmatch(name):
        reason = "one file of a sharded checkpoint, which cannot be read alone"
        raise ForeignError(reason, file=store.location, fix="Give the folder that holds it.")
    part = describe_named(File.whole(store, name), name)
    # llama.cpp takes the first split's path for the whole model.
    split = re.fullmatch(r"(.+)-\d{5}(-of-(?!00001)\d{5}\.gguf)", name)
    if split:
        part.unread[f"{split[1]}-*{split[2]}"] = "the model's other splits, which are read if the folder is given"
    return part


def _describe_folder(store: Store) -> Part:
    from samerun.formats.folders import describe_folder

    files = [(name, File(store, name, 0, size)) for name, size in store.files().items() if not is_ours(name)]
    if not files:
        raise ForeignError("the folder is empty", file=store.location)
    return describe_folder(Folder.of(store.location, name_of(store.location), files))


def _check_claimed_size(checkpoint: Checkpoint, store: Store) -> None:
    claimed, stored = checkpoint.nbytes, sum(store.files().values())
    if claimed > limits.FREE_TENSOR_BYTES + limits.TENSOR_BYTES_PER_STORED_BYTE * stored:
        if checkpoint.flaws:
            raise checkpoint.flaws[0]
        reason = f"its tensors claim {words.size(claimed)} in {words.size(stored)} of files"
        raise UnsupportedError(f"{reason}; the limit is 8 GiB plus 1,000 times the files' size", file=store.location)


def _forget(token: str) -> None:
    if expanded := sys.modules.get("samerun.storage.expanded"):
        expanded.forget(token)


@contextmanager
def _without_collections() -> Iterator[None]:
    """Pause the garbage collector, which would visit a million new objects again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
