"""Assertions for test suites. Each returns its check's report, or raises AssertionError with that report as text."""

from samerun.testing.assertions import (
    assert_matches,
    assert_modules_agree,
    assert_repeats,
    assert_resumes,
    assert_roundtrip,
    assert_same,
)

__all__ = [
    "assert_matches",
    "assert_modules_agree",
    "assert_repeats",
    "assert_resumes",
    "assert_roundtrip",
    "assert_same",
]


def __dir__() -> list[str]:
    return __all__
