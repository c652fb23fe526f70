"""Is B a faithful conversion of A, whatever its names and layout?"""

import os
from typing import Any

from samerun import storage
from samerun.checkpoints import Options
from samerun.checkpoints.coverage import placeholder_findings, unread_findings
from samerun.checks.opening import described, open_usable
from samerun.core import words
from samerun.core.errors import UsageError
from samerun.core.globs import Patterns, as_tuple
from samerun.core.report import BLOCKING_CAUSES, Finding, Report, blocked, blocked_by, check
from samerun.matching import adapters, records
from samerun.matching.conventions import Expectation, expect, file
from samerun.matching.conventions.limits import LARGEST_FILE_BYTES
from samerun.matching.conventions.saving import HEADER, map_file
from samerun.matching.conversion import Conversion, judge
from samerun.matching.selection import Selection
from samerun.matching.sides import Side, side_of

Path = str | os.PathLike[str]


@check
def match(
    a: Any,
    b: Any,
    *,
    only: Patterns = (),
    ignore: Patterns = (),
    a_root: str | None = None,
    b_root: str | None = None,
    adapter: Any = None,
    map: Path | None = None,
    save_map: Path | None = None,
) -> Report:
    """Find from content where each tensor of B comes from, and judge that map. Each side is a path, a URL or a state.

    `adapter` is a LoRA that B has merged into A. `map` is a file of rules that B must follow, and `save_map` where to
    write those of a conversion that passes.
    """
    given = None if map is None else _read_map(map)
    if save_map is not None:
        _require_replaceable(save_map)
    plain, target = side_of(open_usable(a), a_root, "A"), side_of(open_usable(b), b_root, "B")
    source = _with_adapter(plain, target, adapter)
    options = Options(only=as_tuple(only), ignore=as_tuple(ignore), a_root=a_root, b_root=b_root)
    selection = Selection(source, target, options.only, options.ignore)
    expected = expect(source, target, given)
    if map is not None and not expected.name:
        expected.name = f"the map {storage.name_of(map)}"
    expected.disagreements = [each for each in expected.disagreements if selection.has_value(each.a.key, each.b.key)]
    found = judge(source, target, expected, selection)
    found.findings += _obstacles(source, target, found, expected, options, is_given=given is not None)
    for side in (source, target):
        side.checkpoint.source.assert_unchanged()
    report = _report(source, target, found, expected, options)
    if save_map is not None and report:
        # Once they are trained, constants may prove to come from elsewhere than their names suggested.
        links = [proof.link for proof in found.proofs.values()]
        saved = map_file(links, found.by_name, source.weights, target.weights, expected, complete=not found.left_out)
        storage.write(save_map, saved)
        if found.by_name:
            report.not_covered.append("the saved map has no rules for constant tensors: save it from a trained model")
    elif save_map is not None:
        report.not_covered.append("no map was saved, since the check did not pass")
    return report


def _read_map(location: Path) -> file.Convention:
    store = storage.open_store(location)
    if not getattr(store, "single", False):
        raise UsageError("is a folder, and --map takes a file", file=storage.display(location))
    [(name, size)] = store.files().items()
    return file.parse(store.read(name, 0, min(size, LARGEST_FILE_BYTES + 1)), storage.display(location))


def _require_replaceable(location: Path) -> None:
    """In `match --save-map a.pt b.pt c.pt`, a forgotten name must not cost a checkpoint."""
    if storage.is_url(os.fspath(location)):
        if not os.fspath(location).endswith(".toml"):
            raise UsageError("a URL for --save-map must end in .toml", file=storage.display(location))
    elif os.path.exists(location):
        with open(location, "rb") as existing:
            if not HEADER.encode().startswith(existing.read(len(HEADER))):
                raise UsageError("is not a saved map, and will not be overwritten", file=os.fspath(location))


def _with_adapter(a: Side, b: Side, adapter: Any) -> Side:
    if adapters.has_adapter(a.weights) and not adapters.has_adapter(b.weights):
        a = a._replace(weights=adapters.merge_inner(a.weights, a.settings))
    if adapter is None:
        return a
    own = side_of(open_usable(adapter))
    if own.checkpoint.flaws:
        raise own.checkpoint.flaws[0]
    return a._replace(weights=adapters.merge_outer(a.weights, own.weights, own.settings, own.checkpoint.location))


