"""The seal file: write it, find it, check a range against it."""

import os

from samerun.storage.atomic import TEMPORARY_SUFFIX

SEAL_SUFFIX = ".samerun-seal"


def is_ours(name: str) -> bool:
    """Whether a file is a seal, or what an interrupted write of one left: never part of a checkpoint."""
    return name.endswith((SEAL_SUFFIX, TEMPORARY_SUFFIX))


def seal_is_required() -> bool:
    """Whether loaders are to refuse a file that has no seal."""
    return os.environ.get("SAMERUN_REQUIRE_SEAL", "").strip().lower() not in ("", "0", "false", "no", "off")
