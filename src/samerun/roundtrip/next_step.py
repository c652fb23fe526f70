"""Does the loaded state take the same next step as the one that was saved?

This also settles attributes, which nobody declared as state. One that differs after the load and no longer after the
step is a cache. One that still differs is state, and was lost.
"""

import functools
from collections.abc import Callable

import numpy as np

from samerun.core.checkpoint import KeyPath
from samerun.core.dtypes import DTYPES, epsilon
from samerun.core.report import Finding
from samerun.roundtrip.results import Loader, Saver
from samerun.roundtrip.snapshot import MODEL_ROLES, Snapshot
from samerun.roundtrip.wording import finding, named

_NOISE_ULPS = 32
_MOST_NOISE = 2.0**-6


def judge_next_step(saver: Saver, loader: Loader, load_again: Callable[[], Snapshot | None]) -> list[Finding]:
    """`load_again` gives the state after a second load and step, to tell a step that does not repeat by itself."""
    straight, resumed = saver.stepped, loader.stepped
    differing = {path: ranks for path, ranks in straight.differing(resumed).items() if _is_comparable(path, saver)}
    noise = {path for path, ranks in differing.items() if _is_noise_on(ranks, path, straight, resumed)}
    declared = [path for path in differing if _role(path, straight, resumed) != "attribute"]
    apart = [path for path in declared if path not in noise]
    unrestored = list(saver.trained.differing(loader.loaded, _attributes(saver.trained)))

    @functools.cache
    def unrepeatable() -> set[KeyPath]:
        again = load_again()
        return set() if again is None else set(resumed.differing(again))

    def is_clock(path: KeyPath) -> bool:
        """True for a float that two loads of one checkpoint do not agree on, such as a time taken."""
        leaf = (straight if path in straight.copies else resumed).first(path)
        return (isinstance(leaf.value, float) or "float" in leaf.dtype) and path in unrepeatable()

    apart = [path for path in apart if _is_tensor(path, straight) or not is_clock(path)]
    lost = []
    for path in unrestored:
        if path not in differing or not _is_cause(path, saver, bool(apart)):
            continue
        if path in noise and declared:  # last bits are excused only if the step itself makes such noise
            continue
        if not (saver.changed_in_training(path) and is_clock(path)):
            lost.append(path)
    if lost:
        return [_lost(lost, apart, loader)]
    unsteady = [path for path in apart if path in unrepeatable()]
    if unsteady and 2 * len(apart) > len(declared):
        message = (
            f"step() does not repeat: after two loads of one checkpoint it gives different results in "
            f"{named(unsteady)}. So the next step cannot show whether anything was lost."
        )
        fix = "Draw random numbers from the global generators, or from one that is in the state."
        return [finding("unchecked", message, unsteady, fix=fix, severity="warning")]
    if apart and not unsteady:
        message = f"All that we can see was restored, yet the next step gives other results in {named(apart)}."
        if unrestored:
            message += f" After the load, {named(unrestored)} differed, which no state_dict() declares."
        fix = "Look for state in a global, a closure, an iterator or a gradient that is left over."
        return [finding("changed", message, [*apart, *unrestored], fix=fix)]
    noisy = [path for path in declared if path in noise or path in unsteady]
    if noisy:
        message = f"The state was restored exactly, and the next step differs by rounding in {named(noisy)}."
        return [finding("rounding", message, noisy, severity="warning")]
    return []


def judge_gradients(
    saver: Saver, loader: Loader, load_again: Callable[[set[KeyPath]], Snapshot | None]
) -> list[Finding]:
    """For a load in another layout: whether gradients that it leaves behind get into the next step.

    `load_again` gives the state after another load and step, with these tensors' gradients zeroed between the two.
    """
    left = loader.loaded.gradients - saver.trained.gradients
    if not left:
        return []
    paths = [path for path in loader.loaded.copies if path in left]
    message = f"The load leaves gradients in {named(paths)}"
    kept, zeroed = load_again(set()), load_again(left)
    if kept and zeroed and not _apart(kept, zeroed):
        return []
    again = load_again(set()) if kept and zeroed else None
    if kept and again and not _apart(kept, again):
        message += ", and the next step adds to them."
        return [finding("changed", message, paths, fix="End the load with zero_grad().", at_fault="load")]
    message += ". We cannot tell whether they matter, since loading and stepping again does not give the same result."
    return [finding("unchecked", message, paths, severity="warning")]


