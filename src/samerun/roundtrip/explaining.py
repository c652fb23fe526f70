"""The differences after a load, as findings."""

from dataclasses import replace
from typing import Any

from samerun.checkpoints import Comparison, Options, compare
from samerun.core.checkpoint import Checkpoint, KeyPath, Tensor, Value, join_key
from samerun.core.report import BLOCKING_CAUSES, Finding
from samerun.core.words import brief
from samerun.roundtrip.loading import Differences, Item, Kind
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


def explain(found: Differences, saver: Saver, loader: Loader) -> tuple[list[Finding], list[dict[str, Any]]]:
    """The findings, and the statistics of each tensor that differs."""
    world = loader.task.layout.world
    ours = []
    for kind, (cause, message, fix) in _WORDS.items():
        if paths := found.kinds.get(kind):
            ranks = {rank for each in paths.values() for rank in each}
            told = finding(
                cause,
                message.format(named(paths)) + _example(kind, next(iter(paths)), found),
                paths,
                ranks=ranks if len(ranks) < world else (),
                fix=None
                if kind == "never_made" and saver.trained.first(next(iter(paths))).role != "optimizer"
                else fix,
                severity="warning" if kind in ("statistic", "no_rank", "unplaced") else "error",
                at_fault="load" if kind in ("copies_differ", "untied") else None,
            )
            ours.append(told)
    if not found.pairs:
        return ours, []
    left = {*found.kinds.get("junk", ()), *found.kinds.get("as_built", ())}
    measured = _compare({path: found.pairs[path] for path in left}, saver.trained, loader.loaded)
    # Tensors that are right take part too: one that is wrong may be a copy of one of those.
    right = {
        path: (saver.trained.item(path), loader.loaded.item(path))
        for path in saver.trained.copies.keys() & loader.loaded.copies.keys() - found.pairs.keys()
        if (leaf := loader.loaded.first(path)).role != "attribute" and leaf.dtype and _agree(path, saver, loader)
    }
    wrong = {path: pair for path, pair in found.pairs.items() if path not in left}
    explained = _compare(wrong and wrong | right, saver.trained, loader.loaded)
    ranks_by_key = {join_key(path): ranks for path, ranks in found.ranks.items()}
    theirs = [_with_ranks(each, ranks_by_key, world) for each in explained.findings if each.cause != "unchecked"]
    assert not wrong or theirs, "a difference went unexplained"
    unloaded = [
        {**tensor, "cause": "not_loaded", "explanation": "the load left it as it was"} for tensor in measured.tensors
    ]
    ours += theirs
    ours.sort(key=lambda each: each.severity != "error" or each.cause in BLOCKING_CAUSES)
    return ours, unloaded + explained.tensors


def _agree(path: KeyPath, saver: Saver, loader: Loader) -> bool:
    odd = saver.trained.odd_ranks(path) or loader.loaded.odd_ranks(path)
    return not odd and all(saver.trained.has(path, None, leaf) for leaf in loader.loaded.copies[path].values())


def _example(kind: Kind, path: KeyPath, found: Differences) -> str:
    if kind == "junk" and path in found.junk_boxes:
        return f" Only a part was left out: {join_key(path)}{found.junk_boxes[path]}."
    a, b = found.pairs.get(path, (None, None))
    if kind == "as_built" and isinstance(a, Value) and isinstance(b, Value):
        return f" {join_key(path)} is {brief(b.value)}, and was {brief(a.value)} at the save."
    return ""


def _compare(pairs: dict[KeyPath, tuple[Item, Item]], record: Snapshot, loaded: Snapshot) -> Comparison:
    a, b = (
        Checkpoint(
            location=_NAMES[side],
            format="live",
            source=snapshot.store,
            tensors=[item for pair in pairs.values() if isinstance(item := pair[side], Tensor)],
            values=[item for pair in pairs.values() if isinstance(item := pair[side], Value)],
        )
        for side, snapshot in enumerate((record, loaded))
    )
    return compare(a, b, Options(names=_NAMES))


def _with_ranks(told: Finding, ranks_by_key: dict[str, list[int]], world: int) -> Finding:
    """Its fix, which is a flag of `diff`, and its file, which is one of ours, do not apply here."""
    ranks = sorted({rank for key in told.keys for rank in ranks_by_key.get(key, ())})
    ranks = ranks if len(ranks) < world else []
    message = told.message[0].upper() + told.message[1:] if told.message.startswith("the ") else told.message
    details = {**told.details, "ranks": ranks or None}
    return replace(told, message=message, fix=None, file=None, rank=ranks[0] if ranks else None, details=details)
