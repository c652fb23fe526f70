"""The findings about keys: those that only one side has, and those that were renamed or mixed up."""

from concurrent.futures import Executor
from dataclasses import replace

from samerun.checkpoints.crossings import crossed
from samerun.checkpoints.duplicates import find_duplicates, with_heads
from samerun.checkpoints.keys import Entry, outside
from samerun.checkpoints.options import Options
from samerun.checkpoints.pairing import Pairing
from samerun.checkpoints.tensors import TensorOutcome
from samerun.checkpoints.unmatched import Unmatched, crossed_finding, renamed_finding, unmatched_finding
from samerun.core.checkpoint import Checkpoint, Tensor, Value
from samerun.core.report import Finding


def key_findings(
    checkpoints: tuple[Checkpoint, Checkpoint],
    plain: Pairing,
    pairing: Pairing,
    options: tuple[Options, Options],
    outcomes: list[TensorOutcome],
    executor: Executor | None,
) -> list[Finding]:
    """`plain` is the pairing under the options given, and `pairing` under those that we guessed."""
    given, guessed = options
    findings, values_alone = [], False
    for side, root in enumerate((guessed.a_root, guessed.b_root)):
        left_out = outside(root, _all_of(plain, side))
        unmatched = _unmatched(side, checkpoints[side], left_out, pairing, outcomes, executor)
        values_alone |= unmatched.values_alone
        # A damaged side may well have had these keys.
        if (unmatched.entries or unmatched.outside) and not checkpoints[1 - side].flaws:
            findings.append(unmatched_finding(side, unmatched, given, guessed))
    before = {(id(x.item), id(y.item)) for x, y in plain.pairs}
    new = [(x, y) for x, y in pairing.pairs if (id(x.item), id(y.item)) not in before]
    if not new:
        return findings
    findings.append(renamed_finding(new, given, guessed, values_alone))
    crossings = crossed([(x.original, y.original) for x, y in pairing.pairs if isinstance(x.item, Tensor)])
    mixed_up = [(x, y) for x, y in new if (x.original, y.original) in crossings]
    if not mixed_up:
        return findings
    # The flags that we guessed would make the mix-up pass.
    return [*(replace(finding, fix=None) for finding in findings), crossed_finding(mixed_up, given)]


def _unmatched(
    side: int,
    own: Checkpoint,
    left: list[Entry],
    pairing: Pairing,
    outcomes: list[TensorOutcome],
    executor: Executor | None,
) -> Unmatched:
    alone = (pairing.only_a, pairing.only_b)[side]
    paired = [outcome.b if side else outcome.a for outcome in outcomes] if alone else []
    sought = with_heads(own.source, alone, paired)
    tied = {}
    if sought:
        known = [outcome.candidate(side) for outcome in outcomes]
        tied = find_duplicates((own.source, own.source), known, sought, executor)
    other_has_values = any(isinstance(entry.item, Value) for entry in _all_of(pairing, 1 - side))
    return Unmatched(alone, left, tied, other_has_values)


def _all_of(pairing: Pairing, side: int) -> list[Entry]:
    return [pair[side] for pair in pairing.pairs] + (pairing.only_a, pairing.only_b)[side]
