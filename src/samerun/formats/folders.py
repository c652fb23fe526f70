"""A folder of parts is one checkpoint."""

import functools
import re
from collections import Counter
from collections.abc import Iterator

from samerun.core.errors import DamageError
from samerun.core.work import run_units
from samerun.formats import registry, text
from samerun.formats.base.fetching import REMOTE_THREADS, side_by_side
from samerun.formats.base.files import MALFORMED, File, Folder, ForeignError, explain
from samerun.formats.base.part import Part
from samerun.formats.unfinished import signs
from samerun.storage import is_url

_SUFFIX = re.compile(r"(\.[A-Za-z]\w{0,11})?" + registry.COMPRESSED_SUFFIX + "$")
_EXPORT_FORMATS = ("onnx", "hdf5", "keras")


def describe_folder(folder: Folder) -> Part:
    parts = _parts(folder, REMOTE_THREADS if is_url(folder.location) else 1)
    sets = [part for part in parts if part.tensors]
    if not sets and not any(part.flaws or part.format not in ("json", "yaml") for part in parts):
        raise ForeignError("the folder holds no checkpoint of any format that samerun knows", file=folder.location)
    main = _main_set(parts)
    if main:
        main.name = ()
    formats = dict.fromkeys(part.format for part in sets or parts if part.format)
    whole = Part(" + ".join(formats) or "folder", unread=folder.unread)
    for part in parts:
        whole.include(part, part.name)
    whole.flaws = list({(str(flaw), flaw.offset): flaw for flaw in whole.flaws}.values())
    return whole


def _main_set(parts: list[Part]) -> Part | None:
    """The only set of tensors, if there is just one. An export beside it changes none of its keys."""
    sets = [part for part in parts if part.tensors]
    sets = [part for part in sets if part.format not in _EXPORT_FORMATS] or sets
    return sets[0] if len(sets) == 1 else None


def _stem(name: str) -> str:
    return _SUFFIX.sub("", name, count=1) or name


def _parts(folder: Folder, threads: int) -> list[Part]:
    """Each part's name is its place in this folder. Its subfolders share the threads."""
    for name in [name for name in folder.folders if name.startswith(".")]:
        if not folder.folders[name].matching(r"\.zarray|zarr\.json"):  # Orbax names a folder after each key.
            folder.skip(name, "in a hidden folder")
    flaws = list(signs(folder))
    parts = [Part("", flaws=flaws)] if flaws else []
    for claim in registry.claimants(folder):
        try:
            parts += claim(folder)
        except DamageError as flaw:
            parts.append(Part("", flaws=[flaw]))
        except MALFORMED as error:
            layout = claim.__module__.rpartition(".")[2]
            raise folder.unsupported(f"this variant of the {layout} layout cannot be read ({explain(error)})") from None
    parts += _single_files(folder)
    for name, inner in zip(folder.folders, _of_subfolders(folder, threads), strict=True):
        main = _main_set(inner)
        # A rank's file keeps its name when it is the only one, so that keys do not depend on the world size.
        if main and len(main.name) == 1 and not re.search(r"rank_?\d", main.name[0]):
            main.name = ()
        for part in inner:
            part.name = (name, *part.name)
        parts += inner
    _tell_apart(parts)
    return parts


def _of_subfolders(folder: Folder, threads: int) -> list[list[Part]]:
    """The parts of each subfolder. At a URL they are read side by side, so that their round trips overlap."""
    subfolders = list(folder.folders.values())
    at_once = min(threads, len(subfolders))
    if at_once < 2:
        return [_parts(subfolder, threads) for subfolder in subfolders]
    describe = functools.partial(_parts, threads=threads // at_once)
    return [parts for _, parts in run_units(describe, subfolders, threads=at_once)]


def _single_files(folder: Folder) -> Iterator[Part]:
    def describe(file: File, name: str) -> Part | ForeignError:
        try:
            return _single_file(file, name)
        except ForeignError as error:
            return error
        except DamageError as flaw:
            return Part("", flaws=[flaw])

    for name, _, part in side_by_side(dict(folder.files), describe):
        if isinstance(part, ForeignError):
            folder.skip(name, part.reason)
        else:
            part.name, part.suffixed = (_stem(name),), name
            yield part


def _single_file(file: File, name: str) -> Part:
    if name.startswith("."):
        raise file.foreign("a hidden file")
    head, kind = file.head(), text.kind_of(name)
    if registry.is_part_name(name) or (text.cannot_be_empty(name) and registry.is_placeholder(head)):
        return registry.describe_part(file, name)
    if registry.is_placeholder(head):
        raise file.foreign("a Git LFS pointer" if head else "an empty file")
    if kind and registry.module_for(head) is None:
        return text.describe(file, name, kind)
    return registry.describe_named(file, name)


def _tell_apart(parts: list[Part]) -> None:
    """Give back their suffixes to parts that would share a name, as `model.pt` and `model.safetensors` would."""
    names = Counter(part.name for part in parts if part.tensors)
    for part in parts:
        if part.tensors and part.suffixed and len(part.name) == 1 and names[part.name] > 1:
            part.name = (part.suffixed,)
