"""Which bytes a partial check is about."""

from collections.abc import Iterable, Mapping

from samerun.core import words
from samerun.core.errors import UsageError
from samerun.core.globs import matcher
from samerun.core.source import Range
from samerun.integrity.damage import LabelledFile
from samerun.seals.labels import Span, Spans

Selection = Mapping[str, Spans]


def select_ranges(ranges: Iterable[Range]) -> dict[str, Spans]:
    spans: dict[str, list[Span]] = {}
    for file, offset, length in ranges:
        spans.setdefault(file, []).append((offset, offset + length))
    return {file: Spans(its) for file, its in spans.items()}


def ranges_of_keys(patterns: tuple[str, ...], contents: Iterable[tuple[str, LabelledFile]]) -> list[Range]:
    """The matching tensors and values, and the headers and indexes that a loader needs to find them."""
    wanted = matcher(patterns)
    ranges: list[Range] = []
    keys: dict[str, None] = {}
    unlabelled: dict[str, int] = {}
    labelled: set[str] = set()
    for name, file in contents:
        labels = file.labels()
        if labels:
            labelled.add(name)
        elif file.role == "data":
            unlabelled[name] = file.size
        keys.update((label.key, None) for label in labels)
        spans = [label.span for label in labels if wanted(label.key)]
        if spans or file.role == "index":
            spans += Spans(label.span for label in labels).gaps(file.size)
        ranges += (Range(name, start, end - start) for start, end in spans)
    for pattern in patterns:
        if not any(map(matcher(pattern), keys)):
            known = f"The keys are {words.some(list(words.fold(keys)), 8)}." if keys else None
            raise UsageError(f"no tensor matches {pattern!r}", fix=known)
    # A seal leaves out a file's labels if there are too many. Any key may be in such a file.
    return ranges + [Range(name, 0, size) for name, size in unlabelled.items() if name not in labelled]
