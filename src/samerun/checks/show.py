"""What is in this checkpoint?"""

import math
from typing import Any

from samerun.checks.opening import open_usable
from samerun.core import words
from samerun.core.checkpoint import Checkpoint, Tensor
from samerun.core.errors import DamageError
from samerun.core.report import Finding, Report, blocked_by, check


@check
def show(path: Any, *, stats: bool = False, sha256: bool = False, fingerprint: bool = False) -> Report:
    """List a checkpoint's tensors and plain values. Only headers are read, unless an option asks for more."""
    checkpoint = open_usable(path)
    records = {tensor: _record(tensor) for tensor in checkpoint.tensors}
    whole = [tensor for tensor in checkpoint.tensors if not tensor.gaps()]
    damage = [*checkpoint.flaws, *_gaps(checkpoint)]
    details: dict[str, Any] = {"location": checkpoint.location, "format": checkpoint.format}
    findings = [blocked_by(error) for error in damage]
    # Imported late: listing headers needs no NumPy.
    if sha256:
        from samerun.checkpoints.scan import sha256_tensors

        for tensor, digest in zip(whole, sha256_tensors(checkpoint.source, whole), strict=True):
            records[tensor]["sha256"] = digest
    undecoded: dict[str, str] = {}
    if stats:
        undecoded = _add_statistics(checkpoint, {tensor: records[tensor] for tensor in whole})
        findings += _warnings([records[tensor] for tensor in whole])
    if fingerprint and not damage:
        from samerun.checkpoints.fingerprint import fingerprint_checkpoint

        details["fingerprint"], each = fingerprint_checkpoint(checkpoint)
        for record, own in zip(records.values(), each, strict=True):
            record["fingerprint"] = own
    checkpoint.source.assert_unchanged()
    read = stats or sha256 or fingerprint
    return Report(
        check="show",
        summary=str(damage[0]) if damage else _summary(checkpoint),
        findings=findings,
        covered=["headers and every tensor's bytes" if read else "headers"],
        not_covered=([] if read else ["the tensors' bytes"]) + _unread(checkpoint) + _undecoded(undecoded),
        details={
            **details,
            "tensors": list(records.values()),
            "values": [{"key": value.key, "path": value.path, "value": value.value} for value in checkpoint.values],
            "unread": checkpoint.unread,
        },
    )


def _record(tensor: Tensor) -> dict[str, Any]:
    return {
        "key": tensor.key,
        "path": tensor.path,
        "dtype": tensor.dtype.name,
        "shape": list(tensor.shape),
        "bytes": tensor.nbytes,
    }


def _add_statistics(checkpoint: Checkpoint, records: dict[Tensor, dict[str, Any]]) -> dict[str, str]:
    """A quantized weight's codes get the figures of its decoded values. Returns what could not be decoded, and why."""
    from samerun.checkpoints.scan import survey_tensors
    from samerun.formats.quantized import decode

    decoded = decode(checkpoint)
    weights = [tensor for tensor in decoded.checkpoint.tensors if tensor.key in decoded.weights]
    weights_by_codes = {decoded.weights[weight.key].parts[0]: weight for weight in weights}
    surveyed = [weights_by_codes.get(tensor.key, tensor) for tensor in records]
    surveys = survey_tensors(checkpoint.source, surveyed)
    for record, tensor, found in zip(records.values(), surveyed, surveys, strict=True):
        all_zero = found.all_zero and tensor.nbytes > 0
        record.update(min=found.low, max=found.high, nan=found.nans, inf=found.infinities, all_zero=all_zero)
        if record["key"] in weights_by_codes:
            record["decoded_as"] = decoded.weights[tensor.key].scheme
    return decoded.undecoded


def _undecoded(reasons: dict[str, str]) -> list[str]:
    if not reasons:
        return []
    key, reason = next(iter(reasons.items()))
    return [f"the values of {words.count(len(reasons), 'packed tensor')}, such as {key} ({reason})"]


def _gaps(checkpoint: Checkpoint) -> list[DamageError]:
    holed = [tensor for tensor in checkpoint.tensors if tensor.gaps()]
    if not holed:
        return []
    reason = f"no piece holds {holed[0].key}{holed[0].gaps()[0]}"
    if len(holed) > 1:
        reason += f", and {words.count(len(holed) - 1, 'more tensor has', 'more tensors have')} gaps"
    return [DamageError(reason, kind="incomplete", file=checkpoint.location)]


def _summary(checkpoint: Checkpoint) -> str:
    tensors = checkpoint.tensors
    elements = sum(math.prod(tensor.shape) for tensor in tensors)
    size = words.size(checkpoint.nbytes)
    return (
        f"{checkpoint.location}: {checkpoint.format}, {words.count(len(tensors), 'tensor')} "
        f"({words.count(elements, 'element')}, {size}), {words.count(len(checkpoint.values), 'plain value')}"
    )


def _warnings(records: list[dict[str, Any]]) -> list[Finding]:
    """Warnings of NaN, infinities and zeros. They are no errors: a mask holds infinities, and a fresh bias is zero."""
    kinds = [
        ("nonfinite", "nan", "holds NaN", "hold NaN"),
        ("nonfinite", "inf", "holds infinities", "hold infinities"),
        ("zeroed", "all_zero", "is all zero", "are all zero"),
    ]
    warnings = []
    for cause, field, one, many in kinds:
        keys = [record["key"] for record in records if record[field]]
        if keys:
            message = words.count(len(keys), f"tensor {one}.", f"tensors {many}.")
            warnings.append(Finding(severity="warning", cause=cause, message=message, keys=keys))
    return warnings


def _unread(checkpoint: Checkpoint) -> list[str]:
    files = [f"{name} ({reason})" for name, reason in checkpoint.unread.items()]
    return [f"{words.count(len(files), 'file')}, not read: {words.some(files, 5)}"] if files else []
