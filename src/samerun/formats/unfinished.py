"""Signs of an unfinished save in folders that are only a few ordinary files."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

from samerun.core.errors import DamageError
from samerun.formats.base.files import Folder
from samerun.formats.registry import is_part_name

# The names under which Orbax, OLMo and the Trainer write a folder before they rename it.
_TEMPORARY_NAME = re.compile(r".*\.orbax-checkpoint-tmp(-\d+)?|(step\d+.*|latest.*)-tmp|tmp-checkpoint-\d+")
_TEMPORARY_SUFFIX = re.compile(r"\.(tmp|temp|part|partial|incomplete)([-_.]?[0-9a-f]+)?$")
_RANK_FILES = (r"(rng_state_)(\d{1,6})(\.pth)", r"(random_states_)(\d{1,6})(\.pkl)")
_MOST_LISTED = 100
_WEIGHTS = r".*model.*\.(safetensors|bin)(\.index\.json)?"
_TRAINER_STATE = {"optimizer.pt": r".*optimizer.*", "scheduler.pt": r"scheduler.*", "rng_state.pth": r"rng_state.*"}
_ACCELERATE_STATE = r"(optimizer|scheduler|sampler)(_\d+)?\.bin|(random_states|custom_checkpoint)_\d+\.pkl|scaler\.pt"


def final_name(name: str) -> str:
    """The name without a temporary suffix: `model.pt` for `model.pt.tmp` or `model.pt.tmp.123`."""
    return _TEMPORARY_SUFFIX.sub("", name)


def missing_ranks(ranks: set[int]) -> list[int]:
    """The first ranks that must exist beside these, and do not.

    A node's own disk holds only that node's ranks, such as 8 to 15, so the lowest need not be 0.
    """
    if not ranks:
        return []
    first, last = min(ranks), max(ranks)
    if first % (last - first + 1):
        first = 0
    absent = (rank for rank in range(first, last) if rank not in ranks)
    return list(itertools.islice(absent, _MOST_LISTED))


def signs(folder: Folder) -> Iterator[DamageError]:
    if _TEMPORARY_NAME.fullmatch(folder.name):
        yield folder.unfinished("the folder still has its temporary name")
    for name in folder.files:
        final = final_name(name)
        if final not in folder.files and is_part_name(final) and not name.startswith("."):
            yield folder.unfinished(f"{name} was never renamed")
    yield from _rank_gaps(folder)
    yield from _stated_world(folder)
    yield from _trainer(folder)
    yield from _accelerate(folder)
    yield from _olmo_unsharded(folder)


def _rank_gaps(folder: Folder) -> Iterator[DamageError]:
    """Each rank of the Trainer and of accelerate writes its own random state."""
    for pattern in _RANK_FILES:
        matches = folder.matching(pattern)
        for rank in missing_ranks({int(match[2]) for match in matches}):
            prefix, _, suffix = matches[0].groups()
            yield folder.missing(f"{prefix}{rank}{suffix}")


def _stated_world(folder: Folder) -> Iterator[DamageError]:
    """verl, among others, puts the world size in each rank's name: `model_world_size_8_rank_0.pt`."""
    ranks = defaultdict(set)
    for match in folder.matching(r"(.*world_size_(\d{1,6})_rank_)(\d{1,6})(\.pt)"):
        ranks[match[1], int(match[2]), match[4]].add(int(match[3]))
    for (prefix, world, suffix), present in ranks.items():
        absent = (rank for rank in range(world) if rank not in present)
        for rank in itertools.islice(absent, _MOST_LISTED):
            yield folder.missing(f"{prefix}{rank}{suffix}")


def _trainer(folder: Folder) -> Iterator[DamageError]:
    """`save_model` also writes training_args.bin, so that alone does not make a folder a checkpoint."""
    files, numbered = folder.files, re.fullmatch(r"checkpoint-\d+", folder.name)
    if "trainer_state.json" not in files:
        if "training_args.bin" in files and (numbered or folder.matching(r"(optimizer|scheduler)\.pt|rng_state.*")):
            yield folder.unfinished("trainer_state.json, which the Trainer writes last, is missing")
        elif numbered and files.keys() <= {"config.json", "generation_config.json"} and files and not folder.folders:
            yield folder.unfinished("there is a configuration and no weights")
    elif "training_args.bin" in files and not folder.folders:  # DeepSpeed and FSDP keep their state in subfolders.
        if (numbered or "scheduler.pt" in files) and not folder.matching(_WEIGHTS):
            yield folder.missing("model.safetensors")
        if folder.matching(r"(optimizer|scheduler)\.pt"):
            for name, pattern in _TRAINER_STATE.items():
                if not folder.matching(pattern):
                    yield folder.missing(name)


def _accelerate(folder: Folder) -> Iterator[DamageError]:
    """`save_state` has no marker, but writes each rank's random states after the optimizer and the scheduler."""
    ranks = {int(match[1]) for match in folder.matching(r"random_states_(\d{1,6})\.pkl")}
    if not ranks and "optimizer.bin" in folder.files and "trainer_state.json" not in folder.files:
        if "training_args.bin" not in folder.files and folder.matching(r"model\.safetensors|pytorch_model\.bin"):
            yield folder.unfinished("random_states_0.pkl, which accelerate writes after the optimizer, is missing")
    elif 0 in ranks:
        # A hook or a plugin may keep the weights in a subfolder, or under any name.
        nothing_else = not folder.folders and len(folder.matching(_ACCELERATE_STATE)) == len(folder.files)
        if nothing_else and "optimizer.bin" in folder.files:
            yield folder.missing("model.safetensors")


def _olmo_unsharded(folder: Folder) -> Iterator[DamageError]:
    """An export has the weights and the configuration alone."""
    if re.fullmatch(r"(step\d+|latest)-unsharded", folder.name) and folder.matching(r"(optim|train)\.(pt|safetensors)"):
        for name in ("model.pt", "optim.pt", "train.pt", "config.yaml"):
            if folder.files.keys().isdisjoint((name, name.replace(".pt", ".safetensors"))):
                yield folder.missing(name)
