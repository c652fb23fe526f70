"""A checkpoint file or tar archive compressed as a whole, as Composer writes them."""

from samerun.core.checkpoint import Guard
from samerun.core.errors import DamageError
from samerun.formats.base.blobs import Blob, Wrapping
from samerun.formats.base.files import HEAD_BYTES, File
from samerun.formats.base.part import Part
from samerun.formats.registry import describe_file, is_part_name, module_for, plugin_for
from samerun.storage.codecs import codec_of, expand
from samerun.storage.expanded import Derived, Held

_FIRST_READ = 32 << 10
_PZSTD = b"\x50\x2a\x4d\x18"
"""It starts with a skippable frame of 12 bytes."""


def describe(file: File) -> Part:
    codec, head = codec_of(file.head()) or "", b""
    if isinstance(file.store, Derived):
        raise file.foreign("compressed data inside compressed data")
    try:
        for chunk in expand(file.store, file.span, codec, step=_FIRST_READ):
            head += chunk
            if len(head) >= HEAD_BYTES:
                break
    except DamageError:
        if is_part_name(file.name):
            raise
    if module_for(head) in (None, "compressed") and not plugin_for(File.whole(Held(file.store, file.span, head), "")):
        raise file.foreign(f"a {codec} file that holds no checkpoint")
    blob = Blob(file, Wrapping(codec))
    try:
        part = describe_file(blob.open()).wrapped_in(blob)
    except DamageError as error:
        error.offset, error.length = file.offset, file.size
        raise
    part.format += f" ({codec})"
    part.guards = [Guard(f"stream:{codec}", *file.span)]
    return part


def contents(file: File, codec: str) -> tuple[File, Part]:
    """The expanded file and its description. Expanding it checks the codec's checksum, if there is one."""
    inner = Blob(file, Wrapping(codec)).open()
    return inner, describe_file(inner)


def has_checksum(file: File, codec: str) -> bool:
    head = file.read(12 if file.read(0, 4) == _PZSTD else 0, 8)
    flagged = {"xz": head[7] & 15, "zstd": head[4] & 4, "lz4": head[4] & 20, "lzma": 0}
    return bool(flagged.get(codec, True))
