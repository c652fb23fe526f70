"""What a checkpoint's headers say of its place in a run."""

import re
from dataclasses import dataclass, field

from samerun.core.boxes import Shape
from samerun.core.checkpoint import Checkpoint
from samerun.core.errors import DamageError, NotFoundError, UnsupportedError, UsageError
from samerun.formats import open_checkpoint
from samerun.storage import Location

# The ends of the keys under which trainers store their progress, most trusted first.
_STEP_KEYS = (
    *("global_step", "global_steps"),  # Lightning, the Trainer, DeepSpeed
    *("num_updates", "timestamp.batch"),  # fairseq, Composer
    *("iteration", "iter", "iter_num"),  # Megatron and detectron2, mmengine, nanoGPT
    *("step", "steps", "train_step", "num_steps", "completed_steps", "update", "updates"),
)
_EPOCH_KEYS = ("epoch", "current_epoch")
_NOT_PROGRESS = re.compile(r"(^|[._])(args|cfg|config|hyper_parameters|hparams|param_groups|state\.\d+)\.")
_OPTIMIZER = re.compile(r"(^|[._/])(optim|optimizers?|opt_state|exp_avg|momentum_buffer|param_groups)([._/]|$)")


@dataclass
class SaveContents:
    """Empty for a file that is gone, or whose headers make no sense."""

    shapes: dict[str, Shape] = field(default_factory=dict)
    """Each tensor's, by its key."""
    step: int | None = None
    epoch: int | None = None
    has_optimizer: bool = False
    has_flaws: bool = False

    def empty_keys(self) -> set[str]:
        return {key for key, shape in self.shapes.items() if 0 in shape}


def read_contents(location: Location) -> SaveContents:
    """Raises ReadError if a read fails."""
    try:
        checkpoint = open_checkpoint(location)
    except (DamageError, NotFoundError, UnsupportedError, UsageError):
        return SaveContents()
    shapes = {tensor.key: tensor.shape for tensor in checkpoint.tensors}
    keys = [*shapes, *(value.key for value in checkpoint.values)]
    counters = _counters(checkpoint)
    return SaveContents(
        shapes=shapes,
        step=_first_of(_STEP_KEYS, counters),
        epoch=_first_of(_EPOCH_KEYS, counters),
        has_optimizer=any(map(_OPTIMIZER.search, keys)),
        has_flaws=bool(checkpoint.flaws),
    )


def _counters(checkpoint: Checkpoint) -> dict[str, int]:
    """The whole numbers outside settings and optimizer state, by their keys in lower case."""
    counters = {value.key.lower(): value.value for value in checkpoint.values if type(value.value) is int}
    if not checkpoint.flaws:
        for tensor in checkpoint.tensors:
            is_scalar = tensor.shape == () and "int" in tensor.dtype.name
            if is_scalar and tensor.key in _STEP_KEYS + _EPOCH_KEYS:
                counters[tensor.key] = int(checkpoint.read(tensor.key))
    return {key: number for key, number in counters.items() if not _NOT_PROGRESS.search(key)}


def _first_of(endings: tuple[str, ...], counters: dict[str, int]) -> int | None:
    """The counter nearest to the root. Of several there, as in a history, the highest."""
    found = []
    for key, number in counters.items():
        for trust, ending in enumerate(endings):
            if f".{key}".endswith(f".{ending}"):
                found.append((key.count("."), trust, -number))
    return -min(found)[2] if found else None