def _apart(straight: Snapshot, resumed: Snapshot) -> bool:
    """Whether the model or the optimizer differs by more than rounding."""
    for path, ranks in straight.differing(resumed).items():
        if _role(path, straight, resumed) in MODEL_ROLES and not _is_noise_on(ranks, path, straight, resumed):
            return True
    return False


def is_in_doubt(saver: Saver, loader: Loader) -> bool:
    """For a load in another layout: whether an attribute may be lost, or tensors that were apart are now one.

    Only the next step, after a load in the same layout, can tell whether that matters.
    """
    new_ties = loader.loaded.tied - saver.trained.tied
    if new_ties & saver.trained.copies.keys():
        return True
    for path in _attributes(saver.trained):
        if saver.trained.has(path, None, loader.loaded.get(path, 0)):
            continue
        if saver.changed_in_training(path) or loader.changed_in_loading(path) or _is_tensor(path, saver.trained):
            return True
    return False


def _is_cause(path: KeyPath, saver: Saver, step_differs: bool) -> bool:
    """True if an attribute that differs before and after the next step was lost, and is no mere by-product."""
    if not saver.changed_in_training(path):
        return step_differs
    # When the step differs, so does whatever it leaves behind, such as its loss.
    built = saver.built.get(path, 0)
    return not step_differs or bool(built and (built.dtype or built.value is not None))


def _lost(paths: list[KeyPath], apart: list[KeyPath], loader: Loader) -> Finding:
    effect = f" The next step gives other results in {named(apart)}." if apart else ""
    changed = [path for path in paths if loader.changed_in_loading(path)]
    if changed:
        return finding("changed", f"The load changes {named(changed)}.{effect}", paths, at_fault="load")
    message = f"The load does not bring back {named(paths)}, which no state_dict() declares, nor does the next step."
    fix = "Make it a persistent buffer, or add it to state_dict(). If it does not matter, --ignore it."
    return finding("not_loaded", message + effect, paths, fix=fix)


def _attributes(snapshot: Snapshot) -> list[KeyPath]:
    return [path for path in snapshot.copies if snapshot.first(path).role == "attribute"]


def _role(path: KeyPath, *snapshots: Snapshot) -> str:
    return next(snapshot.first(path).role for snapshot in snapshots if path in snapshot.copies)


def _is_tensor(path: KeyPath, snapshot: Snapshot) -> bool:
    return path in snapshot.copies and bool(snapshot.first(path).dtype)


def _is_comparable(path: KeyPath, saver: Saver) -> bool:
    """False for a note that only the save or the load makes, and for statistics that differed between ranks."""
    if path not in saver.stepped.copies or path in saver.touched:
        return False
    return not (saver.stepped.first(path).statistic and saver.trained.odd_ranks(path))


def _is_noise_on(ranks: list[int], path: KeyPath, straight: Snapshot, resumed: Snapshot) -> bool:
    return all(_is_noise(path, rank, straight, resumed) for rank in ranks)


def _is_noise(path: KeyPath, rank: int, straight: Snapshot, resumed: Snapshot) -> bool:
    """True if the difference is within the last bits of the tensor's largest element.

    Such noise is usual: DDP, for one, adds gradients in another order in its first step.
    """
    leaf, other = straight.get(path, rank), resumed.get(path, rank)
    if not leaf or not other:
        return False
    a, b = straight.numbers(path, rank), resumed.numbers(path, rank)
    if a is None or b is None or a.shape != b.shape:
        return False
    dtype = DTYPES["float32" if isinstance(leaf.value, float) else leaf.dtype or "int64"]
    if dtype.kind not in ("float", "complex"):
        return bool(np.array_equal(a, b))
    # A moment whose gradient cancels to almost nothing still has the noise of the others of its kind.
    related = []
    if leaf.owner:
        for other_path in straight.copies:
            if other_path[-1] == path[-1] and straight.first(other_path).role == "optimizer":
                related.append(other_path)
    with np.errstate(invalid="ignore"):
        equal = (a == b) | (np.isnan(a) & np.isnan(b))
        gap = np.where(equal, 0, abs(a - b)).max(initial=0)
    allowed = min(_NOISE_ULPS * epsilon(dtype), _MOST_NOISE)
    return any(gap <= allowed * _largest(straight, each) for each in (path, *related))


def _largest(snapshot: Snapshot, path: KeyPath) -> float:
    values = snapshot.numbers(path)
    return 0.0 if values is None else float(abs(values[np.isfinite(values)]).max(initial=0))
