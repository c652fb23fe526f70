"""Writing a DCP checkpoint of any layout from one process, with PyTorch's own writer."""

import itertools

import torch
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType


class _Slices:
    def __init__(self, state):
        self.state = state

    def resolve_data(self, item):
        chunk = item.tensor_data.chunk
        box = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
        return self.state[item.index.fqn][box].clone(memory_format=torch.contiguous_format)


def evenly(axis, ranks):
    """Cuts that split this axis, or the last one of a tensor with fewer, among the ranks."""

    def cuts(key, shape):
        split = min(axis, len(shape) - 1)
        return [[size * i // ranks for i in range(1, ranks)] if a == split else [] for a, size in enumerate(shape)]

    return cuts


def save_sharded(state, path, cuts):
    """`cuts(key, shape)` gives the places to cut each axis. A tensor's nth piece goes to rank n."""
    plans = {}
    for key, tensor in state.items():
        edges = [sorted({0, *inner, size}) for inner, size in zip(cuts(key, tensor.shape), tensor.shape, strict=True)]
        for rank, box in enumerate(itertools.product(*map(itertools.pairwise, edges))):
            chunk = ChunkStorageMetadata(torch.Size(low for low, _ in box), torch.Size(hi - low for low, hi in box))
            data = TensorWriteData(chunk, TensorProperties.create_from_tensor(tensor), tensor.shape)
            item = WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data)
            plans.setdefault(rank, []).append(item)
    writer = FileSystemWriter(path, sync_files=False)
    writer.set_up_storage_writer(True)
    local = [writer.prepare_local_plan(SavePlan(items)) for items in plans.values()]
    merged, metadata = create_default_global_save_plan(local)
    results = [writer.write_data(plan, _Slices(state)).wait() for plan in writer.prepare_global_plan(merged)]
    writer.finish(metadata, results)
    return path
