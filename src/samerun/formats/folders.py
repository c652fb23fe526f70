"""A folder of parts is one checkpoint."""

import re
from collections import Counter
from collections.abc import Iterator

from samerun.core.errors import DamageError
from samerun.formats import registry, text
from samerun.formats.base.files import MALFORMED, File, Folder, ForeignError, explain, with_heads
from samerun.formats.base.part import Part
from samerun.formats.unfinished import signs

# Damage to a file's first bytes hides its format. With one of these names it is still no foreign file.
_PART_NAME = re.compile(
    r".*\.(safetensors|pt|pth|ckpt|npy|npz|gguf|msgpack|distcp)|(random_states|custom_checkpoint)_\d+\.pkl"
    r"|((diffusion_)?pytorch_(model|optim)|adapter_model|optimizer|scheduler|sampler|training_args).*\.bin"
)
_PACKED_NAME = re.compile(r".*\.pkl|.*\.(pt|pth|ckpt|safetensors|tar)\.(gz|bz2|xz|lzma|zst|lz4)|.*\.tgz")
_SUFFIX = re.compile(r"(\.[A-Za-z]\w{0,11})?(\.(gz|bz2|xz|lzma|zst|lz4))?$")


def describe_folder(folder: Folder) -> Part:
    parts = _parts(folder)
    sets = [part for part in parts if part.tensors]
    if not sets and not any(part.flaws or part.format not in ("json", "yaml") for part in parts):
        raise ForeignError("the folder holds no checkpoint of any format that samerun knows", file=folder.location)
    if len(sets) == 1:
        sets[0].name = ()
    formats = dict.fromkeys(part.format for part in sets or parts if part.format)
    whole = Part(" + ".join(formats) or "folder", unread=folder.unread)
    for part in parts:
        whole.include(part, part.name)
    return whole


def is_part_name(name: str) -> bool:
    return _PART_NAME.fullmatch(name) is not None


def _stem(name: str) -> str:
    return _SUFFIX.sub("", name, count=1) or name


def describe_part(file: File, name: str) -> Part:
    """A file that some index or layout counts on: if it is foreign, it is damaged."""
    try:
        return registry.describe_file(file)
    except ForeignError:
        if registry.module_for(file.head()) in (None, "flax", "pytorch.plain"):
            raise registry.unrecognised(file, f"a {name[name.rfind('.') :]} file") from None
        raise


def _parts(folder: Folder) -> list[Part]:
    """Each part's name is its place in this folder."""
    for name in [name for name in folder.folders if name.startswith(".")]:
        folder.skip(name, "in a hidden folder")
    parts = [Part("", flaws=flaws)] if (flaws := list(signs(folder))) else []
    for claim in registry.claimants(folder):
        try:
            parts += claim(folder)
        except DamageError as flaw:
            parts.append(Part("", flaws=[flaw]))
        except MALFORMED as error:
            layout = claim.__module__.rpartition(".")[2]
            raise folder.unsupported(f"this variant of the {layout} layout cannot be read ({explain(error)})") from None
    parts += _single_files(folder)
    for name, subfolder in folder.folders.items():
        inner = _parts(subfolder)
        sets = [part for part in inner if part.tensors]
        # A rank's file keeps its name when it is the only one, so that keys do not depend on the world size.
        if len(sets) == 1 and len(sets[0].name) == 1 and not re.search(r"rank_?\d", sets[0].name[0]):
            sets[0].name = ()
        for part in inner:
            part.name = (name, *part.name)
        parts += inner
    _tell_apart(parts)
    return parts


def _single_files(folder: Folder) -> Iterator[Part]:
    for name, file in with_heads(dict(folder.files)):
        try:
            part = _single_file(file, name)
        except ForeignError as error:
            folder.skip(name, error.reason)
            continue
        except DamageError as flaw:
            part = Part("", flaws=[flaw])
        part.name, part.file = (_stem(name),), name
        yield part


def _single_file(file: File, name: str) -> Part:
    if name.startswith("."):
        raise file.foreign("a hidden file")
    if is_part_name(name):
        return describe_part(file, name)
    head, kind = file.head(), text.kind_of(name)
    if registry.module_for(head) is None and kind and (head or kind == "json") and not head.startswith(b"version h"):
        return text.describe(file, name, kind) if head else registry.describe_file(file)
    is_packed = _PACKED_NAME.fullmatch(name)
    if not head and not is_packed:
        raise file.foreign("an empty file")
    try:
        return registry.describe_file(file)
    except DamageError as flaw:
        # Such first bytes also come about by chance, and an LFS pointer may stand for anything.
        if not kind and registry.module_for(head) in (None, "flax", "pytorch.plain", "compressed") and not is_packed:
            raise file.foreign(flaw.reason) from None
        raise


def _tell_apart(parts: list[Part]) -> None:
    """`model.pt` and `model.safetensors` keep their suffixes."""
    names = Counter(part.name for part in parts if part.tensors)
    for part in parts:
        if part.tensors and part.file and len(part.name) == 1 and names[part.name] > 1:
            part.name = (part.file,)
