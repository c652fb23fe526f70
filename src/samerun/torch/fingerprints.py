"""The fingerprint of a live state, which equals that of its checkpoint."""

import warnings
from typing import Any

from samerun.checkpoints.fingerprint import spelled
from samerun.core import words
from samerun.core.errors import UsageError
from samerun.core.globs import Patterns
from samerun.torch.sums import sum_state


def fingerprint(state: Any, *, group: Any = None, only: Patterns = (), ignore: Patterns = ()) -> str:
    """What `samerun show --fingerprint` prints for a checkpoint of `state`, in any format and at any sharding.

    `state` is nested dicts and lists of tensors, DTensors and things with a `state_dict()`. With a process group this
    is a collective: call it on every rank of `group`, and each gets the same answer. If the copies of a tensor differ
    between ranks, it warns, and the answer matches no checkpoint.
    """
    sums = sum_state(state, group, only, ignore)
    if sums.unmatched:
        raise UsageError(f"no tensor matches {sums.unmatched[0]!r}")
    if not sums.tensors:
        raise UsageError("the state holds no tensors to fingerprint")
    if sums.drifted:
        names = words.some(list(words.fold(sums.drifted)))
        warnings.warn(f"This fingerprint matches no checkpoint: ranks hold different copies of {names}.", stacklevel=2)
    return spelled(sums.whole)
