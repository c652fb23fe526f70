"""Fixes for jobs that have no `state_dict()`. Any other fix holds whatever the framework."""

from dataclasses import replace

from samerun.core.report import Finding
from samerun.runs.differences import Difference
from samerun.runs.inventory import NOT_LOADED, SAVED_WRONG

_IN_THE_TREE = "Put it in the tree that is saved, and go on with the restored one."
_FIXES = {
    "jax": {
        "weights": _IN_THE_TREE,
        "buffers": _IN_THE_TREE,
        "optimizer": _IN_THE_TREE,
        "hyperparameters": "Compute it from the restored step, or save what sets it.",
        "rng": "Save the key or the generator's state, and restore it. Or fold the step into a fixed key.",
    },
    "keras": {
        "data": "Each fit() shuffles as if at epoch 0. Let the order follow from the epoch: see docs/trainers.md.",
        "optimizer": "Save the whole model, or build the optimizer before load_weights(), which otherwise skips it.",
        "rng": "Keras saves no random state. Seed it all anew from the epoch, in a callback: see docs/trainers.md.",
    },
}


def in_own_terms(finding: Finding, found: Difference) -> Finding:
    fix = _FIXES.get(found.pair.a.framework, {}).get(finding.cause)
    is_saved = finding.details.get("fate") in (NOT_LOADED, SAVED_WRONG) and found.pair.a.framework == "jax"
    return replace(finding, fix=fix) if fix and finding.fix and not is_saved else finding
