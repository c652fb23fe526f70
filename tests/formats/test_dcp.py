"""DCP folders from PyTorch's own writer, with the ranks played one after another."""

import dataclasses
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as dcp_metadata
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from samerun import open_checkpoint
from samerun.formats.guards import check_guard, entry_guards
from tests.formats.samples import save_dcp, weights
from tests.formats.support import description, faults_of, only_fault, refusal, values_of

WHOLE = torch.arange(60.0).reshape(6, 10)
GRID = [[((0, 0), (3, 4)), ((3, 4), (3, 6))], [((0, 4), (3, 6)), ((6, 0), (0, 10))], [((3, 0), (3, 4))]]


class Chunks(dcp.DefaultSavePlanner):
    def __init__(self, whole):
        super().__init__()
        self.whole = whole

    def resolve_data(self, item):
        chunk = item.tensor_data.chunk
        return self.whole[tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))]


def save_chunks(folder, ranks, whole=WHOLE, *, writer=dcp.FileSystemWriter, collectives=True, **options):
    """Each rank is a list of (offsets, sizes) of the tensor `w`."""
    properties = dcp_metadata.TensorProperties(dtype=whole.dtype)
    writers = [writer(str(folder), **options) for _ in ranks]
    chunks = [[dcp_metadata.ChunkStorageMetadata(*map(torch.Size, box)) for box in boxes] for boxes in ranks]
    plans = []
    for rank, (each, own) in enumerate(zip(writers, chunks, strict=True)):
        each.sync_files = False
        each.set_up_storage_writer(rank == 0, rank=rank, use_collectives=collectives)
        data = [TensorWriteData(chunk, properties, whole.shape) for chunk in own]
        items = [
            WriteItem(dcp_metadata.MetadataIndex("w", d.chunk.offsets), WriteItemType.SHARD, tensor_data=d)
            for d in data
        ]
        plans.append(each.prepare_local_plan(SavePlan(items)))
    plans = writers[0].prepare_global_plan(plans)
    results = [each.write_data(plan, Chunks(whole)).wait() for each, plan in zip(writers, plans, strict=True)]
    finishers = (
        [(0, [chunk for own in chunks for chunk in own], results)]
        if collectives
        else [(r, chunks[r], [results[r]]) for r in range(len(ranks))]
    )
    for rank, listed, written in finishers:
        metadata = dcp_metadata.Metadata({"w": dcp_metadata.TensorStorageMetadata(properties, whole.shape, listed)})
        writers[rank].finish(metadata, written)
    return folder


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def edit_places(folder, **fields):
    def change(metadata):
        metadata.storage_data = {k: dataclasses.replace(v, **fields) for k, v in metadata.storage_data.items()}

    edit_metadata(folder, change)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"collectives": False},
        {"_extensions": [ZStandard()]},
        {"single_file_per_rank": False},
    ],
)
def test_uneven_and_empty_chunks(tmp_path, options):
    assert description(save_chunks(tmp_path, GRID, **options)) == description({"w": WHOLE})


@pytest.mark.parametrize("extensions", [[], [ZStandard()]])
def test_large_chunks_by_columns(tmp_path, extensions):
    whole = torch.arange(400 * 600.0).reshape(400, 600)
    folder = save_chunks(tmp_path, [[((0, 0), (400, 250))], [((0, 250), (400, 350))]], whole, _extensions=extensions)
    checkpoint = open_checkpoint(folder)
    np.testing.assert_array_equal(checkpoint.read("w"), whole)
    for guard in checkpoint.guards:
        assert all(check_guard(checkpoint.source, one) == (True, []) for one in entry_guards(checkpoint.source, guard))


def test_nested_values_and_tensors_inside_them(tmp_path):
    state = {
        "a": {"b.c": [torch.ones(2), {"d": 1}], "rng": (3, torch.arange(4)), "array": np.arange(900.0)},
        "t": torch.ones(3, 2).t(),
    }
    for name, extensions in (("plain", []), ("zstd", [ZStandard()])):
        assert description(save_dcp(state, tmp_path / name, _extensions=extensions)) == description(state)


def test_opening_reads_no_chunk(tmp_path):
    save_chunks(tmp_path, GRID)
    for file in tmp_path.glob("*.distcp"):
        file.write_bytes(bytes(file.stat().st_size))
    assert not faults_of(tmp_path)
    refusal(tmp_path, "the item at byte 0 is damaged")


def test_a_gap_is_never_filled_in(tmp_path):
    refusal(save_chunks(tmp_path, GRID[:2]), r"no piece holds w\[3:6, 0:4\]")


def test_replicas_must_agree(tmp_path):
    replicas = [[((0, 0), (6, 10))]] * 2
    same, other = (save_chunks(tmp_path / str(n), replicas, WHOLE + n, collectives=False) for n in (0, 1))
    assert description(same) == description({"w": WHOLE})
    (same / "__1_0.distcp").write_bytes((other / "__1_0.distcp").read_bytes())
    refusal(same, "replicas disagree")


