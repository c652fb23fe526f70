"""The steps of judging a conversion, in order."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace

from samerun.checkpoints import names
from samerun.core import words
from samerun.core.progress import progress
from samerun.core.report import Finding
from samerun.matching import describe, diagnosis, orders
from samerun.matching.accounting import Accounts
from samerun.matching.adapters import Merged
from samerun.matching.conventions import Expectation
from samerun.matching.engine import Engine
from samerun.matching.leftovers import constant_value
from samerun.matching.links import Link, sources_of
from samerun.matching.problems import Problem, findings_for, ignoring
from samerun.matching.proof import Proof
from samerun.matching.regularity import irregularities
from samerun.matching.rescaling import rescaled_sources
from samerun.matching.selection import Selection
from samerun.matching.sides import Side
from samerun.matching.weights import Weight, Weights

_MOST_FITTED = 8


@dataclass(kw_only=True)
class Conversion:
    """What was found for the tensors that were asked about."""

    targets: list[Weight]
    proofs: dict[str, Proof]
    """For each tensor of B that has a source, the link that holds, or else the nearest miss."""
    transforms: dict[str, str]
    """Those links in words."""
    findings: list[Finding]
    by_name: set[str]
    """Constant tensors, whose source only names could choose."""
    optimizer_state: list[str]
    left_out: int


def judge(a: Side, b: Side, expected: Expectation, selection: Selection) -> Conversion:
    with progress("matching", sum(weight.tensor.nbytes for weight in b.weights.values())) as advance:
        engine = Engine(a.weights, b.weights, expected.links, advance)
        tried = _solve(engine, selection)
        misses = engine.nearest_misses(tried)
        missed = [target for target in tried if target.key not in engine.proofs]
        fitted = _with_fitted_scale(engine, misses) | rescaled_sources(a.weights, missed)
        if fitted:
            engine.replace_sources(fitted)
            engine.solve(tried)
            misses = engine.nearest_misses(tried)
    for key, miss in _overwritten(engine, misses | engine.proofs, a, b, expected).items():
        engine.withdraw(key)
        misses[key] = miss
    proofs = misses | engine.proofs
    targets = [target for target in tried if selection.has_target(target, _sources_of(proofs.get(target.key), a))]
    held = [target.key for target in targets if target.key in engine.proofs]
    trusted = {key for key in held if key in expected.links and proofs[key].link.does_the_same_as(expected.links[key])}
    problems = irregularities(engine, held, trusted)
    proofs = misses | engine.proofs  # the usual link has taken the place of any other that holds too
    irregular = {problem.key for problem in problems if problem.severity == "error"}
    problems += _layout_problems(engine, [key for key in held if key not in trusted and key not in irregular], expected)

    accounts = Accounts(a, b, [proof.link for proof in proofs.values()], expected)
    for target in targets:
        shifted = _shifted_constant(misses[target.key].link, a, b, expected) if target.key in misses else None
        problems += [shifted] if shifted else _target_problems(target, proofs.get(target.key), a, b, accounts)
    sources = [source for source in a.weights.values() if selection.has_source(source)]
    problems += accounts.unused(sources)
    shown = {target.key: proofs[target.key] for target in targets if target.key in proofs}
    return Conversion(
        targets=targets,
        proofs=shown,
        transforms={key: describe.transform(proof.link, a.weights, b.weights[key]) for key, proof in shown.items()},
        findings=findings_for(_excused_by_undecoded(problems, a, b)) + _config_findings(expected),
        by_name=engine.by_name.intersection(held) - trusted,
        optimizer_state=accounts.optimizer_state,
        left_out=len(b.weights) - len(targets),
    )


def _solve(engine: Engine, selection: Selection) -> list[Weight]:
    """Link the tensors of B that are asked for, and the others if some of A are then unused. Returns those tried."""
    every = list(engine.targets.values())
    asked = [target for target in every if selection.has_target(target, [])]
    engine.solve(asked)
    sources = (source for source in engine.sources.values() if selection.has_source(source))
    if len(asked) == len(every) or all(engine.unused(source) <= 0 for source in sources):
        return asked
    engine.solve([target for target in every if not selection.has_target(target, [])])
    return every


def _sources_of(proof: Proof | None, a: Side) -> list[Weight]:
    return [a.weights[key] for key in proof.link.sources] if proof else []


def _with_fitted_scale(engine: Engine, misses: dict[str, Proof]) -> Weights:
    """The weights whose adapters came with no config, with one factor for all, from the data."""
    unknown = {key: w for key, w in engine.sources.items() if isinstance(w, Merged) and not w.is_scale_known}
    links = [proof.link for proof in misses.values() if unknown.keys() & proof.link.sources][:_MOST_FITTED]
    fits = [diagnosis.fitted_scale(link, engine.sources, engine.targets[link.key]) for link in links]
    found = [fit for fit in fits if fit is not None]
    scale = statistics.median(found) if found else 0.0
    if scale < 0.02:  # near 0, the update is not in B
        return {}
    # It is lora_alpha over the rank or its root, and lora_alpha is a whole number.
    rank = next(iter(unknown.values())).down.shape[0]
    choices = [round(scale * divisor) / divisor for divisor in (1, rank, rank**0.5)]
    scale = next((choice for choice in choices if abs(choice / scale - 1) < 0.01), scale)
    return {key: replace(source, scale=scale) for key, source in unknown.items()}


def _overwritten(engine: Engine, proofs: dict[str, Proof], a: Side, b: Side, expected: Expectation) -> dict[str, Proof]:
    """The near misses for tensors in which a few rows were overwritten, with zeros or with other rows.

    Such a tensor also has a link that pads or repeats. But that one loses rows of A, and is not what happened.
    """
    fuller = {key: diagnosis.fuller_links(proof.link, engine.failures.get(key, [])) for key, proof in proofs.items()}
    suspects = [proofs[key].link for key in fuller if fuller[key] and proofs[key].parts_hold]
    if not suspects:
        return {}
    accounts = Accounts(a, b, [proof.link for proof in proofs.values()], expected)
    problems = accounts.unused([a.weights[key] for key in sources_of(suspects)])
    lacking = {problem.key for problem in problems if problem.severity == "error"}
    misses = {}
    for link in suspects:
        if lacking.isdisjoint(link.sources):
            continue
        miss = diagnosis.nearest_miss(fuller[link.key], a.weights, b.weights[link.key])
        if miss and not miss.holds:
            misses[link.key] = miss
    return misses


def _shifted_constant(link: Link, a: Side, b: Side, expected: Expectation) -> Problem | None:
    """A problem if a constant is off by 1 from the convention's, as a fresh norm with 1 added once too often is."""
    if link.key not in expected.links or len(link.parts) > 1 or names.weight_of(link.key):
        return None
    source, found = constant_value(a.weights[link.parts[0].key]), constant_value(b.weights[link.key])
    if source is None or found is None:
        return None
    wanted = source + link.parts[0].arithmetic.offset
    text = f"is all {found:g}, where {expected.name} expects {wanted:g}"
    return Problem("layout", link.key, text) if abs(found - wanted) == 1 else None


