"""`samerun.validate`: a yes or no for a loader that is about to read some ranges of a file."""

import logging
import operator
from collections.abc import Iterable

from samerun.checks.verify import verify
from samerun.checks.verify.report import is_merely_unchecked
from samerun.seals import seal_is_required
from samerun.storage import Location

_log = logging.getLogger("samerun")


def validate(path: Location, specs: Iterable[tuple[int, int]] | None = None) -> bool:
    """Whether the `(offset, length)` ranges of a file, or all of it, may be loaded. Why not is logged.

    With neither a seal nor CRCs to check against, a sound structure gives a warning and True, unless
    SAMERUN_REQUIRE_SEAL=1. It fits Composer's CHECKPOINT_VALIDATION_FUNCTION.
    """
    ranges = []
    for spec in () if specs is None else specs:
        offset, length = map(operator.index, spec)
        if length:
            ranges.append(("", offset, length))
        elif offset:
            # An empty range is still past the end if the byte before it is.
            ranges.append(("", offset - 1, 1))
    report = verify(path, range=ranges, require_seal=seal_is_required())
    if report:
        return True
    merely_unchecked = is_merely_unchecked(report) and bool(report.details.get("files"))
    _log.log(logging.WARNING if merely_unchecked else logging.ERROR, "%s", report)
    return merely_unchecked