@pytest.mark.parametrize("steps", [(3, 3), (3, 4)])
def test_replicated_values_must_agree(tmp_path, steps):
    for rank, step in enumerate(steps):
        folder = save_dcp({"step": step}, tmp_path / f"from{rank}")
        edit_places(folder, relative_path=f"__{rank}_0.distcp")
        (folder / ".metadata").rename(tmp_path / f"__{rank}.metadata")
        (folder / "__0_0.distcp").rename(tmp_path / f"__{rank}_0.distcp")
    assert values_of(tmp_path) == {"step": 3}
    assert ["replicas disagree" in str(fault) for fault in faults_of(tmp_path)] == [True] * (steps[1] - 3)


def test_signs_of_an_unfinished_save(tmp_path):
    folder = save_chunks(tmp_path / "a", GRID)
    (folder / ".metadata.tmp").write_bytes(b"")
    only_fault(folder, "incomplete", ".metadata.tmp was never renamed")
    (folder / ".metadata.tmp").unlink()
    (folder / ".metadata").unlink()
    only_fault(folder, "incomplete", ".metadata, which DCP writes last")
    folder = save_chunks(tmp_path / "b", GRID, collectives=False)
    (folder / "__2.metadata").unlink()
    only_fault(folder, "incomplete", "__2.metadata is missing")


def test_old_metadata_beside_new_data(tmp_path):
    old, new = (
        save_dcp({"a": torch.ones(2)}, tmp_path / "old"),
        save_dcp({"a": torch.ones(2), "b": torch.ones(9)}, tmp_path / "new"),
    )
    data = old / "__0_0.distcp"
    data.write_bytes(data.read_bytes() + bytes(100))
    assert not faults_of(old)
    data.write_bytes((new / data.name).read_bytes())
    only_fault(old, "incomplete", "from another save")


def test_a_chunk_that_is_not_what_the_metadata_says(tmp_path):
    save_chunks(tmp_path, GRID)
    edit_metadata(
        tmp_path, lambda metadata: setattr(metadata.state_dict_metadata["w"].properties, "dtype", torch.int32)
    )
    refusal(tmp_path, r"holds float32\[3, 4\], and the metadata says int32")


def test_a_stale_data_file_is_listed(tmp_path):
    save_dcp(weights(), tmp_path)
    (tmp_path / "__7_0.distcp").write_bytes(b"from a larger world size")
    assert list(open_checkpoint(tmp_path).unread) == ["__7_0.distcp"]


@pytest.mark.parametrize("path", ["../secret", "/etc/passwd", "a/../../secret", "s3://bucket/key"])
def test_a_path_outside_is_refused(tmp_path, path):
    edit_places(save_dcp(weights(), tmp_path), relative_path=path)
    refusal(tmp_path, "outside the checkpoint")


def test_an_unknown_extension_is_refused_by_name(tmp_path):
    edit_places(save_dcp(weights(), tmp_path), transform_descriptors=["stream.rot13/1"])
    refusal(tmp_path, "stream.rot13/1")


def test_one_file_of_a_folder_is_refused(tmp_path):
    assert "folder" in refusal(save_dcp(weights(), tmp_path) / "__0_0.distcp", "cannot be read alone").fix


def test_hugging_face_pieces(tmp_path):
    ranks = [[((0, 0), (2, 10))], [((2, 0), (3, 10))], [((5, 0), (1, 10))]]
    save_chunks(tmp_path, ranks, writer=dcp.HuggingFaceStorageWriter, save_distributed=True)
    assert description(tmp_path) == description({"w": WHOLE})
    [middle] = tmp_path.glob("shard-00002-*")
    assert safetensors.torch.load_file(middle)["w"].shape == (3, 10)
    middle.unlink()
    only_fault(tmp_path, "incomplete", "shard-00002")


@pytest.mark.parametrize("place", [b"FloatStorage", b"PK\x05\x06", b"archive/data/0PK"])
def test_an_item_like_one_read_before_is_still_checked(tmp_path, place):
    assert description(save_chunks(tmp_path, GRID))
    file = tmp_path / "__2_0.distcp"
    file.write_bytes(file.read_bytes().replace(place, b"Q" + place[1:]))
    refusal(tmp_path, "the item at byte 0 is damaged")


def test_a_guard_names_the_value_that_it_holds(tmp_path):
    save_dcp({"w": WHOLE, "meta": {"step": 3}}, tmp_path / "a")
    save_dcp({"w": WHOLE}, tmp_path / "b")
    assert [guard.key for guard in open_checkpoint(tmp_path).guards if guard.key] == [("a", "meta", "step")]
