"""Where seals lie, and which of them speaks for a file."""

import logging
import os
import posixpath
from collections.abc import Iterator
from typing import NamedTuple

from samerun.core.errors import DamageError, NotFoundError, RefusedError, UsageError
from samerun.seals import SEAL_SUFFIX
from samerun.seals.manifest import Seal, SealedFile
from samerun.storage import Location, Store, display, is_url, join, name_of, parent


class SealScope(NamedTuple):
    """A seal, as it bears on the file or folder that was asked about."""

    seal: Seal
    files: dict[str, SealedFile]
    """By their names in the store of that file or folder."""
    closed: str | None
    """If set, files whose names start with this and that are not listed are out of place."""


def own_seal(location: Location, *, single: bool) -> str:
    """Where the seal of this file or folder belongs. It is hidden, or `checkpoint_*` would match it."""
    return join(parent(location), f".{name_of(location)}{SEAL_SUFFIX}") if single else join(location, SEAL_SUFFIX)


def find_seal(location: Location, *, single: bool, given: Location | None = None) -> SealScope | None:
    """The seal that was given, else that of the file or folder itself, else the nearest above it that lists it."""
    name = name_of(location)
    if given is not None:
        seal = Seal(given)
        # A folder's seal does not say where the folder is: a file goes by the longest end of its path that is listed.
        parts = (display(location) if is_url(location) else os.path.abspath(location)).split("/")[:-1]
        endings = ["/".join([*parts[i:], name]) for i in range(len(parts) + 1)] if single else []
        for inner in ["", *endings]:
            scope = _scope(seal, inner, name, single)
            if scope:
                return scope
        raise UsageError(f"is not a seal of {display(location)}", file=seal.location)
    for candidate, inner in _candidates(location, single):
        try:
            seal = Seal(candidate)
        except NotFoundError:
            continue
        except RefusedError as error:
            # A presigned URL opens one file, and web servers refuse hidden names. Where a folder can be listed,
            # a refusal means that the seal is there.
            if not single and not candidate.lower().startswith(("http://", "https://")):
                raise
            logging.getLogger("samerun").info("Going on without a seal. %s", error)
            continue
        scope = _scope(seal, inner, name, single)
        if scope:
            return scope
        if not inner:
            raise _wrong_kind(seal, single)
    return None


def inner_seals(store: Store) -> dict[str, str]:
    """The names of the seals below a folder's own, outermost first, each with its file, or its folder and a slash."""
    found = {}
    paths = [path for path in store.files() if path.endswith(SEAL_SUFFIX)]
    for path in sorted(paths, key=lambda path: path.count("/")):
        folder, name = posixpath.split(path)
        if name.startswith(".") and path != SEAL_SUFFIX:
            found[path] = posixpath.join(folder, name.removesuffix(SEAL_SUFFIX)[1:])
    return found


def open_inner(location: Location, path: str, target: str) -> SealScope:
    """One of `inner_seals`, as it bears on the folder at `location`."""
    seal, single = Seal(join(location, path)), not target.endswith("/")
    scope = _scope(seal, "", target, single)
    if scope is None:
        raise _wrong_kind(seal, single)
    if single:
        return scope
    files = {target + name: file for name, file in scope.files.items()}
    return SealScope(seal, files, target if seal.exhaustive else None)


def _wrong_kind(seal: Seal, single: bool) -> DamageError:
    return seal.damaged(f"it is not the seal of a {'file' if single else 'folder'}")


def _scope(seal: Seal, inner: str, name: str, single: bool) -> SealScope | None:
    """`inner` is the path from the seal's folder to what was asked about."""
    if single:
        return SealScope(seal, {name: seal.files[inner]}, None) if inner in seal.files else None
    prefix = f"{inner}/" if inner else ""
    files = {path[len(prefix) :]: file for path, file in seal.files.items() if path and path.startswith(prefix)}
    return SealScope(seal, files, "" if seal.exhaustive else None) if files else None


def _candidates(location: Location, single: bool) -> Iterator[tuple[str, str]]:
    yield own_seal(location, single=single), ""
    if is_url(location):
        # Credentials are often good for one prefix alone, so nothing above it is asked for.
        if single:
            yield own_seal(parent(location), single=False), name_of(location)
        return
    path, real = os.path.abspath(location), os.path.realpath(location)
    yield from _above(path)
    if real != path:
        yield own_seal(real, single=single), ""
        yield from _above(real)


def _above(path: str) -> Iterator[tuple[str, str]]:
    folder = path
    while folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
        yield own_seal(folder, single=False), os.path.relpath(path, folder)
