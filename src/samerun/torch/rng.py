"""All of a process's random state, saved and restored rank by rank.

Global generators go through their libraries' own functions, so that the probe sees the job save and restore them.
"""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from samerun.probe.torch import random_state
from samerun.roundtrip.ranks.shards import is_distributed


def get_rng_state(**generators: torch.Generator) -> dict[str, Any]:
    """The state of Python's, NumPy's, torch's and each GPU's generator, and of any named here, for every rank.

    With a process group this is a collective: call it on all ranks, and save the result on any of them.
    It holds only tensors and numbers, so `torch.load(weights_only=True)` reads it.
    """
    own = _capture(generators)
    states = [own]
    if is_distributed():
        states = [{}] * dist.get_world_size()
        dist.all_gather_object(states, own)
    return {f"rank{rank}": state for rank, state in enumerate(states)}


def set_rng_state(state: Mapping[str, Any], **generators: torch.Generator) -> None:
    """Give this rank its own part of what `get_rng_state` returned. Call it last, after `iter(loader)`."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if is_distributed() else (0, 1)
    if len(state) != size:
        raise ValueError(f"this random state was saved by {len(state)} ranks, and cannot be restored on {size}")
    own = state[f"rank{rank}"]
    missing = generators.keys() - own["generators"].keys()
    if missing:
        raise ValueError(f"this random state holds no generator named {', '.join(sorted(missing))}")
    python, numpy = own["python"], own["numpy"]
    random.setstate((python["version"], tuple(python["words"].tolist()), python["gauss"]))
    position, has_gauss, gauss = numpy["rest"]
    np.random.set_state(("MT19937", np.array(numpy["words"].tolist(), np.uint32), position, has_gauss, gauss))
    # `map_location` may have moved these to a GPU, where torch refuses them.
    torch.set_rng_state(own["torch"].cpu())
    if "cuda" in own and torch.cuda.is_available():
        # Until CUDA starts, torch only queues a restore, and later runs any earlier `manual_seed` after it.
        torch.cuda.init()
    for stream, index in random_state.cuda_streams().items():
        if stream in own:
            torch.cuda.set_rng_state(own[stream].cpu(), index)
    for name, generator in generators.items():
        random_state.write(generator, own["generators"][name].cpu())


def _capture(generators: Mapping[str, torch.Generator]) -> dict[str, Any]:
    version, words, gauss = random.getstate()
    legacy: Any = np.random.get_state()
    state = {
        "python": {"version": version, "words": torch.tensor(words, device="cpu"), "gauss": gauss},
        "numpy": {"words": torch.from_numpy(legacy[1].astype(np.int64)), "rest": list(legacy[2:])},
        "torch": torch.get_rng_state(),
        "generators": {name: random_state.read(generator) for name, generator in generators.items()},
    }
    for stream, index in random_state.cuda_streams().items():
        state[stream] = torch.cuda.get_rng_state(index)
    return state
