"""Orbax's storage, from Orbax itself in tests/data and from TensorStore here."""

import json
import sys

import numpy as np
import pytest
import tensorstore

from samerun import open_checkpoint
from tests.formats.support import copy_of, description, faults_of, only_fault, path_of, refusal, values_of

ARRAY = np.arange(1, 7 * 50 + 1, dtype="f4").reshape(7, 50)
BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
SHARDED = {"name": "sharding_indexed", "configuration": {"chunk_shape": [2, 10], "codecs": [BYTES, {"name": "zstd"}]}}
GRID = {"name": "regular", "configuration": {"chunk_shape": [4, 20]}}
LAYOUTS = {
    "zarr2": ("zarr", {"chunks": [4, 20], "compressor": {"id": "zstd"}}),
    "zarr2 fortran": ("zarr", {"chunks": [4, 20], "compressor": None, "order": "F", "dimension_separator": "/"}),
    "zarr3": ("zarr3", {"chunk_grid": GRID, "codecs": [{"name": "bytes", "configuration": {"endian": "big"}}]}),
    "zarr3 sharded": ("zarr3", {"chunk_grid": GRID, "codecs": [SHARDED]}),
}


def save_tree(folder, arrays, layout, ocdbt=None, **metadata):
    base = f"file://{folder}/"
    context = tensorstore.Context({"file_io_sync": False})
    for name, array in arrays.items():
        store = base + name if ocdbt is None else {"driver": "ocdbt", "base": base, "path": name, "config": ocdbt}
        spec = {"driver": LAYOUTS[layout][0], "kvstore": store, "metadata": LAYOUTS[layout][1]}
        stored = tensorstore.open(spec, create=True, shape=array.shape, dtype=array.dtype, context=context).result()
        stored.write(array).result()
    leaves = {
        name: {"key_metadata": [{"key": name, "key_type": 2}], "value_metadata": {"value_type": "jax.Array"}}
        for name in arrays
    }
    (folder / "_METADATA").write_text(json.dumps({"tree_metadata": leaves, "use_ocdbt": ocdbt is not None, **metadata}))
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("ocdbt", [None, {}, {"max_decoded_node_bytes": 200, "max_inline_value_bytes": 10}])
def test_chunks_that_do_not_divide_the_array_and_deep_trees(tmp_path, layout, ocdbt):
    arrays = {f"layer{i}": ARRAY + i for i in range(3)}
    checkpoint = open_checkpoint(save_tree(tmp_path, arrays, layout, ocdbt))
    assert (description(checkpoint), checkpoint.flaws) == (description(arrays), [])
    assert not ocdbt or len(checkpoint.guards) > 5


@pytest.mark.parametrize("ocdbt", [None, {}])
def test_an_absent_chunk_is_zeros_only_where_the_writer_left_zeros_out(tmp_path, ocdbt):
    arrays = {"w": ARRAY * (np.arange(50) >= 30).astype("f4")}
    assert description(save_tree(tmp_path / "old", arrays, "zarr3 sharded", ocdbt)) == description(arrays)
    save_tree(tmp_path / "new", arrays, "zarr3 sharded", ocdbt, store_array_data_equal_to_fill_value=True)
    only_fault(tmp_path / "new", "missing", "the chunk w/c/0/0 is missing")
    refusal(tmp_path / "new", "no piece holds w")


@pytest.mark.parametrize(
    ("case", "lost", "kind", "words"),
    [
        ("orbax_zarr2_sharded", "params.Dense_0.kernel/1.0", "missing", "the chunk params.Dense_0.kernel/1.0"),
        ("orbax_zarr2_sharded", "step/.zarray", "missing", "the array step"),
        ("orbax_leaves", "manifest.ocdbt", "incomplete", "manifest.ocdbt"),
        ("orbax_leaves", "_METADATA", "missing", "_METADATA"),
        ("orbax_leaves", "_strings.json", "missing", "it lacks name"),
        ("orbax_leaves", "d/*", "missing", "state/d/"),
        ("orbax_manager", "extra/*", "missing", "extra"),
    ],
)
def test_a_lost_file_is_named(tmp_path, case, lost, kind, words):
    folder = copy_of(case, tmp_path)
    for file in folder.glob(lost):
        file.unlink()
    only_fault(folder, kind, words)


@pytest.mark.parametrize("name", ["state/_sharding", "state/array_metadatas/process_0"])
def test_bookkeeping_that_stops_a_restore_is_damage(tmp_path, name):
    folder = copy_of("orbax_manager", tmp_path)
    (folder / name).write_bytes((folder / name).read_bytes()[:50])
    only_fault(folder, "corrupt", name)
    (folder / name).unlink()
    assert not faults_of(folder)


def test_a_key_that_starts_with_a_dot(tmp_path):
    assert description(save_tree(tmp_path, {".w": ARRAY}, "zarr2")) == description({".w": ARRAY})


def test_a_json_item_of_the_v1_interface(tmp_path):
    folder = copy_of("orbax_manager", tmp_path)
    step = json.loads((folder / "_CHECKPOINT_METADATA").read_text())
    step["item_handlers"]["extra"] = "orbax.checkpoint.experimental.v1._src.handlers.json_handler.MetricsHandler"
    (folder / "_CHECKPOINT_METADATA").write_text(json.dumps(step))
    (folder / "extra" / "metadata").rename(folder / "extra" / "metrics")
    assert values_of(folder)["extra.step"] == 10


def test_a_step_that_was_not_committed(tmp_path):
    folder = copy_of("orbax_manager", tmp_path)
    (folder / "commit_success.txt").unlink()
    assert not faults_of(folder)
    step = json.loads((folder / "_CHECKPOINT_METADATA").read_text())
    (folder / "_CHECKPOINT_METADATA").write_text(json.dumps(step | {"commit_timestamp_nsecs": None}))
    only_fault(folder, "incomplete", "no commit time")


def test_a_managers_root_holds_each_step():
    assert values_of(path_of("orbax_manager").parent).items() >= {"9.extra.step": 9, "10.extra.step": 10}.items()


def test_a_damaged_node_or_shard_index(tmp_path):
    tree, files = copy_of("orbax_leaves", tmp_path), save_tree(tmp_path / "files", {"w": ARRAY}, "zarr3 sharded")
    for file in (*tree.glob("d/*"), files / "w/c/0/0"):
        data = bytearray(file.read_bytes())
        data[-9] ^= 1
        file.write_bytes(data)
    only_fault(tree, "corrupt", "OCDBT btreenode is damaged")
    only_fault(files, "corrupt", "does not match its CRC-32C")


def test_without_tensorstore_the_fix_is_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    assert ".[orbax]" in refusal(path_of("orbax_leaves"), "needs the 'orbax' extra").fix
    assert open_checkpoint(path_of("orbax_zarr2_sharded")).tensors
