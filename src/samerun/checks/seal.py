"""`samerun seal`: record the digests of a checkpoint's bytes."""

import dataclasses
import os
import shlex
import time
from concurrent.futures import Executor

from samerun import storage
from samerun.core import words
from samerun.core.cluster import executor_for
from samerun.core.errors import NotFoundError, OutsideError, ReadError, SamerunError, UsageError
from samerun.core.report import Finding, Report, blocked_by, check
from samerun.integrity.audit import Audit
from samerun.integrity.damage import findings_of
from samerun.integrity.scan_result import ScanResult
from samerun.integrity.sealing import record_files
from samerun.integrity.structure import Structure, read_structure
from samerun.seals import SEAL_SUFFIX, is_ours
from samerun.seals.digests import DEFAULT_ALGORITHM, hasher_type
from samerun.seals.find import inner_seals, own_seal
from samerun.seals.manifest import MAGIC, ONLY_FILE, encode
from samerun.storage import Location, Store

QUIET_SECONDS = 0.3
"""How long no file must have changed before we believe that its writer is done."""


@check
def seal(
    path: Location,
    *,
    algorithm: str | None = None,
    output: Location | None = None,
    force: bool = False,
    executor: Executor | None = None,
    dask: str | None = None,
) -> Report:
    """Write the seal of a file or folder. One that is visibly damaged, or no longer matches its seal, is refused.

    With no `algorithm`, that of an intact earlier seal is kept, and otherwise it is xxh3.
    """
    hasher_type(algorithm or DEFAULT_ALGORITHM)
    started = time.time()
    store = storage.open_store(path)
    names = _names(store)
    if not names:
        raise UsageError("there are no files to seal", file=store.location)
    target = own_seal(path, single=store.single) if output is None else output
    earlier = output if output is not None and _holds_a_seal(output, path) else None
    with executor_for(dask, executor) as workers:
        if not force:
            audit = Audit(path, seal=earlier)
            refusal = _against_earlier_seals(audit, workers)
            if refusal is not None:
                return refusal
            old = audit.seals.main
            if old:
                algorithm = algorithm or old.algorithm
                if old.exhaustive and (old.location, old.algorithm) == (storage.display(target), algorithm):
                    return _sealed(audit.store, "already sealed, and intact", old.location, old.root)
        algorithm = algorithm or DEFAULT_ALGORITHM
        structure, scan_result = read_structure(path, store), ScanResult(store)
        if isinstance(structure.refusal, OutsideError):
            raise structure.refusal
        fix = "If it is in a format of your own, use --force."
        flaws = structure.flaws + [one._replace(fix=one.fix or fix) for one in structure.misnamed if not force]
        records = {} if flaws else record_files(names, structure, algorithm, scan_result, workers)
    _assert_settled(path, store, started)
    scan_result.add_flaws(flaws)
    if scan_result.damage or scan_result.unreadable:
        why = "it is damaged or unfinished" if scan_result.damage else "some of it could not be read"
        return _refusal(scan_result, list(findings_of(scan_result.damage, structure.files)), why)
    data, root = encode({ONLY_FILE: records[names[0]]} if store.single else records, algorithm, exhaustive=True)
    _write(target, data, elsewhere=output is not None)
    report = _sealed(store, "sealed", storage.display(target), root)
    _add_notes(report, structure, store, force)
    return report


def _against_earlier_seals(audit: Audit, executor: Executor | None) -> Report | None:
    """The refusal to seal again, or None if the earlier seals all match."""
    audit.check_seals(executor=executor)
    audit.store.assert_unchanged()
    if audit.scan_result.damage:
        fix = f"If the change was meant: samerun seal --force {shlex.quote(audit.store.location)}"
        first, *rest = audit.findings()
        findings = [dataclasses.replace(first, fix=fix), *rest]
        return _refusal(audit.scan_result, findings, "it no longer matches its seal")
    if audit.scan_result.unreadable:
        return _refusal(audit.scan_result, [], "some of it could not be read")
    return None


def _holds_a_seal(output: Location, path: Location) -> bool:
    """True if a seal lies at `output`. Raises UsageError if writing there would destroy a file or change `path`."""
    name = storage.name_of(output)
    own_suffix = is_ours(name)
    if not own_suffix and f"{_resolved(output)}/".startswith(f"{_resolved(path)}/"):
        raise UsageError(f"a seal inside the checkpoint needs a name that ends in {SEAL_SUFFIX}", file=name)
    try:
        there = storage.open_store(output)
    except NotFoundError:
        return False
    if not there.single or not (own_suffix or there.read(name, 0, min(there.size(name), len(MAGIC))) == MAGIC):
        raise UsageError("is not a seal, so it is not replaced", file=there.location, fix="Choose another name.")
    return True


def _resolved(location: Location) -> str:
    return storage.display(location).rstrip("/") if storage.is_url(location) else os.path.realpath(location)


def _assert_settled(path: Location, store: Store, started: float) -> None:
    changed = store.last_change()
    if changed is not None:
        # A file server's clock may be ahead of ours.
        time.sleep(max(min(changed, started) + QUIET_SECONDS - time.time(), 0))
    store.assert_unchanged()
    now = storage.open_store(path)
    if {name: now.size(name) for name in _names(now)} != {name: store.size(name) for name in _names(store)}:
        raise ReadError("files are still being written", file=store.location, fix="Try again when the save is done.")


def _names(store: Store) -> list[str]:
    return [name for name in store.files() if not is_ours(name)]


def _write(target: Location, data: bytes, *, elsewhere: bool) -> None:
    try:
        storage.write(target, data)
    except SamerunError as error:
        if not elsewhere:
            error.fix = error.fix or "Keep the seal elsewhere with --output FILE, and give verify --seal FILE."
        raise


def _sealed(store: Store, outcome: str, location: str, root: str) -> Report:
    sizes = [store.size(name) for name in _names(store)]
    return Report(
        check="seal",
        summary=f"{store.location}: {outcome}",
        covered=[f"{words.size(sum(sizes))} in {words.count(len(sizes), 'file')}"],
        details={
            "path": store.location,
            "seal": location,
            "root": root,
            "algorithm": root.partition(":")[0],
            "files": len(sizes),
            "bytes": sum(sizes),
        },
    )


def _add_notes(report: Report, structure: Structure, store: Store, force: bool) -> None:
    if structure.refusal is None:
        report.covered.append(f"the structure of {words.count(structure.tensors, 'tensor')} ({structure.format})")
    else:
        report.not_covered.append(f"whether the save finished ({structure.refusal.reason})")
    inner = list(inner_seals(store)) if force and not store.single else []
    if inner:
        report.not_covered.append(f"the seals of its parts, which stay as they are: {words.some(inner)}")


def _refusal(scan_result: ScanResult, findings: list[Finding], why: str) -> Report:
    findings = [*findings, *map(blocked_by, scan_result.unreadable.values())]
    return Report(check="seal", summary=f"{scan_result.store.location}: not sealed, since {why}", findings=findings)
