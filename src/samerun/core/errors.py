"""The errors that bad input raises. Each is one line that names the file and the cause."""

from typing import Any, Literal

DamageKind = Literal["corrupt", "truncated", "missing", "incomplete"]


class SamerunError(Exception):
    """The check could not be made."""

    cause = "unreadable"

    def __init__(self, reason: str, *, file: str | None = None, fix: str | None = None) -> None:
        super().__init__(f"{file}: {reason}" if file else reason)
        self.reason = reason
        self.file = file
        self.fix = fix

    def __reduce__(self) -> tuple[Any, ...]:
        # Errors come back from other processes; the default would call __init__ with the joined message.
        return Exception.__new__, (type(self), *self.args), self.__dict__


class UsageError(SamerunError):
    """The arguments make no sense, or an extra is not installed."""

    cause = "usage"


class ReadError(SamerunError):
    """A read failed, or the file changed under it. This says nothing about the stored bytes."""


class NotFoundError(ReadError):
    """Nothing is at this path or URL."""


class RefusedError(ReadError):
    """A server refused the request. That does not say whether the file exists."""


class UnsupportedError(SamerunError):
    """The bytes were read, but are of no format that we know, or lie past one of our limits."""


class OutsideError(UnsupportedError):
    """An index, an archive or a seal names a path that leads out of the checkpoint."""

    def __init__(self, name: str, *, file: str | None) -> None:
        super().__init__(f"names a path outside the checkpoint: {name}", file=file)


class DamageError(SamerunError):
    """The bytes were read, and break their own format's rules."""

    def __init__(
        self,
        reason: str,
        *,
        kind: DamageKind = "corrupt",
        file: str | None = None,
        offset: int | None = None,
        length: int | None = None,
        fix: str | None = None,
    ) -> None:
        super().__init__(reason, file=file, fix=fix)
        self.kind = kind
        self.offset = offset
        self.length = length


def missing_extra(extra: str, purpose: str) -> UsageError:
    return UsageError(
        f"{purpose} needs the '{extra}' extra", fix=f'In your clone of samerun, run: pip install ".[{extra}]"'
    )
