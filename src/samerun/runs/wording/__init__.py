"""A suspect as findings. Finer clues, such as "it starts again from its seed", live here and change no verdict."""

from dataclasses import replace

from samerun.core.report import Finding
from samerun.runs.differences import Difference, Kind
from samerun.runs.inventory import NOT_LOADED, SAVED_WRONG
from samerun.runs.suspects import Suspect
from samerun.runs.wording import batches, idle, results, settings, streams, tensors

_WORDS = {
    Kind.TIES: tensors.ties,
    Kind.HELD: tensors.held,
    Kind.SCALER: tensors.scaler,
    Kind.SETTINGS: settings.hyperparameters,
    Kind.MODE: settings.mode,
    Kind.INPUTS: batches.other_batch,
    Kind.FORWARD: results.forward,
    Kind.FROZEN: results.frozen,
    Kind.GRADIENTS: results.gradients,
    Kind.UPDATE: results.update,
    Kind.AVERAGE: results.average,
}
_IN_THE_TREE = "Put it in the tree that is saved, and go on with the restored one."
# For jobs that have no `state_dict()`. Any other fix holds whatever the framework.
_FRAMEWORK_FIXES = {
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


def findings(suspect: Suspect) -> list[Finding]:
    """One for all the ranks that have the same to say."""
    groups: dict[str, list[Finding]] = {}
    for difference in suspect.found:
        finding = _finding(suspect, difference)
        groups.setdefault(finding.message, []).append(finding)
    merged = []
    for group in groups.values():
        ranks = list(dict.fromkeys(finding.rank for finding in group))
        keys = list(dict.fromkeys(key for finding in group for key in finding.keys))
        details = {**group[0].details, **({"ranks": ranks} if len(ranks) > 1 else {})}
        whole = replace(group[0], cause=suspect.cause, keys=keys, details=details)
        merged.append(whole if suspect.variables else _with_framework_fix(whole, suspect.found[0].pair.a.framework))
    return merged


def _with_framework_fix(finding: Finding, framework: str) -> Finding:
    fix = _FRAMEWORK_FIXES.get(framework, {}).get(finding.cause)
    is_saved = framework == "jax" and finding.details.get("fate") in (NOT_LOADED, SAVED_WRONG)
    return replace(finding, fix=fix) if fix and finding.fix and not is_saved else finding


def _finding(suspect: Suspect, found: Difference) -> Finding:
    if suspect.streams and suspect.cause == "rng":
        return streams.finding(found, suspect.streams)
    finding = _WORDS.get(found.kind, tensors.state)(found)
    if suspect.streams:
        message = f"{finding.message} {streams.label(suspect.streams[0]).capitalize()} is in another state."
        return replace(finding, message=message, fix="Save that generator's state, and restore it.")
    if suspect.variables:
        message = f"{finding.message} The restart began with {idle.listed(suspect.variables)}."
        names = [variable.name for variable in suspect.variables]
        keys = names if suspect.cause in ("state", "data") else [*finding.keys, *names]
        return replace(finding, message=message, keys=keys, fix=idle.fix(suspect.variables))
    return finding
