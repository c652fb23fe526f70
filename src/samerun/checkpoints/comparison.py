"""The steps of a comparison, in order."""

import itertools
import math
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import msgspec

from samerun.checkpoints import findings as wording
from samerun.checkpoints.coverage import placeholder_findings, unread_findings
from samerun.checkpoints.guessing import Lookalikes, guess
from samerun.checkpoints.keys import entries
from samerun.checkpoints.measure import UNMEASURED
from samerun.checkpoints.options import Options
from samerun.checkpoints.pair import Explanation
from samerun.checkpoints.pairing import Pairing, filtered, idle_patterns, pair_up, require_matches
from samerun.checkpoints.tensors import TensorOutcome, compare_tensors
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


class Comparison(msgspec.Struct, kw_only=True):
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


def compare(
    a: Checkpoint,
    b: Checkpoint,
    options: Options,
    executor: Executor | None = None,
    lookalikes: Lookalikes = lambda a, b: [],
) -> Comparison:
    """Damage in either side gives findings that rule out a pass. So does having too little to compare.

    `lookalikes` pairs by content the tensors that names do not.
    """
    sources = a.source, b.source
    plain, guessed, pairing = _pairings(a, b, options, lookalikes)
    outcomes, others = [], []
    for x, y in pairing.pairs:
        if isinstance(x.item, Tensor) and isinstance(y.item, Tensor):
            outcomes.append(TensorOutcome(x.key, x.item, y.item))
        else:
            others.append((x.key, x.item, y.item))

    compare_tensors(sources, outcomes, options, executor)
    about_keys = []
    if guessed != options or pairing.only_a or pairing.only_b:
        from samerun.checkpoints.key_findings import key_findings  # Most comparisons need none of it.

        about_keys = key_findings((a, b), plain, pairing, (options, guessed), outcomes, executor)
    unused_rules, left_out = plain.unused_rules, pairing.left_out
    del plain, pairing  # For 100,000 tensors they are a tenth of the memory.

    explained = wording.explanations(outcomes, options)
    values, values_tolerated = _compare_values(others, options)
    findings = [*_damage(a, b, outcomes), *about_keys, *wording.tensor_findings(explained, options)]
    if values:
        findings.append(wording.value_finding(values, options))
    findings.sort(key=lambda finding: _ORDER.index(finding.cause))
    if not outcomes and not findings:
        findings.append(blocked("there are no tensors to compare"))
    if not any(finding.severity == "error" for finding in findings):
        findings += placeholder_findings([outcome.a for outcome in outcomes])
        findings += unread_findings(a, b, options, executor)
    for rule in unused_rules:
        findings.append(Finding(cause="renamed", severity="warning", message=f"--rename {rule} matches no key."))
    for source in sources:
        source.assert_unchanged()

    sound = [outcome for outcome in outcomes if not outcome.measurement.damage]
    differing = [outcome for outcome in explained if not wording.is_tolerated(outcome, options)]
    equal = list(itertools.filterfalse(set(differing).__contains__, sound))
    tolerated = [outcome.measurement.figures for outcome in equal if outcome.measurement.figures]
    records = []
    for outcome in differing:
        records.append(_record(outcome, explained.pop(outcome)[0], options))
        outcome.measurement = UNMEASURED  # Its record takes its place in memory.
    return Comparison(
        findings=findings,
        tensors=records,
        values=values,
        equal=[outcome.key for outcome in equal],
        nbytes=sum([outcome.a.nbytes for outcome in sound]),
        values_compared=len(others),
        values_tolerated=values_tolerated,
        left_out=left_out,
        largest_tolerated=max((figures.largest_finite for figures in tolerated), default=0),
    )


def _pairings(
    a: Checkpoint, b: Checkpoint, options: Options, lookalikes: Lookalikes
) -> tuple[Pairing, Options, Pairing]:
    """The pairing under the options given, the options that we guess were meant, and the pairing under those."""
    sides = entries(a, tensors_only=options.tensors_only), entries(b, tensors_only=options.tensors_only)
    plain = pair_up(*sides, options)
    guessed, pairing = guess(*sides, options, plain, lookalikes)
    if idle_patterns(pairing, options.only):
        # A guessed subtree must not hide what was asked for.
        guessed, pairing = options, plain
    require_matches(pairing, options.only)
    return filtered(plain, options.only, keep=True), guessed, filtered(pairing, options.only, keep=True)


def _compare_values(
    pairs: list[tuple[str, Tensor | Value, Tensor | Value]], options: Options
) -> tuple[list[dict[str, Any]], list[str]]:
    """A record for each pair that differs, and the keys of those that are equal only within the tolerance."""
    differing, tolerated = [], []
    for key, x, y in pairs:
        if _same(x, y, _EXACTLY):
            continue
        if _same(x, y, options):
            tolerated.append(key)
        else:
            differing.append({"key": key, "path": x.path, "a": _shown(x), "b": _shown(y)})
    return differing, tolerated


def _damage(a: Checkpoint, b: Checkpoint, outcomes: list[TensorOutcome]) -> list[Finding]:
    """One finding for each damaged file."""
    errors: dict[str | None, tuple[DamageError, list[str]]] = {}
    for flaw in (*a.flaws, *b.flaws):
        errors.setdefault(flaw.file or flaw.reason, (flaw, []))
    for outcome in outcomes:
        if error := outcome.measurement.damage:
            errors.setdefault(error.file, (error, []))[1].append(outcome.key)
    return [replace(blocked_by(error), keys=keys) for error, keys in errors.values()]


def _same(a: Tensor | Value, b: Tensor | Value, options: Options) -> bool:
    return isinstance(a, Value) and isinstance(b, Value) and same_value(a.value, b.value, options)


def _shown(item: Tensor | Value) -> Any:
    return item.value if isinstance(item, Value) else f"<{item.dtype.name} tensor of shape {list(item.shape)}>"


def _record(outcome: TensorOutcome, explanation: Explanation, options: Options) -> dict[str, Any]:
    """The figures are None where elements cannot be set side by side."""
    tensor, figures = outcome.a, outcome.measurement.figures
    distances = figures if tensor.dtype.kind != "opaque" else None
    record = {
        "key": outcome.key,
        "path": tensor.path,
        "cause": explanation.cause,
        "explanation": explanation.text,
        "dtype": tensor.dtype.name,
        "shape": list(tensor.shape),
        "elements": math.prod(tensor.grid),
        "mismatched": figures and figures.mismatched,
        "max_abs": distances and distances.max_abs,
        "l1": distances and distances.l1,
        "l2": distances and distances.l2,
        "rel_l2": distances and distances.rel_l2,
        "cosine": distances and distances.cosine,
    }
    if options.norm is not None:
        record["norm"] = distances and distances.norm
    if outcome.map:
        record["map"] = outcome.map
    return record
