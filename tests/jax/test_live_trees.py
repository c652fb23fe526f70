import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import samerun


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    params: dict
    key: jax.Array


def state(seed=0, nudge=0.0):
    kernel = np.random.default_rng(0).normal(size=(8, 4)).astype("f4")
    kernel[1, 2] += nudge
    return State({"kernel": jnp.asarray(kernel), "bias": jnp.asarray(kernel[0], jnp.bfloat16)}, jax.random.key(seed))


def test_diff_names_the_leaves_that_differ():
    assert samerun.diff(state(), state()).verdict == "pass"
    report = samerun.diff(state(), state(seed=1, nudge=1.0))
    assert {key for finding in report.findings for key in finding.keys} == {"params.kernel", "key"}


def test_match_proves_a_transposed_port():
    kernel = state().params["kernel"]
    assert samerun.match({"dense": {"kernel": kernel}}, {"weight": np.array(kernel).T.copy()}).verdict == "pass"
    assert samerun.match(state(nudge=1.0).params["kernel"], {"weight": np.array(kernel).T.copy()}).verdict == "fail"


def test_an_array_can_still_be_donated_and_is_then_refused():
    live = {"w": jnp.arange(4.0)}
    samerun.diff(live, live)
    jax.jit(lambda w: w + 1, donate_argnums=0)(live["w"])
    report = samerun.diff(live, live)
    assert report.verdict == "inconclusive"
    assert "donation" in report.findings[0].message


@pytest.mark.slow
def test_a_live_state_has_the_keys_that_orbax_saves(tmp_path):
    import optax
    import orbax.checkpoint as ocp
    from flax import nnx
    from flax.training.train_state import TrainState

    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    train_state = TrainState.create(apply_fn=print, params=state().params, tx=optax.adam(0.1))
    tree = {"nnx": nnx.state(model), "linen": train_state.replace(step=jnp.asarray(3))}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", tree)
    report = samerun.diff(tree | {"nnx": model}, tmp_path / "saved")
    assert report.verdict == "pass", report.findings
