"""What is in a folder, and what has changed there."""

import contextlib
import os

Stamp = tuple[int, int, int]
"""Size, time of change and inode: together they tell one version of a file from the next."""
Version = tuple[str, Stamp]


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
