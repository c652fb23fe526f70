"""Compares a save with those before it. A kill between two of a save's files may leave no other sign."""

import posixpath
import re
from collections import Counter
from typing import NamedTuple

from samerun.core import words
from samerun.formats.registry import is_part_name
from samerun.saves import names
from samerun.saves.families import family
from samerun.saves.folder import RunFolder, SavedFile
from samerun.saves.markers import why_unfinished
from samerun.saves.series import Save, SaveSeries

_MOST_COMPARED = 3
_LONGEST_SAVE_SECONDS = 120
"""A file with no tensors that was written longer than this after a save's tensors was added by something else."""

# Shards that an index or a header counts. Their format finds a missing one, and their number may change.
_COUNTED_SHARD = re.compile(r"[-_]\d+-of-\d+|\.index\.json$|__\d+(_\d+)?(?=\.(distcp|metadata))|(?<=zero_pp_rank_)\d+")
_ORBAX_INDEXES = ("_METADATA", "manifest.ocdbt")
_WEIGHTS_SUFFIX = re.compile(r"(pytorch_)?(?P<stem>[a-z_]*model)\.(safetensors|bin)")
# What the Trainer, Orbax and OLMo-core write last, at the top of a save.
_LAST_FILES = ("trainer_state.json", "_CHECKPOINT_METADATA", ".metadata.json")


class MissingFiles(NamedTuple):
    """What a save lacks, compared with those before it."""

    reason: str
    is_explained: bool = False
    """The save shows in another way that it is finished, or that the trainer now writes other files."""
    is_only_ranks: bool = False
    """It has every kind of file, but fewer of some, as after a restart at a smaller world size."""
    is_doubtful: bool = False
    """The save before it lacks the same, so the trainer may now write less; or what it lacks may be later copies."""


class _Parts(NamedTuple):
    counts: Counter[str]
    """How many files the save has of each kind."""
    examples: dict[str, str]
    """The name of each kind's last file."""
    with_tensors: set[str]
    times: dict[str, float]
    """When each kind's last file was written, where that is known."""


def find_missing_files(run: RunFolder, save: Save, series: SaveSeries) -> MissingFiles | None:
    """The files that a save lacks and that all its whole predecessors have, if there are any."""
    before = _predecessors(run, save, series)
    if not before:
        return None
    ours = _parts(run, save)
    theirs = [_parts(run, other) for other in before]
    alike = [parts.counts == ours.counts for parts in theirs]
    if alike[:2] == [True, True]:
        return None
    whole = _whole(theirs)
    expected = theirs[whole[0]].counts.copy()
    for index in whole:
        expected &= theirs[index].counts
    lacking = expected - ours.counts
    if not lacking:
        return None
    reference = theirs[whole[0]]
    examples = sorted(reference.examples[kind] for kind in lacking)
    reason = f"it has no file like {words.some(examples)}, as {before[whole[0]].name} has"
    if any(map(names.is_done_marker, examples)):
        return MissingFiles(reason)
    has_marker = any(map(names.is_done_marker, ours.examples.values()))
    has_new_kinds = bool(ours.with_tensors - set(reference.counts))
    has_last_file = any(name in _LAST_FILES for name in ours.examples.values())
    is_only_ranks = all(kind in ours.counts for kind in lacking)
    is_only_notes = reference.with_tensors.isdisjoint(lacking)
    is_explained = has_marker or has_new_kinds or (has_last_file and (is_only_ranks or is_only_notes))
    is_explained = is_explained or (alike[0] and is_only_notes)
    saved_at = run.written(save)
    are_later = saved_at is not None and all(reference.times.get(kind, 0) > saved_at for kind in lacking)
    is_doubtful = alike[0] or (are_later and _is_late(reference, lacking))
    return MissingFiles(reason, is_explained, is_only_ranks, is_doubtful)


def _is_late(parts: _Parts, kinds: Counter[str]) -> bool:
    """True if the files of these kinds came long after the rest of their save, as a backup or a conversion does."""
    rest = [time for kind, time in parts.times.items() if kind not in kinds]
    return bool(rest) and all(parts.times[kind] > max(rest) + _LONGEST_SAVE_SECONDS for kind in kinds)


def why_placeholders(run: RunFolder, name: str, before: list[Save]) -> str | None:
    """The reason, if a checkpoint's tensors are empty, as when ZeRO-3 weights are saved without gathering them."""
    contents = run.contents(name)
    empty = contents.empty_keys()
    if not empty:
        return None
    if len(empty) == len(contents.shapes):
        return "all its tensors are empty"
    for other in before[:_MOST_COMPARED]:
        earlier = run.contents(other.name)
        emptied = (empty & earlier.shapes.keys()) - earlier.empty_keys()
        if len(emptied) > len(empty) / 2 and len(emptied) > len(contents.shapes) / 10:
            return f"{words.some(sorted(emptied))} are empty, and are not in {other.name}"
    return None


def _predecessors(run: RunFolder, save: Save, series: SaveSeries) -> list[Save]:
    found = []
    for other in series.before(save):
        if other.label == save.label and why_unfinished(run, other) is None:
            found.append(other)
        if len(found) == _MOST_COMPARED:
            break
    return found


def _whole(saves: list[_Parts]) -> list[int]:
    """The indexes of the saves that are taken to be whole: not empty, and not a mere part of every older one."""
    whole = []
    for index, parts in enumerate(saves):
        older = [other for other in saves[index + 1 :] if other.counts]
        is_partial = bool(older) and all(parts.counts < other.counts for other in older)
        if parts.counts and not is_partial:
            whole.append(index)
    return whole or [0]


def _parts(run: RunFolder, save: Save) -> _Parts:
    parts = _Parts(Counter(), {}, set(), {})
    saved_at = run.written(save)
    for entry in save.entries + save.notes:
        listing = run.listing(entry.name)
        orbax_folders = [posixpath.dirname(path) for path in listing if path.endswith(_ORBAX_INDEXES)]
        for inner in sorted(listing, key=words.natural):
            name = inner or entry.name
            holds_tensors = is_part_name(posixpath.basename(name)) or not (inner or entry.is_notes)
            if not _is_of_the_save(name, inner, listing[inner], None if holds_tensors else saved_at):
                continue
            path, is_counted = _without_counted_shards(inner, orbax_folders)
            kind = f"{entry.kind}/{family(path)}"
            parts.counts[kind] = 1 if is_counted else parts.counts[kind] + 1
            parts.examples[kind] = name
            written = listing[inner].time
            if written:
                parts.times[kind] = written
            if holds_tensors and not name.startswith("."):
                parts.with_tensors.add(kind)
    return parts


def _is_of_the_save(name: str, inner: str, file: SavedFile, saved_at: float | None) -> bool:
    if names.is_done_marker(name):
        return True
    if names.is_report(name) or names.is_side_product(inner) or names.is_temporary(inner) or not file.size:
        return False
    is_late = saved_at is not None and file.time is not None and file.time > saved_at + _LONGEST_SAVE_SECONDS
    return not is_late


def _without_counted_shards(path: str, orbax_folders: list[str]) -> tuple[str, bool]:
    """The path that stands for a set of shards which its format counts, and whether this file is one of them."""
    for folder in sorted(orbax_folders, key=len):
        if not folder or path.startswith(f"{folder}/"):
            return folder, True
    plain = _WEIGHTS_SUFFIX.sub(r"\g<stem>.bin", _COUNTED_SHARD.sub("", path))
    return plain, plain != path
