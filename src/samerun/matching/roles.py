"""Telling what is no learnt weight: by the keys that known trainers and libraries give it, or by its contents."""

import re

import numpy as np

from samerun.matching.weights import Weight

_OPTIMIZER_STATE = re.compile(
    r"(?:^|[./])(?:optimizer|optimizers|optim|optimizer_states?|optimizer_state_dict|opt_state|exp_avg|exp_avg_sq"
    r"|max_exp_avg_sq|momentum_buffer|lr_schedulers?|scheduler|(?:grad_)?scaler|rng_states?(?:_\d+)?)(?:[./]|$)"
)
_DERIVED = re.compile(
    r"(?:^|[./])(?:inv_freq|original_inv_freq|cos_cached|sin_cached|freqs_cis|rope\.freqs|position_ids|token_type_ids"
    r"|relative_position_index|num_batches_tracked|masked_bias|causal_mask|_extra_state)(?:[./]|$)"
)
_FEW_ELEMENTS = 8
_LARGEST_TABLE = 1 << 24


def is_optimizer_state(key: str) -> bool:
    """True for the state of an optimizer, and for what else a trainer saves only in order to resume."""
    return _OPTIMIZER_STATE.search(key) is not None


def is_derived(key: str) -> bool:
    """True for buffers that a model computes from its config, or does not read."""
    return _DERIVED.search(key) is not None


def is_bookkeeping(weight: Weight) -> bool:
    """True for a few integers, for a count from 0, and for a causal mask."""
    if weight.dtype.kind == "int" and weight.size <= _FEW_ELEMENTS:
        return True
    is_square = len(weight.shape) > 1 and weight.shape[-1] ** 2 == weight.size > 1
    if weight.size > _LARGEST_TABLE or not (weight.dtype.kind == "int" or is_square):
        return False
    values = weight.numbers().reshape(-1)
    if is_square and np.array_equal(values, np.tri(weight.shape[-1], dtype=bool).reshape(-1)):
        return True
    return weight.dtype.kind == "int" and np.array_equal(values, np.arange(weight.size))


def is_table(weight: Weight) -> bool:
    """True for what looks computed from positions: an additive mask, falling frequencies, or sines and cosines."""
    shape = [size for size in weight.shape if size > 1]
    if weight.dtype.kind != "float" or not _FEW_ELEMENTS <= weight.size <= _LARGEST_TABLE:
        return False
    values = weight.numbers().reshape(shape)
    if len(shape) == 1:
        return bool((values > 0).all() and (np.diff(values) < 0).all())
    if ((values == 0) | (values <= -1e4)).all():
        return bool(values.any())
    return bool(np.isin(values[0], (0, 1)).all() and 0.8 < np.abs(values).max() <= 1)
