"""A tar archive is a folder whose files lie in one file."""

import io
import posixpath
import tarfile
from typing import Any

from samerun.core.errors import OutsideError
from samerun.formats.base.files import File, Folder
from samerun.formats.base.part import Part
from samerun.formats.folders import describe_folder
from samerun.formats.registry import is_part_name, module_for, plugin_for
from samerun.seals import is_ours

_MOST_MEMBERS = 200_000
_MOST_LINKS_IN_A_ROW = 8


def describe(file: File) -> Part:
    if file.offset:
        raise file.foreign("a tar archive inside another")
    members, links = _members(file)
    unresolved = _follow(links, members)
    if members.keys() >= {"pickle", "storages", "tensors"}:
        raise file.unsupported("torch.save's tar container from before 2017", "Load it with torch and save it again.")
    named = any(map(is_part_name, [*members, *unresolved]))
    if not named and not any(module_for(each.head()) or plugin_for(each) for each in members.values()):
        raise file.foreign("a tar archive that holds no checkpoint")
    location = file.store.describe(file.name)
    folder = Folder.of(location, "", members.items())
    for name, target in unresolved.items():
        if is_part_name(name):
            raise file.damaged(f"{name} is a link to {target}, which is not in the archive", kind="missing")
        folder.unread[name] = f"a link to {target}, which is no file of the archive"
    while not folder.files and len(folder.folders) == 1:
        [folder] = folder.folders.values()
    part = describe_folder(folder)
    part.format += " (tar)"
    part.unread = {f"{posixpath.basename(location)}/{name}": reason for name, reason in part.unread.items()}
    return part


def _members(file: File) -> tuple[dict[str, File], dict[str, str]]:
    """The files, and each link's target."""
    members: dict[str, File] = {}
    links: dict[str, str] = {}
    stream = _TarStream(file)
    try:
        with tarfile.open(fileobj=stream, mode="r:") as archive:
            for count, member in enumerate(archive):
                if count > _MOST_MEMBERS:
                    raise file.unsupported(f"a tar archive is past the limit of {_MOST_MEMBERS:,} members")
                if member.isdir() or is_ours(member.name):
                    continue
                name = _inside(file, member.name)
                if member.issym() or member.islnk():
                    base = posixpath.dirname(name) if member.issym() else ""
                    links[name] = _inside(file, posixpath.join(base, member.linkname))
                elif member.isfile() and not member.issparse():
                    members[name] = file.slice(member.offset_data, member.size)
                else:
                    raise file.unsupported(f"the tar member {name} is not an ordinary file")
            end = archive.offset
    except tarfile.TarError as error:
        if stream.ran_out:
            raise file.cut_short(file.size + 1) from None
        raise file.damaged(f"the tar archive is malformed ({error})") from None
    # tarfile takes a damaged header, or a cut between two members, for the archive's end.
    if any(file.read(end, 2 * tarfile.BLOCKSIZE)):
        raise file.damaged("a tar header is damaged", end, tarfile.BLOCKSIZE)
    return members, links


def _follow(links: dict[str, str], members: dict[str, File]) -> dict[str, str]:
    """Add the links that lead to a file to the members, and return the others."""
    for _ in range(_MOST_LINKS_IN_A_ROW):
        members |= {name: members[target] for name, target in links.items() if target in members}
    return {name: target for name, target in links.items() if name not in members}


def _inside(file: File, name: str) -> str:
    path = posixpath.normpath(name)
    if path.startswith("/") or ".." in path.split("/"):
        raise OutsideError(name, file=file.store.describe(file.name))
    return path


class _TarStream(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0
        self.ran_out = False
        """True once a read has reached past the end of the file."""

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: Any = 0) -> int:
        self._position = offset
        return offset

    def read(self, size: int | None = -1) -> bytes:
        left = self._file.size - self._position
        self.ran_out |= (size or 0) > left
        size = min(size or 0, left)
        if size > 1 << 20:
            raise self._file.unsupported("a tar header is past the limit of 1 MiB")
        data = self._file.read(self._position, size) if size > 0 else b""
        self._position += len(data)
        return data
