"""HDF5 and .keras files, against h5py and Keras."""

import os
import subprocess
import sys

import h5py
import numpy as np
import pytest

import samerun
from samerun import open_checkpoint
from samerun.formats import hdf5
from tests.formats.support import only_fault, refusal, values_of
from tests.support import causes

ARRAY = np.random.default_rng(0).normal(size=(37, 13)).astype("f4")
STORAGES = {
    "plain": {},
    "big_endian": {"dtype": ">f4"},
    "chunked": {"chunks": (8, 5)},
    "gzip": {"chunks": (8, 5), "compression": "gzip"},
    "shuffled": {"chunks": (8, 5), "compression": "gzip", "shuffle": True, "dtype": ">f4"},
    "lzf": {"compression": "lzf"},
    "checksummed": {"fletcher32": True},
}


@pytest.mark.parametrize("version", ["earliest", "latest"])
def test_every_kind_of_storage(tmp_path, version):
    with h5py.File(tmp_path / "a.h5", "w", libver=version) as file:
        for name, options in STORAGES.items():
            file.create_dataset(f"model/{name}", data=ARRAY, **options)
        file["model/tied"] = file["model/plain"]
        file.create_dataset("part", (4,), "i8", chunks=(2,), fillvalue=7)[:2] = 1
        file["flags"], file["step"], file["note"] = np.array([True, False]), 5, "text"
        file["latest"], file["model/root"] = h5py.SoftLink("/model"), file["/"]
        file["model"].attrs["epoch"] = 3
    checkpoint = open_checkpoint(tmp_path / "a.h5")
    for name in [*STORAGES, "tied"]:
        assert np.array_equal(checkpoint.read(f"model.{name}"), ARRAY), name
    assert [checkpoint.read(key).tolist() for key in ("part", "flags", "step")] == [[1, 1, 7, 7], [True, False], 5]
    assert {key: str(value) for key, value in values_of(checkpoint).items()} == {
        "model.epoch": "3",
        "note": "text",
        "latest": "<a link to /model>",
        "model.root": "<the object 2 levels up>",
    }


def test_a_save_that_was_stopped_after_a_flush(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["first"] = ARRAY
        file.flush()
        file["second"] = np.ones(100_000)
        (tmp_path / "stopped.h5").write_bytes((tmp_path / "a.h5").read_bytes())
    only_fault(tmp_path / "stopped.h5", "incomplete", "did not finish")
    assert samerun.verify(tmp_path / "a.h5", quick=True)


def test_data_in_other_files_is_refused(tmp_path):
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["weight"] = h5py.ExternalLink("other.h5", "/weight")
    with h5py.File(tmp_path / "raw.h5", "w") as file:
        file.create_dataset("weight", (4,), "u1", external=[(str(tmp_path / "link.h5"), 0, 4)])
    refusal(tmp_path / "link.h5", "another file")
    refusal(tmp_path / "raw.h5", "other files")


def test_a_small_file_that_claims_a_great_deal(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("weight", (1 << 40,), "f4", chunks=(1024,))
    refusal(tmp_path / "a.h5", "limit of 100 MB")


def test_a_crash_of_libhdf5_is_a_refusal(tmp_path, monkeypatch):
    h5py.File(tmp_path / "a.h5", "w").close()
    (tmp_path / "crash.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGKILL)")
    monkeypatch.setattr(hdf5, "_LISTER", str(tmp_path / "crash.py"))
    refusal(tmp_path / "a.h5", "died of SIGKILL")


def test_without_h5py_the_rest_of_a_folder_is_read(tmp_path, monkeypatch):
    h5py.File(tmp_path / "tf_model.h5", "w").close()
    np.save(tmp_path / "weights.npy", ARRAY)
    monkeypatch.setattr(hdf5, "find_spec", lambda name: None)
    assert "'hdf5' extra" in open_checkpoint(tmp_path).unread["tf_model.h5"]


KERAS = """
import keras, numpy as np
for name, factor in (("a", 1), ("twin", 1), ("b", 2)):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), keras.layers.Dense(2, dtype="bfloat16")])
    model.layers[0].kernel.assign(model.layers[0].kernel * factor)
    model.save(f"{name}.keras"), model.save_weights(f"{name}.weights.h5"), model.save(f"{name}.h5")
    np.save(f"{name}.npy", np.asarray(model.layers[1].kernel, "f4"))
"""


@pytest.mark.slow
def test_what_keras_writes(tmp_path):
    subprocess.run([sys.executable, "-c", KERAS], cwd=tmp_path, env=os.environ | {"KERAS_BACKEND": "jax"}, check=True)
    kernel = open_checkpoint(tmp_path / "a.keras").read("layers.dense_1.vars.0")
    assert np.array_equal(kernel, np.load(tmp_path / "a.npy"))
    assert samerun.diff(tmp_path / "a.weights.h5", tmp_path / "twin.weights.h5")
    assert samerun.diff(tmp_path / "a.keras", tmp_path / "twin.weights.h5", tensors_only=True)
    assert causes(samerun.diff(tmp_path / "a.keras", tmp_path / "b.keras", tensors_only=True)) == ["scaled"]
    assert samerun.verify(tmp_path / "a.keras")
    assert len(open_checkpoint(tmp_path / "a.h5").tensors) == 4
