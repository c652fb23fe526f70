"""The steps of a comparison, in order."""

import functools
import math
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

from samerun.checkpoints import findings as wording
from samerun.checkpoints.coverage import placeholder_findings, unread_findings
from samerun.checkpoints.crossings import crossed
from samerun.checkpoints.duplicates import find_duplicates, lookalikes, marked
from samerun.checkpoints.guessing import guess
from samerun.checkpoints.keys import Entry, entries, outside
from samerun.checkpoints.options import Options
from samerun.checkpoints.pair import Explanation
from samerun.checkpoints.pairing import Pairing, filtered, pair_up, require_matches, unmatched
from samerun.checkpoints.strays import Strays, crossed_finding, renamed_finding, stray_finding
from samerun.checkpoints.tensors import Outcome, compare_tensors, statistics
from samerun.checkpoints.values import same_value
from samerun.core.checkpoint import Checkpoint, Tensor, Value
from samerun.core.errors import DamageError
from samerun.core.report import Finding, blocked, blocked_by

# The most upstream cause comes first.
_ORDER = (
    "unreadable", "renamed", "only_a", "only_b", "shape", "dtype", "nonfinite", "zeroed", "bitflip", "swapped",
    "transposed", "permuted", "scaled", "cast", "changed", "value", "rounding",
)  # fmt: skip
_EXACTLY = Options()


@dataclass(kw_only=True)
class Comparison:
    findings: list[Finding]
    tensors: list[dict[str, Any]]
    """Those that differ, as the report's JSON has them."""
    values: list[dict[str, Any]]
    equal: list[str]
    """The keys of the tensors that were read whole and are the same."""
    nbytes: int
    """The size, in A, of the tensors that were compared."""
    values_compared: int
    values_tolerated: list[str]
    """The keys of the plain values that are equal only within the tolerance."""
    left_out: int
    largest_tolerated: float
    """The largest difference in a tensor that counts as equal."""


def compare(a: Checkpoint, b: Checkpoint, options: Options, executor: Executor | None = None) -> Comparison:
    """Damage in either side gives findings that rule out a pass. So does having too little to compare."""
    sources = a.source, b.source
    sides = entries(a, tensors_only=options.tensors_only), entries(b, tensors_only=options.tensors_only)
    plain = pair_up(*sides, options)
    guessed, pairing = guess(*sides, options, plain, functools.partial(lookalikes, sources))
    if unmatched(pairing, options.only):
        # A guessed subtree must not hide what was asked for.
        guessed, pairing = options, plain
    require_matches(pairing, options.only)
    plain, pairing = filtered(plain, options.only, keep=True), filtered(pairing, options.only, keep=True)

    items = [(x.key, x.item, y.item) for x, y in pairing.pairs]
    tensors = [(key, x, y) for key, x, y in items if isinstance(x, Tensor) and isinstance(y, Tensor)]
    outcomes = compare_tensors(sources, tensors, options, executor)
    told = wording.explanations(outcomes, options)
    others = [(key, x, y) for key, x, y in items if not (isinstance(x, Tensor) and isinstance(y, Tensor))]
    unlike = [(key, x, y) for key, x, y in others if not _same(x, y, _EXACTLY)]
    values = [
        {"key": key, "path": x.path, "a": _shown(x), "b": _shown(y)} for key, x, y in unlike if not _same(x, y, options)
    ]
    findings = [
        *_damage(a, b, outcomes),
        *_key_findings((a, b), plain, pairing, (options, guessed), outcomes, executor),
        *wording.tensor_findings(told, options),
        *([wording.value_finding(values, options)] if values else []),
    ]
    findings.sort(key=lambda finding: _ORDER.index(finding.cause))
    if not tensors and not findings:
        findings.append(blocked("there are no tensors to compare"))
    if not any(finding.severity == "error" for finding in findings):
        findings += placeholder_findings([outcome.a for outcome in outcomes])
        findings += unread_findings(a, b, options, executor)
    findings += [
        Finding(cause="renamed", severity="warning", message=f"--rename {rule} matches no key.")
        for rule in plain.unused_rules
    ]
    for source in sources:
        source.assert_unchanged()

    differing = [(outcome, found) for outcome, found in told if not wording.is_tolerated(outcome, options)]
    unequal = {id(outcome) for outcome, _ in differing}
    equal = [outcome for outcome in outcomes if id(outcome) not in unequal and not outcome.measurement.damage]
    tolerated = [outcome.measurement.figures for outcome in equal if outcome.measurement.figures]
    return Comparison(
        findings=findings,
        tensors=[_record(outcome, found[0], options) for outcome, found in differing],
        values=values,
        equal=[outcome.key for outcome in equal],
        nbytes=sum(outcome.a.nbytes for outcome in outcomes if not outcome.measurement.damage),
        values_compared=len(others),
        values_tolerated=[key for key, x, y in unlike if _same(x, y, options)],
        left_out=pairing.left_out,
        largest_tolerated=max((figures.largest_finite for figures in tolerated), default=0),
    )


