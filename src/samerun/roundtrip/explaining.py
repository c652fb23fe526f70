"""The differences after a load, as findings."""

import re
from dataclasses import replace
from typing import Any

from samerun.checkpoints import Comparison, Options, compare
from samerun.core.checkpoint import Checkpoint, KeyPath, Tensor, Value, join_key
from samerun.core.report import BLOCKING_CAUSES, Finding
from samerun.core.words import brief
from samerun.roundtrip.loading import Item, Kind, LoadDifferences
from samerun.roundtrip.results import Loader, Saver
from samerun.roundtrip.snapshot import Snapshot
from samerun.roundtrip.wording import finding, named

_NAMES = ("the saved state", "the loaded state")

# For each kind of difference: its cause, what it means and what to do.
_WORDS: dict[Kind, tuple[str, str, str | None]] = {
    "junk": ("not_loaded", "After the load, the junk that we put in is still in {}.", None),
    "as_built": ("not_loaded", "After the load, what build() made is still in {}.", None),
    "never_made": (
        "not_loaded",
        "The loaded state lacks {}, which training had made.",
        "dcp.load fills only the keys that it is given, and a fresh optimizer has none.",
    ),
    "copies_differ": ("replica", "After the load, ranks hold different copies of {}.", "Load it on every rank."),
    "own_copy_lost": (
        "replica",
        "Each rank had its own copy of {}, and not all of those came back.",
        "Save it under a key for each rank, or make the copies agree before saving.",
    ),
    "untied": (
        "changed",
        "The load puts new objects in the state, and so breaks the tie to {}.",
        "Load in place. load_state_dict(assign=True) unties weights and leaves the optimizer behind, "
        "and a new optimizer leaves its scheduler behind.",
    ),
    "statistic": (
        "replica",
        "Each rank keeps its own statistics in {}, and the load gave back another rank's, or their mean.",
        None,
    ),
    "no_rank": (
        "not_loaded",
        "Training changed {}, which no rank of the new layout loads.",
        "If a rank's progress matters, such as its place in the data, hand it to the ranks that remain.",
    ),
    "unplaced": (
        "unchecked",
        "Ranks hold different parts of {}, and we cannot tell how those of one layout map to those of the other.",
        "Use DTensor, or check each layout against itself.",
    ),
}


def explain(found: LoadDifferences, saver: Saver, loader: Loader) -> tuple[list[Finding], list[dict[str, Any]]]:
    """The findings, and the statistics of each tensor that differs."""
    findings = [_finding_of(kind, found, saver, loader) for kind in _WORDS if found.kinds.get(kind)]
    if not found.pairs:
        return findings, []
    unloaded_paths = {*found.kinds.get("junk", ()), *found.kinds.get("as_built", ())}
    unloaded = _compare({path: found.pairs[path] for path in unloaded_paths}, saver.trained, loader.loaded)
    statistics = [
        {**tensor, "cause": "not_loaded", "explanation": "the load left it as it was"} for tensor in unloaded.tensors
    ]
    wrong = {path: pair for path, pair in found.pairs.items() if path not in unloaded_paths}
    if wrong:
        # Tensors that are right take part too: one that is wrong may be a copy of one of those.
        comparison = _compare(wrong | _right_tensors(found, saver, loader), saver.trained, loader.loaded)
        explained = [each for each in comparison.findings if each.cause != "unchecked"]
        assert explained, "a difference went unexplained"
        ranks_by_key = {join_key(path): ranks for path, ranks in found.ranks.items()}
        findings += [_with_ranks(each, ranks_by_key, loader.task.layout.world) for each in explained]
        statistics += comparison.tensors
    findings.sort(key=lambda each: each.severity != "error" or each.cause in BLOCKING_CAUSES)
    return findings, statistics


def _finding_of(kind: Kind, found: LoadDifferences, saver: Saver, loader: Loader) -> Finding:
    cause, template, fix = _WORDS[kind]
    paths = found.kinds[kind]
    first = next(iter(paths))
    if kind == "never_made" and saver.trained.first(first).role != "optimizer":
        fix = None
    ranks = set().union(*paths.values())
    return finding(
        cause,
        template.format(named(paths)) + _example(kind, first, found),
        paths,
        ranks=ranks if len(ranks) < loader.task.layout.world else (),
        fix=fix,
        severity="warning" if kind in ("statistic", "no_rank", "unplaced") else "error",
        at_fault="load" if kind in ("copies_differ", "untied") else None,
    )


def _right_tensors(found: LoadDifferences, saver: Saver, loader: Loader) -> dict[KeyPath, tuple[Item, Item]]:
    """The recorded and the loaded item of each declared tensor that came back exactly."""
    pairs: dict[KeyPath, tuple[Item, Item]] = {}
    for path in saver.trained.copies:
        if path not in loader.loaded.copies or path in found.pairs:
            continue
        leaf = loader.loaded.first(path)
        if leaf.role != "attribute" and leaf.dtype and _agree(path, saver, loader):
            pairs[path] = saver.trained.item(path), loader.loaded.item(path)
    return pairs


def _agree(path: KeyPath, saver: Saver, loader: Loader) -> bool:
    if saver.trained.odd_ranks(path) or loader.loaded.odd_ranks(path):
        return False
    return all(saver.trained.has(path, None, leaf) for leaf in loader.loaded.copies[path].values())


def _example(kind: Kind, path: KeyPath, found: LoadDifferences) -> str:
    if kind == "junk" and path in found.junk_boxes:
        return f" Only a part was left out: {join_key(path)}{found.junk_boxes[path]}."
    a, b = found.pairs.get(path, (None, None))
    if kind == "as_built" and isinstance(a, Value) and isinstance(b, Value):
        return f" {join_key(path)} is {brief(b.value)}, and was {brief(a.value)} at the save."
    return ""


def _compare(pairs: dict[KeyPath, tuple[Item, Item]], record: Snapshot, loaded: Snapshot) -> Comparison:
    a = _as_checkpoint(_NAMES[0], record, [pair[0] for pair in pairs.values()])
    b = _as_checkpoint(_NAMES[1], loaded, [pair[1] for pair in pairs.values()])
    return compare(a, b, Options(names=_NAMES))


def _as_checkpoint(name: str, snapshot: Snapshot, items: list[Item]) -> Checkpoint:
    tensors = [item for item in items if isinstance(item, Tensor)]
    values = [item for item in items if isinstance(item, Value)]
    return Checkpoint(location=name, format="live", source=snapshot.store, tensors=tensors, values=values)


def _with_ranks(of_diff: Finding, ranks_by_key: dict[str, list[int]], world: int) -> Finding:
    """A finding of `diff`, with its ranks, and without its fix (a flag of `diff`) and its file (a snapshot)."""
    differing: set[int] = set()
    for key in of_diff.keys:
        differing.update(ranks_by_key.get(key, ()))
    ranks = sorted(differing) if len(differing) < world else []
    # A message that begins with a key keeps the key's spelling.
    message = re.sub("^the ", "The ", of_diff.message)
    details = {**of_diff.details, "ranks": ranks or None}
    return replace(of_diff, message=message, fix=None, file=None, rank=ranks[0] if ranks else None, details=details)