def _layout_problems(engine: Engine, keys: list[str], expected: Expectation) -> Iterator[Problem]:
    """For tensors that hold A's numbers, and were not found to be as the convention asks."""
    asker = expected.name or "the map"
    for key in keys:
        link, wanted = engine.proofs[key].link, expected.links.get(key)
        own = describe.treatment(link, engine.sources)
        if wanted and set(wanted.sources) != set(link.sources):
            text = f"is A's {words.some(link.sources)}, where {asker} expects {words.some(wanted.sources)}"
        elif wanted:
            other = describe.treatment(wanted, engine.sources)
            text = f'has the transform "{own}", where {asker} expects "{other}"'
            if own == other:
                text += " on other rows"
        elif key in expected.misfits:
            text = f"has a shape that {asker} does not give: {expected.misfits[key]}"
        elif expected.complete and key not in expected.unruled:
            text = f"is A's {words.some(link.sources)}, by no rule of {asker}"
        else:
            continue
        yield Problem("layout", key, text)


def _target_problems(target: Weight, proof: Proof | None, a: Side, b: Side, accounts: Accounts) -> Iterator[Problem]:
    if proof and proof.holds:
        problem = diagnosis.unmerged(proof, a.weights, target)
        if problem:
            yield problem
        if proof.filled_padding:
            lines = describe.spans(orders.compact(proof.link.padding()))
            yield Problem(
                "only_b", target.key, f"of B has rows {lines} with no source: they pad the vocabulary", "warning"
            )
    elif target.key in b.undecoded:
        yield Problem("unchecked", target.key, f"of B cannot be decoded: {b.undecoded[target.key]}", "warning")
    elif proof:
        yield diagnosis.problem_of(proof, a.weights, target)
    elif target.size:
        yield accounts.unsourced(target)


def _excused_by_undecoded(problems: list[Problem], a: Side, b: Side) -> list[Problem]:
    """With `only_a` and `only_b` as warnings if some tensor cannot be decoded, since it may be their counterpart."""
    for position, problem in enumerate(problems):
        if problem.cause == "only_a" and problem.key in a.undecoded:
            text = f"of A cannot be decoded: {a.undecoded[problem.key]}"
            problems[position] = Problem("unchecked", problem.key, text, "warning")
    if not any(problem.cause == "unchecked" for problem in problems):
        return problems
    return [p._replace(severity="warning", fix=None) if p.cause in ("only_a", "only_b") else p for p in problems]


def _config_findings(expected: Expectation) -> list[Finding]:
    findings = []
    for name, in_a, in_b in expected.disagreements:
        value_a, value_b = words.contrast(in_a.value, in_b.value)
        message = f"The {name.replace('_', ' ')} differs: A's {in_a.key} is {value_a}, and B's {in_b.key} is {value_b}."
        findings.append(Finding(cause="config", message=message, keys=[in_b.key], fix=ignoring(in_b.key)))
    return findings
