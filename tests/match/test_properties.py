"""Random compositions of transforms are recovered, and one changed element fails."""

import numpy as np
import pytest

import samerun
from samerun.matching import find_map, proof
from tests.match.models import errors
from tests.match.recipes import random_pair

SEEDS = [*range(16), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(16, 300))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_conversion(seed, tmp_path, monkeypatch):
    if seed % 2:
        for name, items in {"_TILE_ITEMS": 1500, "_TILE_SIDE": 24, "_CHUNK_ITEMS": 600, "_CHUNK_SIDE": 16}.items():
            monkeypatch.setattr(proof, name, items)
        monkeypatch.setattr("samerun.matching.lines._READ_WHOLE", 0)
    a, b, sources, steps = random_pair(seed)
    report = samerun.match(a, b, save_map=tmp_path / "map.toml")
    assert report, (steps, str(report))
    assert {entry["key"]: set(entry["sources"]) for entry in report.map} == sources
    assert samerun.match(a, b, map=tmp_path / "map.toml")

    rng = np.random.default_rng(seed)
    key = rng.choice(list(b))
    bits = b[key].reshape(-1).view(f"u{b[key].itemsize}")
    # Programs round a factor in different ways, so there the last place is free.
    bits[rng.integers(bits.size)] ^= 8 if "scale" in str(steps) else 1
    assert list(errors(samerun.match(a, b)).values()) == [{key}]


@pytest.mark.parametrize("seed", range(8))
def test_a_link_makes_the_tensor_from_arrays(seed):
    a, b, _, _ = random_pair(seed)
    links = find_map(samerun.open_checkpoint(a), samerun.open_checkpoint(b)).links
    for key, array in b.items():
        made = links[key].apply({source: a[source].astype("f4") for source in links[key].sources})
        np.testing.assert_allclose(made, array.astype("f4"), rtol=2**-7, atol=1e-6)
