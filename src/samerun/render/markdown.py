"""A report as Markdown, short enough for a comment on a pull request.

Backslashes do not stop GitHub from reading `@name`, `#12` or a URL, so all but plain words go in code spans.
"""

import re
from collections.abc import Sequence
from itertools import groupby

from samerun.core import words
from samerun.core.report import Finding, Report
from samerun.render import terminal
from samerun.render.parts import SIGNATURE, coverage, is_listing, keys_of, listed, ranks_of
from samerun.render.text import printable

_ICONS = {"pass": "✅", "fail": "❌", "inconclusive": "⚠️"}
_WORD = r"[A-Za-z][A-Za-z0-9]*(?:['-][A-Za-z]+)*"
_NUMBER = r"[+-]?[0-9][0-9,.-]*(?:e[+-]?[0-9]+)?[%x]?"
_PLAIN = re.compile(rf"\(?(?:{_WORD}|{_NUMBER})[).,;:?!]*")
# GitHub refuses a comment of more than 65,536 characters.
_FINDINGS_ROOM = 25_000
_BLOCK_ROOM = 12_000
_LONGEST_TEXT = 1000
_MOST_FINDINGS = 20
_MOST_KEYS = 5


def render(report: Report, *, verbose: bool = False) -> str:
    title = f"samerun {report.check}"
    heading = title if is_listing(report) else f"{_ICONS[report.verdict]} {title}: {report.verdict.upper()}"
    blocks = [f"{SIGNATURE}\n### {heading}", f"**Result:** {_text(report.summary)}"]
    findings = listed(report, verbose)
    shown = findings if verbose else findings[:_MOST_FINDINGS]
    items = [_finding(finding, verbose) for finding in shown]
    if not verbose:
        items = _first(items, _FINDINGS_ROOM)
    if len(items) < len(findings):
        items.append(f"- ... and {words.count(len(findings) - len(items), 'more finding')}")
    blocks.append("\n".join(items))
    blocks.append("\n".join(_fenced(terminal.body(report, verbose), verbose)))
    for label, parts in coverage(report).items():
        blocks.append(f"**{label.capitalize()}:** {_text('; '.join(parts))}")
    return "\n\n".join(filter(None, blocks)) + "\n"


def _finding(finding: Finding, verbose: bool) -> str:
    label = f"**{_text(finding.cause)}**" + (" (warning)" if finding.severity == "warning" else "")
    lines = [f"- {label}: {_text(ranks_of(finding) + finding.message)}"]
    if keys := keys_of(finding):
        spans = [_code(printable(key)[:_LONGEST_TEXT]) for key in keys]
        lines.append("  - In: " + words.some(spans, len(spans) if verbose else _MOST_KEYS))
    if finding.fix:
        lines.append(f"  - Fix: {_text(finding.fix)}")
    log = [printable(line) for line in finding.details.get("log", ())]
    lines += [f"  {line}" for line in _fenced(log, verbose)]
    return "\n".join(lines)


def _text(text: str) -> str:
    """The text with all but plain words in code spans. It must not start a line, where a number would begin a list."""
    text = printable(text)
    if len(text) > _LONGEST_TEXT:
        text = text[:_LONGEST_TEXT] + "..."
    stretches = []
    for is_plain, run in groupby(text.split(), lambda word: _PLAIN.fullmatch(word) is not None):
        stretch = " ".join(run)
        stretches.append(stretch if is_plain else _code_before_stop(stretch))
    return " ".join(stretches)


def _code_before_stop(text: str) -> str:
    return _code(text[:-1]) + text[-1] if len(text) > 1 and text[-1] in ".,;:" else _code(text)


def _code(text: str) -> str:
    ticks = "`" * (_longest_ticks(text) + 1)
    return f"{ticks} {text} {ticks}" if "`" in text or not text else f"`{text}`"


def _fenced(lines: Sequence[str], verbose: bool) -> list[str]:
    if not lines:
        return []
    shown = list(lines) if verbose else _first(lines, _BLOCK_ROOM)
    if len(shown) < len(lines):
        shown.append(f"... and {words.count(len(lines) - len(shown), 'more line')}")
    fence = "`" * max(3, _longest_ticks(" ".join(shown)) + 1)
    return [f"{fence}text", *shown, fence]


def _first(items: Sequence[str], room: int) -> list[str]:
    kept = []
    for item in items:
        room -= len(item) + 1
        if room < 0:
            break
        kept.append(item)
    return kept


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
