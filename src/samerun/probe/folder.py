"""The output folder: what is in it, and which of that can belong to a checkpoint."""

import contextlib
import os
import re

Stamp = tuple[int, int, int]
"""Size, time of change and inode: together they tell one version of a file from the next."""

_LOG = re.compile(
    r"\.(log|out|err|csv|tsv|jsonl|ndjson|png|jpe?g|svg|pdf|html|md|wandb|lock|pyc?)$|tfevents|(^|/)wandb/"
    r"|(^|[/_.-])(logs?|loss|losses|metrics?|history|stdout|stderr)([_.-]?(rank)?\d+)?\.(txt|json)$",
    re.IGNORECASE,
)


def is_log(name: str) -> bool:
    return _LOG.search(name) is not None


def stamp(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ino


def listing(root: str) -> dict[str, Stamp]:
    """Every file by its relative path. Files may come and go meanwhile."""
    found = {}
    folders = [""]
    while folders:
        prefix = folders.pop()
        with contextlib.suppress(OSError), os.scandir(os.path.join(root, prefix)) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    folders.append(f"{prefix}{entry.name}/")
                else:
                    with contextlib.suppress(OSError):
                        found[prefix + entry.name] = stamp(entry.stat(follow_symlinks=False))
    return found


def changes(before: dict[str, Stamp], after: dict[str, Stamp]) -> dict[str, Stamp]:
    return {name: now for name, now in after.items() if before.get(name) != now}
