"""All families must agree on one map of layer and expert numbers, however they are stored."""

import re

import numpy as np
import pytest

import samerun
from tests.match.models import errors, randn

pytestmark = pytest.mark.parametrize("order", [1, -1])


def model(keys):
    return {key: randn(24, 16, seed=seed) for seed, key in enumerate(keys)}


def layers(roles, numbers=range(4), prefix="h"):
    return [f"{prefix}.{number}.{role}" for number in numbers for role in roles.split()]


DENSE = model(layers("q k v o norm"))
EXPERTS = " ".join(layers("q k v", prefix="experts"))
MOE = model(layers(f"o {EXPERTS}", range(3)))


def renumbered(state, pattern, numbers):
    """The pattern's one group is the number, and `numbers` has what each becomes."""

    def new(key):
        found = re.search(pattern, key)
        return key[: found.start(1)] + str(numbers[int(found[1])]) + key[found.end(1) :] if found else key

    return {new(key): array for key, array in state.items()}


def fused(state):
    result = {key: array for key, array in state.items() if key[-1] not in "qkv"}
    for key in state:
        if key.endswith("q"):
            result[key + "kv"] = np.concatenate([state[key[:-1] + role] for role in "qkv"])
    return result


def stacked(state):
    """Over the last number of each key."""
    stacks = {}
    for key in sorted(state):
        stacks.setdefault(re.sub(r"\.\d(?=\D*$)", "", key), []).append(state[key])
    return {key: np.stack(arrays) for key, arrays in stacks.items()}


def stacked_experts(state):
    experts = {key: array for key, array in state.items() if "experts" in key}
    return {key: state[key] for key in state.keys() - experts.keys()} | stacked(experts)


def listed(state):
    return {re.sub(r"h\.(\d)\.(.*)", r"\2.\1.weight", key): array for key, array in state.items()}


def causes(a, b, order):
    return {(finding.cause, finding.severity) for finding in samerun.match(*[a, b][::order]).findings}


def assert_only_the_fault_fails(a, healthy, faulty, order):
    assert causes(a, healthy, order) == set()
    assert causes(a, faulty, order) == {("irregular", "error")}


@pytest.mark.parametrize("role", "qkv")
@pytest.mark.parametrize(("state", "stored"), [(DENSE, dict), (DENSE, stacked), (MOE, dict)])
def test_a_fused_tensor_takes_one_part_from_its_neighbour(state, stored, role, order):
    faulty = renumbered(state, rf"(\d)\.{role}$", [1, 2, 3, 0])
    assert_only_the_fault_fails(stored(state), fused(state), fused(faulty), order)


@pytest.mark.parametrize("numbers", [[1, 2, 3, 4], [0, 1, 2, 4]])
@pytest.mark.parametrize("roles", ["k", "[qkv]"])
@pytest.mark.parametrize("stored", [dict, stacked_experts])
def test_the_experts_of_one_layer_are_numbered_otherwise(stored, roles, numbers, order):
    healthy = renumbered(MOE, r"experts\.(\d)", numbers)
    faulty = renumbered(MOE, rf"h\.1\.experts\.(\d)\.{roles}", numbers)
    assert_only_the_fault_fails(stored(MOE), healthy, faulty, order)


@pytest.mark.parametrize(("stored_a", "stored_b"), [(stacked, dict), (listed, dict), (dict, listed)])
def test_one_family_is_shifted_where_each_has_a_stack_or_a_list(stored_a, stored_b, order):
    healthy, faulty = (renumbered(DENSE, pattern, [1, 2, 3, 4]) for pattern in (r"(\d)", r"(\d)\.k"))
    assert_only_the_fault_fails(stored_a(DENSE), stored_b(healthy), stored_b(faulty), order)
    assert all("k" in key for key in errors(samerun.match(stored_a(DENSE), stored_b(faulty)))["irregular"])


@pytest.mark.parametrize("moved", ["router", "(?:router|experts)"])
def test_routers_are_one_layer_early_after_a_dense_layer(moved, order):
    a = model([*layers("o"), "h.0.mlp", *layers("router experts.0.up experts.1.up", [1, 2, 3])])
    faulty = renumbered(a, rf"h\.(\d)\.{moved}", [None, 0, 1, 2])
    assert_only_the_fault_fails(a, renumbered(a, r"h\.(\d)", [1, 2, 3, 4]), faulty, order)


@pytest.mark.parametrize("stored", [stacked, listed])
def test_families_that_some_layers_lack_are_counted_on_their_own(stored, order):
    a = model([*layers("norm"), *layers("attention", [0, 1, 2]), *layers("router", [1, 2, 3])])
    assert causes(a, stored(renumbered(a, r"(\d)\.router", [None, 0, 1, 2])), order) == set()


def test_a_list_may_also_count_what_is_outside_the_layers(order):
    a = model([*layers("conv norm"), "stem", "last"])
    b = listed(renumbered(a, r"(\d)\.conv", [1, 2, 3, 4]))
    b["conv.0.weight"], b["norm.4.weight"] = b.pop("stem"), b.pop("last")
    assert causes(a, b, order) == set()


def test_stages_that_differ_may_number_their_blocks_differently(order):
    a = model([*layers("conv", prefix="stages.0"), *layers("conv", prefix="stages.1"), "stages.1.pool"])
    b = renumbered(a, r"stages\.1\.(\d)", [1, 2, 3, 4])
    b["stages.1.0.pool"] = b.pop("stages.1.pool")
    assert causes(a, b, order) == set()
