"""What the same file of every checkpoint, and of every run, has in common."""

import re

_VARYING = re.compile(
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"  # a UUID
    # A hash, unless it is a file's whole name, as in Orbax's store.
    r"|(?<![0-9a-z])[0-9a-f]{8,}(?=[-_./])|(?<=[-_=])[0-9a-f]{8,}$"
    r"|(?:(?<=[=_-])-)?\d+(?:\.\d+)?(?:e[+-]\d+)?"
)


def family(name: str) -> str:
    return _VARYING.sub("#", name)


def counters(name: str) -> list[int]:
    """The name's whole numbers. Any other varying part, such as a score, stands as 0."""
    return [int(part) if part.isdigit() else 0 for part in _VARYING.findall(name)]
