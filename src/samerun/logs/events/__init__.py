"""TensorBoard event files. `framing` cuts and checks records, `places` finds the scalars in one, `scan` in all."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from samerun.core import words
from samerun.core.series import Dropped, Run, Series
from samerun.logs.events.scan import Scan, scan
from samerun.logs.points import build_run, dropped_from, timing_from
from samerun.storage import Store

# The writer's opening record marks the start, unless the scalars carry times of another clock.
_LONGEST_START_UP = 6 * 3600


def is_event_file(name: str) -> bool:
    return "tfevents" in posixpath.basename(name) and not name.endswith((".profile-empty", ".sagemaker-uploaded"))


def read(store: Store, names: Sequence[str]) -> Run:
    notes: list[str] = []
    folders: dict[str, list[Scan]] = {}
    for name in sorted(names, key=words.natural):
        folders.setdefault(posixpath.dirname(name), []).append(scan(store, name, notes))
    voided: dict[str, list[Dropped]] = {folder: [] for folder in folders}
    by_folder = {folder: _join(scans, voided[folder]) for folder, scans in folders.items()}
    if any(voided.values()):
        notes.append("event files overlap, as after a restart, and the later file's values were kept")
    dropped = []
    uses = Counter(chain.from_iterable(by_folder.values()))
    logged: dict[str, Series] = {}
    for folder, tags in by_folder.items():
        for tag, series in tags.items():
            name = _name(folder, tag, uses[tag] > 1)
            while name in logged or (name != tag and name in uses):
                name = f"{folder or '.'}/{name}"
            logged[name] = series
            dropped += [entry._replace(series=name) for entry in voided[folder] if entry.series == tag]
    timing = _timing(list(chain.from_iterable(folders.values())))
    return build_run(store.location, "tensorboard", logged, notes, dropped, **timing)


def _join(scans: list[Scan], voided: list[Dropped]) -> dict[str, Series]:
    """One folder's files in the order they were opened. A later file voids earlier values from its first step on."""
    tags: dict[str, list[Series]] = {}
    for found in sorted(scans, key=lambda found: int(found.opened or 0)):
        for tag, parts in tags.items():
            restarts = [found.restart] if found.restart is not None else []
            if tag in found.tags:
                restarts.append(int(found.tags[tag].steps[0]))
            if not restarts:
                continue
            first = min(restarts)
            for index, part in enumerate(parts):
                void = part.where(part.steps >= first)
                if len(void.steps):
                    voided.append(dropped_from("superseded", tag, void.values, void.steps))
                parts[index] = part.where(part.steps < first)
        for tag, series in found.tags.items():
            tags.setdefault(tag, []).append(series)
    return {tag: Series(*map(np.concatenate, zip(*parts, strict=True))) for tag, parts in tags.items()}


def _name(folder: str, tag: str, shared: bool) -> str:
    # add_scalars() gives every key one tag, and a folder: TAG/KEY in tensorboardX, TAG_KEY in PyTorch.
    for stem in (f"{tag}/", tag.replace("/", "_") + "_"):
        found = re.search(rf"(?<![^/]){re.escape(stem)}(?=.)", folder)
        if found and (shared or not found.start()):
            return f"{folder[: found.start()]}{tag}/{folder[found.end() :]}"
    return f"{folder}/{tag}" if shared and folder else tag


def _timing(scans: list[Scan]) -> dict[str, Any]:
    times = list(chain.from_iterable(found.span for found in scans))
    if not times:
        return {}
    first, last = min(times), max(times)
    opened = [found.opened for found in scans if found.opened and 0 <= first - found.opened <= _LONGEST_START_UP]
    start = min(opened, default=first)
    # Tags may count other things than steps, so the clock follows the one tag with the most points.
    steady = max((found.clock for found in scans if found.clock), key=lambda clock: len(clock.steps))
    timing = timing_from(*steady, start=start)
    return {**timing, "seconds": float(last - start)} if timing else {}
