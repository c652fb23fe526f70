"""`samerun verify`: are these the bytes that were written, and all of them?"""

from collections.abc import Iterable
from concurrent.futures import Executor

from samerun.checks.verify.options import RangeOption, parse_digest, parse_ranges
from samerun.checks.verify.report import pin_findings, report_of, unsealed_findings
from samerun.core.cluster import executor_for
from samerun.core.errors import DamageError
from samerun.core.globs import Patterns, as_tuple
from samerun.core.report import Report, check
from samerun.integrity.audit import Audit
from samerun.storage import Location


@check
def verify(
    path: Location,
    *,
    range: RangeOption | Iterable[RangeOption] = (),
    only: Patterns = (),
    quick: bool = False,
    require_seal: bool = False,
    expect: str | None = None,
    seal: Location | None = None,
    executor: Executor | None = None,
    dask: str | None = None,
) -> Report:
    """Check a file or folder against its seal, or with none, against its format's own checksums and headers.

    A `range` is "FILE:OFFSET:LENGTH", or those three as a tuple.
    """
    pinned = None if expect is None else parse_digest(expect)
    patterns = as_tuple(only)
    audit = Audit(path, seal=seal, whole=not (range or patterns), inner=pinned is None)
    ranges = parse_ranges(range, audit.store)
    with executor_for(dask, executor) as workers:
        try:
            audit.run(ranges=ranges, only=patterns, quick=quick, executor=workers)
            findings = audit.findings()
        except DamageError as error:  # in a part of a seal that had not been read yet
            audit.scan_result.note(error)
            findings = audit.findings(named=False)
    if pinned is not None:
        findings[:0] = pin_findings(audit, pinned)
    if require_seal or pinned is not None:
        findings += unsealed_findings(audit)
    return report_of(audit, findings, quick=quick)
