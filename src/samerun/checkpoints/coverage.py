"""Was enough compared for a pass? Not if the tensors are placeholders, or the weights may lie in unread files."""

import itertools
import shlex
from collections.abc import Sequence
from concurrent.futures import Executor

from samerun.checkpoints.measure import identical
from samerun.checkpoints.options import Options
from samerun.core import words
from samerun.core.checkpoint import Checkpoint, Tensor
from samerun.core.dtypes import DTYPES
from samerun.core.globs import matcher
from samerun.core.pieces import whole_piece
from samerun.core.report import Finding, blocked
from samerun.storage import Store

_ALWAYS_NOTES_BYTES = 16 << 10
_LARGEST_NOTES_BYTES = 1 << 20


def placeholder_findings(compared: Sequence[Tensor]) -> list[Finding]:
    """A finding if no tensor has elements, or if most of the float tensors have none."""
    empty = [tensor for tensor in compared if not all(tensor.shape)]
    if not empty:
        return []
    empty_floats = sum(tensor.dtype.kind == "float" for tensor in empty)
    floats = sum(tensor.dtype.kind == "float" for tensor in compared)
    if len(empty) < len(compared) and 2 * empty_floats <= floats:
        return []
    message = f"{len(empty):,} of {words.count(len(compared), 'tensor')} hold no elements, such as {empty[0].key}"
    fix = "Under ZeRO-3 or FSDP, gather the weights before saving. If these are meant to be empty, --ignore them."
    return [blocked(message, fix=fix)]


def unread_findings(a: Checkpoint, b: Checkpoint, options: Options, executor: Executor | None) -> list[Finding]:
    """A finding for each side whose unread files could hold its weights, unless the other side has the same bytes."""
    sizes = _unread_sizes(a, options.a_root, options), _unread_sizes(b, options.b_root, options)
    if not (_may_be_weights(sizes[0], a) or _may_be_weights(sizes[1], b)):
        return []
    candidates = [name for name, size in sizes[0].items() if sizes[1].get(name) == size]
    files = [_as_tensor(name, sizes[0][name]) for name in candidates]
    confirmed = identical((a.source, b.source), [(file, file) for file in files], executor)
    same = set(itertools.compress(candidates, confirmed))
    findings = []
    for name, checkpoint, unread in zip(options.names, (a, b), sizes, strict=True):
        left = {file: size for file, size in unread.items() if file not in same}
        if _may_be_weights(left, checkpoint):
            findings.append(_unread_finding(name, checkpoint, left))
    return findings


def _unread_sizes(checkpoint: Checkpoint, root: str | None, options: Options) -> dict[str, int]:
    """The unread files that the question is about. Hidden ones, such as Git's, belong to other tools."""
    if root or not checkpoint.unread or not isinstance(checkpoint.source, Store):
        return {}
    sizes = checkpoint.source.files()
    names = [name for name in checkpoint.unread if name in sizes and "/." not in f"/{name}"]
    if options.only:
        names = list(filter(matcher(options.only), names))
    if options.ignore:
        ignored = matcher(options.ignore)
        names = [name for name in names if not ignored(name)]
    return {name: sizes[name] for name in names}


def _may_be_weights(sizes: dict[str, int], checkpoint: Checkpoint) -> bool:
    unread = sum(sizes.values())
    if unread <= _ALWAYS_NOTES_BYTES:
        return False
    read = checkpoint.nbytes
    nearly_all = unread > 9 * read
    return nearly_all or unread > max(_LARGEST_NOTES_BYTES, read // 20)


def _as_tensor(name: str, size: int) -> Tensor:
    return Tensor((name,), DTYPES["uint8"], (size,), [whole_piece((size,), 1, name, 0)])


def _unread_finding(side: str, checkpoint: Checkpoint, sizes: dict[str, int]) -> Finding:
    names = sorted(sizes, key=sizes.__getitem__, reverse=True)
    message = (
        f"{words.size(sum(sizes.values()))} of {side} could not be read, and the other side has no copy of it: "
        f"{words.some(names)} ({checkpoint.unread[names[0]]})"
    )
    fix = f"If it holds no state, add {shlex.join(['--ignore', names[0]])}"
    return blocked(message, file=checkpoint.source.describe(names[0]), fix=fix)
