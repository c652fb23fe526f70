"""Every planted bug is placed in its module, and no harmless change raises an alarm."""

import pytest

from tests.locate.changes import BUGS, HARMLESS
from tests.locate.support import errors, locate_jobs

# A's type, and B's.
PAIRS = [
    ("float32", "float32"),
    *(pytest.param(a, "bfloat16", marks=pytest.mark.slow) for a in ("bfloat16", "float32")),
]


@pytest.mark.parametrize(("a", "b"), PAIRS)
@pytest.mark.parametrize(("change", "model"), HARMLESS)
def test_a_harmless_change_passes(change, model, a, b):
    report = locate_jobs(f"{model} --dtype={a}", f"{model} {change} --dtype={b}")
    assert report.verdict == "pass", str(report)


@pytest.mark.parametrize(("a", "b"), PAIRS)
@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.name)
def test_a_bug_is_placed(bug, a, b):
    if b not in bug.dtypes:
        pytest.skip("it lies below what this type can show")
    report = locate_jobs(f"{bug.model} --dtype={a}", f"{bug.model} {bug.name} --dtype={b}", range(1, bug.step + 1))
    assert report.verdict == "fail", str(report)
    first = report.findings[0]
    assert (first.cause, first.details.get("module"), first.step) == (bug.cause, bug.module, bug.step), str(report)
    assert bug.words in first.message
    if bug.name not in IN_SEVERAL_PLACES:
        assert len(errors(report)) == 1, str(report)


IN_SEVERAL_PLACES = {
    "accumulated_without_dividing",
    "uneven_micro_batches",
    "batch_norm_over_micro_batches",
    "ported_without_permuting",
}
