"""The seal file: write it, find it, check a range against it."""

from samerun.storage.atomic import TEMPORARY_SUFFIX

SEAL_SUFFIX = ".samerun-seal"


def is_ours(name: str) -> bool:
    """Whether a file is a seal, or what an interrupted write of one left: never part of a checkpoint."""
    return name.endswith((SEAL_SUFFIX, TEMPORARY_SUFFIX))
