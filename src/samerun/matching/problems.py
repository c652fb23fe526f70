"""What is wrong with single tensors, gathered into one finding for each cause."""

import shlex
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

from samerun.core import words
from samerun.core.report import Finding

# The most upstream cause comes first.
_ORDER = ("irregular", "layout", "low_rank", "quantization", "changed", "only_b", "only_a", "unchecked")
_MOST_SENTENCES = 2


class Problem(NamedTuple):
    """`text` is a sentence without its subject, which is the key: "has no source in A"."""

    cause: str
    key: str
    text: str
    severity: Literal["error", "warning"] = "error"
    fix: str | None = None
    stored: tuple[str, ...] = ()
    """The keys to list for it, if not just its own."""


def ignoring(key: str) -> str:
    """The fix for a difference that may be intended."""
    return f"If that is meant, leave it out, as with {shlex.join(['--ignore', key])}"


def findings_for(problems: Iterable[Problem]) -> list[Finding]:
    groups: dict[tuple[Literal["error", "warning"], str], list[Problem]] = defaultdict(list)
    for problem in problems:
        groups[problem.severity, problem.cause].append(problem)
    findings = []
    for severity, cause in sorted(groups, key=lambda group: (group[0], _ORDER.index(group[1]))):
        members = groups[severity, cause]
        keys: dict[str, None] = {}
        for problem in members:
            keys |= dict.fromkeys(problem.stored or [problem.key])
        fix = next((problem.fix for problem in members if problem.fix), None)
        findings.append(Finding(cause=cause, severity=severity, message=_message(members), keys=list(keys), fix=fix))
    return findings


def _message(problems: list[Problem]) -> str:
    keys_by_text = defaultdict(list)
    for problem in problems:
        keys_by_text[problem.text].append(problem.key)
    ranked = sorted(keys_by_text.items(), key=lambda item: -len(item[1]))
    sentences = []
    for text, keys in ranked[:_MOST_SENTENCES]:
        likewise = f", and likewise {words.count(len(keys) - 1, 'more tensor')}" if len(keys) > 1 else ""
        sentences.append(f"{keys[0] or 'The tensor'} {text}{likewise}.")
    rest = sum(len(keys) for _, keys in ranked[_MOST_SENTENCES:])
    if rest:
        sentences.append(f"There {'is' if rest == 1 else 'are'} {rest:,} more of this kind.")
    return " ".join(sentences)
