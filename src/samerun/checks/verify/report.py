"""An audit as a report: what was found, what vouches for the rest, and what nothing does."""

import shlex
from collections import Counter
from typing import Any

from samerun.core import words
from samerun.core.report import BLOCKING_CAUSES, Finding, Report, blocked, blocked_by
from samerun.integrity.audit import Audit

LARGEST_NOTES_BYTES = 1 << 20


def pin_findings(audit: Audit, pinned: str) -> list[Finding]:
    seal = audit.seals.main
    if seal is None or pinned in (seal.root, seal.root.partition(":")[2]):
        return []
    message = f"the seal's root digest is {seal.root}, not {pinned}: this is not the checkpoint that was pinned"
    return [Finding(cause="corrupt", message=message, file=seal.location)]


def unsealed_findings(audit: Audit) -> list[Finding]:
    if audit.seals.files and not audit.unsealed:
        return []
    what = f"no seal lists {words.some(audit.unsealed)}" if audit.seals.files else "there is no seal"
    return [Finding(cause="missing", message=what, fix=_how_to_seal(audit))]


def report_of(audit: Audit, errors: list[Finding], *, quick: bool) -> Report:
    scan_result, structure, seal = audit.scan_result, audit.structure, audit.seals.main
    report = Report(
        check="verify",
        summary="",
        findings=[*errors, *(blocked_by(error) for error in scan_result.unreadable.values())],
        covered=_covered(audit, quick),
        not_covered=_not_covered(audit, quick),
        details={
            "path": audit.store.location,
            "format": structure.format if structure else None,
            "tensors": structure.tensors if structure else None,
            "seal": seal.location if seal else None,
            "root": seal.root if seal else None,
            "bytes": scan_result.by_seal.total() + scan_result.by_crc.total(),
            "files": _files(audit, errors),
        },
    )
    if not report.findings:
        report.findings += _doubts(audit, quick)
    report.findings += _warnings(audit)
    report.summary = f"{audit.store.location}: {_outcome(audit, report, quick)}"
    return report


def is_merely_unchecked(report: Report) -> bool:
    """Whether all was read and nothing was wrong, but some bytes have neither a seal nor a checksum."""
    causes = {finding.cause for finding in report.findings}
    return report.verdict == "inconclusive" and causes & BLOCKING_CAUSES == {"unchecked"}


def _doubts(audit: Audit, quick: bool) -> list[Finding]:
    """Why a checkpoint in which nothing was found may still not pass."""
    structure, unsealed = audit.structure, audit.unsealed
    if not audit.names and not audit.seals.files:
        return [blocked("there are no files")]
    if structure is None or not unsealed:
        return []
    if structure.refusal is not None and not (structure.is_foreign and audit.seals.files):
        cause = "unchecked" if structure.is_foreign else structure.refusal.cause
        return [blocked(str(structure.refusal), cause=cause, fix=structure.refusal.fix or _how_to_seal(audit))]
    if audit.unvouched:
        message = f"neither a seal nor a checksum vouches for {words.count(len(audit.unvouched), 'tensor')}"
        fix = f"Use --quick to check structure alone. {_how_to_seal(audit)}"
        return [Finding(severity="warning", cause="unchecked", message=message, keys=audit.unvouched, fix=fix)]
    if quick:
        return [] if structure.tensors or audit.seals.files else [blocked("there are no tensors")]
    checked = audit.scan_result.by_crc + audit.scan_result.by_seal
    if audit.selection is None:
        unchecked = _may_hold_tensors(audit)
    else:
        unchecked = [name for name in unsealed if name not in checked]
    if not checked or (unchecked and (audit.selection is None or audit.ranges)):
        what = words.some(unchecked or unsealed)
        return [blocked(f"neither a seal nor a checksum vouches for {what}", fix=_how_to_seal(audit))]
    return []