def _obstacles(
    a: Side, b: Side, found: Conversion, expected: Expectation, options: Options, *, is_given: bool
) -> list[Finding]:
    """What rules out a pass, though it shows no fault."""
    findings = [blocked_by(flaw) for flaw in (*a.checkpoint.flaws, *b.checkpoint.flaws)]
    findings += unread_findings(a.checkpoint, b.checkpoint, options, None)
    findings += placeholder_findings([target.tensor for target in found.targets])
    if not found.proofs and not findings and not any(finding.severity == "error" for finding in found.findings):
        findings.append(blocked("there are no tensors to compare"))
    if is_given and not expected.links and not expected.misfits and not expected.complete:
        findings.append(blocked(f"no rule of {expected.name} names a tensor of B and its sources in A"))
    return findings


def _report(a: Side, b: Side, found: Conversion, expected: Expectation, options: Options) -> Report:
    rules = records.rules(found)
    report = Report(
        check="match",
        summary="",
        findings=found.findings,
        covered=_covered(found, expected),
        not_covered=_not_covered(a, b, found, expected, options),
        details={
            "a": described(a.checkpoint),
            "b": described(b.checkpoint),
            "convention": expected.name,
            "map": records.entries(found, a.weights),
            "rules": rules,
        },
    )
    counted = f"{words.count(len(found.proofs), 'tensor')} by {words.count(len(rules), 'rule')}"
    if report.verdict == "inconclusive":
        report.summary = next(finding.message for finding in found.findings if finding.cause in BLOCKING_CAUSES)
    elif report.verdict == "fail":
        report.summary = _what_is_wrong(found)
    elif not expected.name:
        report.summary = f"the same numbers; layout not checked; {counted}"
    else:
        by = expected.name if expected.complete else f"the conventions of {expected.name}"
        unruled = len(found.proofs.keys() - expected.links.keys())
        report.summary = f"B is A, by {by}; {counted}" + (f"; layout not checked in {unruled:,}" if unruled else "")
    return report


def _what_is_wrong(found: Conversion) -> str:
    states = {
        "irregular": "treated irregularly",
        "layout": "in the wrong layout",
        "low_rank": "off by a low-rank update",
        "quantization": "beyond the error of quantization",
        "changed": "changed",
        "only_b": "of B with no source",
        "only_a": "of A unused, in whole or part",
    }
    errors = [finding for finding in found.findings if finding.severity == "error"]
    parts = [f"{words.count(len(each.keys), 'tensor')} {states[each.cause]}" for each in errors if each.cause in states]
    settings = sum(finding.cause == "config" for finding in errors)
    if settings:
        parts.append(f"{words.count(settings, 'config value')} changed")
    return f"B is not a faithful conversion of A: {'; '.join(parts)}"


def _covered(found: Conversion, expected: Expectation) -> list[str]:
    covered = []
    elements = sum(target.size for target in found.targets if target.key in found.proofs)
    if elements:
        covered.append(f"{words.count(len(found.proofs), 'tensor')} of B, on each of {elements:,} elements")
    if expected.agreed:
        covered.append("config: " + ", ".join(name.replace("_", " ") for name in expected.agreed))
    return covered


def _not_covered(a: Side, b: Side, found: Conversion, expected: Expectation, options: Options) -> list[str]:
    left = []
    unruled = [key for key in found.proofs if key not in expected.links]
    if not expected.name:
        left.append("whether this is the layout that B's loader expects: no convention applies")
    elif unruled:
        left.append(f"the layout of {_listed(unruled)}, which no rule gives")
    if found.by_name:
        left.append(f"which is which among {words.count(len(found.by_name), 'constant tensor')}: settled by name")
    if expected.one_sided:
        left.append(f"config values that only one side has: {', '.join(dict.fromkeys(expected.one_sided))}")
    if found.optimizer_state:
        left.append(f"A's optimizer state, which B leaves out: {_listed(found.optimizer_state)}")
    if options.only or options.ignore:
        left.append("what --only and --ignore leave out" + (f": {found.left_out:,} of B" if found.left_out else ""))
    for name, side in zip("AB", (a, b), strict=True):
        unread = list(side.checkpoint.unread)
        if side.activation_scales:
            left.append(f"{name}'s scales of activations: {_listed(side.activation_scales)}")
        if side.root:
            left.append(f"{name} outside {side.root[:-1]}")
        if unread:
            left.append(f"{words.count(len(unread), 'file')} of {name}, not read: {words.some(unread)}")
    return [*left, "tokenizers, a graph's operators, and other config values"]


def _listed(keys: list[str]) -> str:
    return words.some(list(words.fold(keys)))
