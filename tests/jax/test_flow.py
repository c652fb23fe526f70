"""Telling a function's arguments apart. Tracing is enough for that, so these tests compile nothing."""

import jax
import jax.numpy as jnp
import numpy as np

from samerun.probe.jax.arguments import Arguments
from samerun.probe.jax.hooks import Program

MATRIX, BATCH = np.ones((4, 4), "f4"), np.ones((4, 4), "f4")


def roles_of(function, *args):
    found = Program(jax.jit(function).trace(*args), function).as_gradient_call(Arguments(args, {}))
    return found and {name: role.name for name, role in zip(found.names, found.roles, strict=True)}


def test_arguments_of_one_shape_are_told_apart_without_their_names():
    def step(a, b, c, d, e, f, g, h):
        def loss_of(a):
            hidden = (e @ a) * jax.random.uniform(jax.random.fold_in(f, 1), (4,))
            return hidden.sum(), 0.9 * d + 0.1 * hidden

        (loss, statistics), gradient = jax.value_and_grad(loss_of, has_aux=True)(a)
        momentum = 0.9 * b + gradient
        weight = a - g * momentum
        return h + loss, statistics, 0.9 * c + 0.1 * weight, momentum, weight

    roles = roles_of(step, MATRIX, MATRIX, MATRIX, MATRIX, BATCH, np.zeros(2, "u4"), 0.1, 0.0)
    assert list(roles.values()) == ["WEIGHT", "STATE", "COPY", "BUFFER", "INPUT", "KEY", "SETTING", "OTHER"]


def test_a_gradient_with_weight_decay_is_no_update():
    def gradients(net, x):
        return jax.grad(lambda net: (x @ net["w"]).sum() + (net["w"] ** 2).sum())(net)

    arguments = Arguments(({"w": MATRIX}, BATCH), {})
    found = Program(jax.jit(gradients).trace({"w": MATRIX}, BATCH), gradients).as_gradient_call(arguments)
    assert (found.trained, found.updates) == ({0: 0}, False)


def test_evaluation_and_a_gradient_of_the_input_are_no_steps():
    assert roles_of(lambda net, x: (net, x @ net["w"]), {"w": MATRIX}, BATCH) is None
    assert roles_of(lambda net, x: jax.grad(lambda x: jnp.tanh(x @ net["w"]).sum())(x), {"w": MATRIX}, BATCH) is None
