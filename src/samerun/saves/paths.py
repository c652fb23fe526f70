"""The path that stands for a save whose files are known."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from samerun.saves.names import is_shard, is_side_product, label_of


def is_extra(name: str) -> bool:
    """True for a file that a restart is unlikely to read: a side product, or the best or final model."""
    return is_side_product(name) or label_of(name) in ("best", "final")


def path_of_save(main: str, files: Iterable[str]) -> str:
    """What a trainer is given to resume from: the file `main`, or the folder that was written with it.

    `files` are all that the save wrote. Paths are relative to the run's folder.
    """
    path = PurePosixPath(main)
    # A file with a number of its own is a whole checkpoint, even in a folder such as `version_0`.
    if _has_number(path.name) and not is_shard(path.name):
        return main
    numbered = [folder for folder in reversed(path.parents) if _has_number(folder.name)]
    if numbered:
        return str(numbered[0] if is_shard(numbered[-1].name) else numbered[-1])
    siblings = [name for name in files if PurePosixPath(name).parent == path.parent and not is_extra(name)]
    return str(path.parent) if len(siblings) > 1 and path.parent.name else main


def _has_number(name: str) -> bool:
    return re.search(r"\d", name) is not None
