"""What the verified loads share: a file whose reads are checked, and errors that name what was hit."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from samerun.core.errors import DamageError, DamageKind
from samerun.integrity.damage import findings_of, from_error
from samerun.seals import seal_is_required
from samerun.seals.checked import CheckedStore
from samerun.seals.find import find_seal
from samerun.seals.manifest import SealedFile
from samerun.storage import Location, open_store

_log = logging.getLogger("samerun")


def sealed_as(location: Location, seal: Location | None) -> SealedFile | None:
    scope = find_seal(location, single=True, given=seal)
    return next(iter(scope.files.values())) if scope else None


class VerifiedFile:
    """If the file is `sealed`, every read from `store` is checked against that."""

    def __init__(self, location: Location, sealed: SealedFile | None, require_seal: bool | None) -> None:
        self._plain = open_store(location)
        if not self._plain.single:
            raise DamageError("is a folder, not a file", kind="missing", file=self._plain.location)
        if sealed is None and (seal_is_required() if require_seal is None else require_seal):
            raise DamageError("there is no seal, and one is required", kind="missing", file=self._plain.location)
        [self.name] = self._plain.files()
        self.sealed = sealed
        self.store = CheckedStore(self._plain, sealed) if sealed else self._plain

    def require_sealed_size(self) -> None:
        size = self._plain.size(self.name)
        if self.sealed and size != self.sealed.size:
            reason = f"the file has {size:,} bytes, and was sealed with {self.sealed.size:,}"
            kind: DamageKind = "truncated" if size < self.sealed.size else "corrupt"
            raise DamageError(reason, kind=kind, file=self.store.location)

    def warn_unchecked(self) -> None:
        _log.warning("%s: neither a seal nor a checksum vouches for what is loaded from it", self.store.location)

    @contextmanager
    def naming_damage(self) -> Iterator[None]:
        try:
            yield
        except DamageError as error:
            if self.sealed is None or error.file != self.store.location:
                raise
            [finding] = findings_of([from_error(error, self._plain)], {self.name: self.sealed})
            raise reworded(error, finding.message.removeprefix(f"{self.name}: ")) from None
        self.store.assert_unchanged()


def reworded(error: DamageError, reason: str) -> DamageError:
    return DamageError(
        reason, kind=error.kind, file=error.file, offset=error.offset, length=error.length, fix=error.fix
    )
