"""The faults of a save that show without a load."""

from samerun.core.checkpoint import KeyPath
from samerun.core.report import Finding, blocked
from samerun.roundtrip.results import Saver
from samerun.roundtrip.wording import finding, named


def judge_save(saver: Saver) -> list[Finding]:
    findings = []
    drifted = drifted_copies(saver)
    if drifted:
        message = (
            f"Before the save, ranks already hold different copies of {named(drifted)}, so no one copy is the state."
        )
        fix = "Look for a gradient that is not reduced, or a random draw that differs between ranks."
        ranks = []
        for path in drifted:
            ranks += saver.trained.odd_ranks(path)
        findings.append(finding("replica", message, drifted, ranks=ranks, fix=fix))
    harmed = [path for path in saver.touched if _must_not_change(saver, path)]
    if harmed:
        message = f"save() changes the live {named(harmed)}, so a run that saves parts from one that does not."
        fix = "Change a copy. On an optimizer with no state yet, get_optimizer_state_dict takes a step."
        findings.append(finding("changed", message, harmed, fix=fix, at_fault="save"))
    if not any(saver.trained.first(path).dtype for path in saver.declared):
        findings.append(blocked("The state that build() returns holds no tensors to compare."))
    return findings


def drifted_copies(saver: Saver) -> list[KeyPath]:
    """Weights and optimizer state that should be the same on several ranks, and are not."""
    drifted = []
    for path in saver.trained.copies:
        leaf = saver.trained.first(path)
        if leaf.role == "attribute" or leaf.statistic:
            continue
        is_copied = leaf.role in ("parameter", "optimizer") and not saver.shards_by_hand
        if (leaf.sharded or is_copied) and saver.trained.odd_ranks(path):
            drifted.append(path)
    return drifted


def _must_not_change(saver: Saver, path: KeyPath) -> bool:
    """False for a save's own notes, such as its count, and for what differs by rank, which it may average."""
    existed = path in saver.trained.copies
    leaf = (saver.trained if existed else saver.saved).first(path)
    if leaf.role in ("parameter", "optimizer"):
        return True
    if leaf.role == "attribute":
        return path[-1] in ("training", "requires_grad")
    if not existed or saver.trained.odd_ranks(path):
        return False
    return leaf.role != "other" or "float" in leaf.dtype or saver.changed_in_training(path)