def _may_hold_tensors(audit: Audit) -> list[str]:
    """Files of no format that we know, and too large to be a checkpoint's notes."""
    sizes, structure = audit.store.files(), audit.structure
    unknown = set(structure.unread if structure and not structure.is_foreign else sizes)
    large = max(LARGEST_NOTES_BYTES, sum(sizes.values()) // 20)
    return [name for name in audit.unsealed if name in unknown and sizes[name] > large]


def _warnings(audit: Audit) -> list[Finding]:
    warnings = []
    for name in audit.seals.pruned:
        message = f"{name} is gone, and its seal is left"
        warnings.append(Finding(severity="warning", cause="missing", message=message, file=name))
    for flaw in audit.elsewhere:
        message = f"outside what was asked for, {flaw.file or 'the checkpoint'}: {flaw.reason}"
        warnings.append(Finding(severity="warning", cause=flaw.cause, message=message, file=flaw.file))
    return warnings


def _covered(audit: Audit, quick: bool) -> list[str]:
    covered = []
    algorithms = " and ".join(sorted({file.seal.algorithm for file in audit.seals.files.values()}))
    for counts, against in (
        (audit.scan_result.by_seal, f"the seal ({algorithms})"),
        (audit.scan_result.by_crc, "their own CRCs"),
    ):
        if counts:
            covered.append(f"{words.size(counts.total())} in {words.count(len(counts), 'file')} against {against}")
    if audit.seals.files and audit.selection is None:
        covered.append(f"the names and sizes of {words.count(len(audit.seals.files), 'sealed file')}")
    structure = audit.structure
    if structure and structure.format:
        tensors = f" of {words.count(structure.tensors, 'tensor')}" if structure.tensors else ""
        covered.append(f"the structure{tensors} ({structure.format})")
    return covered


def _not_covered(audit: Audit, quick: bool) -> list[str]:
    if quick:
        return ["the tensors' bytes (--quick)"]
    notes = [] if audit.selection is None else ["the bytes that were not asked for"]
    scan_result = audit.scan_result
    accounted = {*scan_result.by_crc, *scan_result.unreadable}
    accounted.update(damage.file for damage in scan_result.damage)
    unchecked = [name for name in audit.unsealed if name not in accounted]
    if unchecked:
        notes.append(f"the bytes of {words.some(unchecked)} (no seal or checksum)")
    if audit.scan_result.by_crc:
        notes.append("the headers and padding between checksummed entries")
    return notes


def _outcome(audit: Audit, report: Report, quick: bool) -> str:
    if report.verdict == "fail":
        errors = [finding for finding in report.findings if finding.severity == "error"]
        causes = Counter(finding.cause for finding in errors)
        keys: set[str] = set().union(*(finding.keys for finding in errors))
        hit = f"; it touches {words.count(len(keys), 'key')}" if keys else ""
        return ", ".join(f"{number:,} {cause}" for cause, number in causes.items()) + hit
    if report.verdict == "inconclusive":
        sound = audit.structure and audit.structure.format and report.findings[0].cause == "unchecked"
        return "the structure is sound, but the bytes cannot be checked" if sound else "could not be checked"
    if quick:
        return "the structure is sound"
    return "intact" if audit.selection is None else "the bytes asked for are intact"


def _files(audit: Audit, errors: list[Finding]) -> list[dict[str, Any]]:
    scan_result, sizes, contents = audit.scan_result, audit.store.files(), audit.contents()
    damaged = {finding.file for finding in errors}
    files = []
    for name in sorted({*audit.names, *contents}):
        by = None
        if name in scan_result.by_seal:
            by = "seal"
        elif name in scan_result.by_crc:
            by = "crc"
        if name in damaged:
            status = "damaged"
        elif name in scan_result.unreadable:
            status = "unreadable"
        else:
            status = "intact" if by else "unchecked"
        files.append(
            {
                "name": name,
                "size": contents[name].size if name in contents else sizes[name],
                "actual_size": sizes.get(name),
                "status": status,
                "checked": scan_result.by_seal[name] + scan_result.by_crc[name],
                "by": by,
            }
        )
    return files


def _how_to_seal(audit: Audit) -> str:
    return f"Seal a copy that you trust: samerun seal {shlex.quote(audit.store.location)}"
