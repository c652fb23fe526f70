"""What the probe adds to a CPU step of a 25M-parameter transformer in Flax.

XLA computes in threads of its own, so the probe's share is the CPU time of the main thread, beside that of the process.
"""

import json
import os
import statistics
import subprocess
import sys
import time

from benchmarks.common import heading, row, scratch
from samerun.probe.plan import Plan

TOKENS, WARM_UP, STEPS, CLOSE = 256, 2, 8, 3


def train():
    """Runs under the probe. Prints the median CPU seconds in a step, and in the main thread."""
    import flax.linen as nn
    import jax
    import numpy as np
    import optax

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(8):
                x += nn.MultiHeadAttention(8)(nn.LayerNorm()(x))
                x += nn.Dense(512)(nn.relu(nn.Dense(2048)(nn.LayerNorm()(x))))
            return nn.Dense(1)(x)

    def step(params, state, x):
        grads = jax.grad(lambda params: (Transformer().apply(params, x) ** 2).mean())(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    source, tx, step = np.random.default_rng(0), optax.adamw(1e-4), jax.jit(step, donate_argnums=(0, 1))
    shape = (2, TOKENS // 2, 512)
    shapes = jax.eval_shape(Transformer().init, jax.random.key(0), np.zeros(shape, "f4"))
    params = jax.tree.map(lambda leaf: jax.numpy.array(0.02 * source.standard_normal(leaf.shape, "f4")), shapes)
    state = tx.init(params)
    times = []
    for _ in range(WARM_UP + STEPS):
        x = source.standard_normal(shape, "f4")
        process, thread = time.process_time(), time.thread_time()
        params, state = jax.block_until_ready(step(params, state, x))
        probe = time.thread_time() - thread
        times.append((time.process_time() - process - probe, probe))
    parts = (times[WARM_UP:-CLOSE], times[-CLOSE:])
    print(json.dumps([[statistics.median(column) for column in zip(*part, strict=True)] for part in parts]))


def main():
    heading(f"The probe, on a Flax transformer of 25M parameters with AdamW, {TOKENS} tokens a step")
    with scratch() as folder:
        plan = Plan(trace=folder, in_full_from=WARM_UP + STEPS - CLOSE + 1)
        job = [sys.executable, "-c", "from benchmarks.probe_jax import train; train()"]
        done = subprocess.run(job, env=os.environ | plan.environment(os.environ), stdout=subprocess.PIPE, check=True)
    usual, close = (
        f"{probe / step:.1%} ({probe * 1e3:.0f} of {step * 1e3:.0f} ms)" for step, probe in json.loads(done.stdout)
    )
    row("added to a step", usual, "at most 5%")
    row("the same, in the few steps on either side of a kill", close)


if __name__ == "__main__":
    main()
