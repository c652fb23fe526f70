"""Damage at a byte range becomes a finding that names what lay there."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

from samerun.core import words
from samerun.core.boxes import Box
from samerun.core.errors import DamageError
from samerun.core.report import Finding
from samerun.seals.labels import Label, Role, Span, Spans, byte_range, labels_at
from samerun.storage import Store

_MOST_NAMED = 3


class LabelledFile(Protocol):
    """What is known of one file, from a seal or from the checkpoint's headers."""

    @property
    def size(self) -> int: ...
    @property
    def role(self) -> Role: ...
    def labels(self) -> list[Label]: ...


class Damage(NamedTuple):
    cause: str
    file: str | None
    reason: str
    span: Span | None = None
    zeros: Span | None = None
    """The longest run of zeros within `span`."""
    keys: tuple[str, ...] = ()
    """The damaged keys, for damage that has no span."""
    fix: str | None = None


def from_error(error: DamageError, store: Store) -> Damage:
    file = error.file
    if file == store.location:
        file = next(iter(store.files())) if store.single else None
    elif file and not store.single:
        file = file.removeprefix(store.describe(""))
    span = None if error.offset is None else (error.offset, error.offset + (error.length or 0))
    return Damage(error.kind, file, error.reason, span, fix=error.fix)


def wrong_size(name: str, size: int | None, needed: int) -> Damage:
    if size is None:
        return Damage("missing", name, "the file is missing", (0, needed))
    if size < needed:
        return Damage("truncated", name, f"the file is cut short: it has {size:,} of {needed:,} bytes", (size, needed))
    reason = f"the file has grown by {words.count(size - needed, 'byte')} since it was sealed"
    return Damage("unexpected", name, reason, (needed, size))


def findings_of(damage: Iterable[Damage], contents: Mapping[str, LabelledFile]) -> Iterator[Finding]:
    by_file: dict[str | None, list[Damage]] = {}
    for one in dict.fromkeys(damage):
        by_file.setdefault(one.file, []).append(one)
    for file, group in by_file.items():
        known = contents.get(file or "")
        labels = labels_at([one.span or (0, 0) for one in group], known.labels() if known else ())
        for one, there in zip(group, labels, strict=True):
            yield _finding(one, there, known.role if known else "other")


def _slice_name(key: str, box: Box | None) -> str:
    name = f"{key}{box}" if box and box.shape else key
    return name or "the tensor"


def _finding(damage: Damage, labels: list[Label], role: Role) -> Finding:
    """`labels` are those that overlap the damage."""
    message = f"{damage.file}: {damage.reason}" if damage.file else damage.reason
    if damage.span is None:
        return Finding(cause=damage.cause, message=message, keys=damage.keys, file=damage.file, fix=damage.fix)
    start, end = damage.span
    if damage.zeros:
        message += " (all zeros)" if damage.zeros == damage.span else f" ({byte_range(damage.zeros)} are zeros)"
    boxes = list(dict.fromkeys((label.key, label.box_at(damage.span)) for label in labels))
    names = [_slice_name(key, box) for key, box in boxes[:_MOST_NAMED]]
    if len(boxes) > _MOST_NAMED:
        names.append(f"{len(boxes) - _MOST_NAMED:,} more")
    beside_tensors = start < end and not Spans(label.span for label in labels).holds(damage.span)
    header = role != "other" and beside_tensors and damage.cause != "unexpected"
    if header and (not names or damage.cause == "corrupt") and damage.cause != "missing":
        names.append("the header")
    if names:
        lead = "in" if damage.cause == "corrupt" else "lost:"
        message += f"; {lead} {', '.join(names)}"
    keys = [key for key, _ in boxes]
    slices = [{"key": key, "start": list(box.start), "shape": list(box.shape)} for key, box in boxes if box]
    return Finding(
        cause=damage.cause,
        message=message,
        keys=list(dict.fromkeys([*keys, *damage.keys])),
        file=damage.file,
        offset=start,
        length=end - start,
        fix=damage.fix,
        details={
            "slices": slices,
            "header": header,
            "zeros": damage.zeros[1] - damage.zeros[0] if damage.zeros else 0,
        },
    )
