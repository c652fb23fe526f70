"""Keys that known trainers and libraries give to state which is no part of a model's weights."""

import re

_OPTIMIZER_STATE = re.compile(
    r"(?:^|[./])(?:optimizer|optimizers|optim|optimizer_states?|optimizer_state_dict|opt_state|exp_avg|exp_avg_sq"
    r"|max_exp_avg_sq|momentum_buffer|lr_schedulers?|scheduler|(?:grad_)?scaler|rng_states?(?:_\d+)?)(?:[./]|$)"
)
_DERIVED = re.compile(
    r"(?:^|[./])(?:inv_freq|original_inv_freq|cos_cached|sin_cached|freqs_cis|rope\.freqs|position_ids|token_type_ids"
    r"|relative_position_index|num_batches_tracked|masked_bias|causal_mask|_extra_state)(?:[./]|$)"
)


def is_optimizer_state(key: str) -> bool:
    """True for the state of an optimizer, and for what else a trainer saves only in order to resume."""
    return _OPTIMIZER_STATE.search(key) is not None


def is_derived(key: str) -> bool:
    """True for buffers that a model computes from its config, or does not read."""
    return _DERIVED.search(key) is not None