def _damage(a: Checkpoint, b: Checkpoint, outcomes: list[Outcome]) -> list[Finding]:
    """One finding for each damaged file."""
    errors: dict[str | None, tuple[DamageError, list[str]]] = {}
    for flaw in (*a.flaws, *b.flaws):
        errors.setdefault(flaw.file or flaw.reason, (flaw, []))
    for outcome in outcomes:
        if error := outcome.measurement.damage:
            errors.setdefault(error.file, (error, []))[1].append(outcome.key)
    return [replace(blocked_by(error), keys=keys) for error, keys in errors.values()]


def _key_findings(
    checkpoints: tuple[Checkpoint, Checkpoint],
    plain: Pairing,
    pairing: Pairing,
    options: tuple[Options, Options],
    outcomes: list[Outcome],
    executor: Executor | None,
) -> list[Finding]:
    """`plain` is the pairing under the options given, and `pairing` under those that we guessed."""
    roots = options[1].a_root, options[1].b_root
    every = [
        _strays(side, checkpoints[side], outside(roots[side], _all_of(plain, side)), pairing, outcomes, executor)
        for side in (0, 1)
    ]
    findings = [
        stray_finding(side, strays, *options)
        for side, strays in enumerate(every)
        # A damaged side may well have had these keys.
        if (strays.entries or strays.outside) and not checkpoints[1 - side].flaws
    ]
    before = {(id(x.item), id(y.item)) for x, y in plain.pairs}
    new = [(x, y) for x, y in pairing.pairs if (id(x.item), id(y.item)) not in before]
    if not new:
        return findings
    findings.append(renamed_finding(new, *options, any(strays.values_alone for strays in every)))
    crossings = crossed([(x.original, y.original) for x, y in pairing.pairs if isinstance(x.item, Tensor)])
    mixed_up = [(x, y) for x, y in new if (x.original, y.original) in crossings]
    if not mixed_up:
        return findings
    # The flags that we guessed would make the mix-up pass.
    return [*(replace(finding, fix=None) for finding in findings), crossed_finding(mixed_up, options[0])]


def _strays(
    side: int, own: Checkpoint, left: list[Entry], pairing: Pairing, outcomes: list[Outcome], executor: Executor | None
) -> Strays:
    alone = (pairing.only_a, pairing.only_b)[side]
    tied = {}
    if sought := marked(own.source, alone, ((outcome.a, outcome.b)[side] for outcome in outcomes) if alone else ()):
        known = [outcome.marked(side) for outcome in outcomes]
        tied = find_duplicates((own.source, own.source), known, sought, executor)
    return Strays(alone, left, tied, any(isinstance(entry.item, Value) for entry in _all_of(pairing, 1 - side)))


def _all_of(pairing: Pairing, side: int) -> list[Entry]:
    return [pair[side] for pair in pairing.pairs] + (pairing.only_a, pairing.only_b)[side]


def _same(a: Tensor | Value, b: Tensor | Value, options: Options) -> bool:
    return isinstance(a, Value) and isinstance(b, Value) and same_value(a.value, b.value, options)


def _shown(item: Tensor | Value) -> Any:
    return item.value if isinstance(item, Value) else f"<{item.dtype.name} tensor of shape {list(item.shape)}>"


def _record(outcome: Outcome, explanation: Explanation, options: Options) -> dict[str, Any]:
    return {
        "key": outcome.key,
        "path": outcome.a.path,
        "cause": explanation.cause,
        "explanation": explanation.text,
        "dtype": outcome.a.dtype.name,
        "shape": list(outcome.a.shape),
        "elements": math.prod(outcome.a.grid),
        **statistics(outcome, options),
        **({"map": outcome.map} if outcome.map else {}),
    }
