"""What DCP's HuggingFaceStorageWriter leaves before consolidation: safetensors files that hold pieces of tensors."""

from collections.abc import Iterator

from samerun.core.checkpoint import Tensor
from samerun.formats.base.files import Folder
from samerun.formats.base.part import Part
from samerun.formats.registry import describe_parts

_SHARD = r"shard-(\d{1,6})-model-\d+-of-\d+\.safetensors"


def claim(folder: Folder) -> Iterator[Part]:
    matches = folder.matching(_SHARD)
    part = Part("dcp (safetensors)", ("model",))
    tensors: dict[str, Tensor] = {}
    for _, file, shard in describe_parts(part, {match[0]: folder.take(match[0]) for match in matches}):
        part.flaws += shard.flaws
        with part.surviving():
            for tensor in shard.tensors:
                whole = tensors.setdefault(tensor.key, Tensor(tensor.path, tensor.dtype, (0,) * len(tensor.shape), []))
                if (whole.dtype, len(whole.shape)) != (tensor.dtype, len(tensor.shape)):
                    raise file.damaged(f"its piece of {tensor.key} has another dtype or rank than the other ranks'")
                # No file holds the whole shape: it is the least that holds every piece.
                whole.shape = tuple(map(max, whole.shape, tensor.shape))
                whole.pieces += tensor.pieces  # type: ignore[operator]
    ranks = {int(match[1]) for match in matches}
    absent = next((rank for rank in range(1, max(ranks)) if rank not in ranks), None)
    # A rank with nothing to write leaves no file, so this is a flaw only where it leaves a gap.
    if absent and any(tensor.gaps() for tensor in tensors.values()):
        part.flaws.append(folder.unfinished(f"there is no shard-{absent:05}-* file"))
    part.tensors = list(tensors.values())
    yield part
