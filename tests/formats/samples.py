"""Small checkpoints from the writers that the tests can install."""

import argparse
import collections
import enum
import json
import pickle
import warnings
from pathlib import Path

import h5py
import numpy as np
import onnx
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard


class Phase(enum.Enum):
    WARM = 1
    DECAY = 2


Best = collections.namedtuple("Best", "step loss")


def weights():
    generator = torch.Generator().manual_seed(0)
    return {
        "embed": torch.randn(37, 13, generator=generator).bfloat16(),
        "up": torch.randn(23, 13, generator=generator),
        "count": torch.arange(5),
    }


def rich_state():
    base = weights()["up"]
    with warnings.catch_warnings(action="ignore"):
        special = {
            "quantized": torch.quantize_per_channel(base, torch.full((23,), 0.1), torch.arange(23), 0, torch.qint8),
            "coo": (base * (base > 1)).to_sparse(),
            "csr": (base * (base > 1)).to_sparse_csr(),
        }
    return {
        "model": collections.OrderedDict(weights()),
        "views": [
            base.t(),
            base[3:9:2, 1],
            torch.nn.Parameter(base[:2].clone()),
            torch.ones(2, dtype=torch.cfloat).conj(),
        ],
        "special": special,
        "numpy": {"long": np.arange(700, dtype="u4") * 9973, "short": np.eye(3).T, "scalar": np.float32(0.5)},
        "args": argparse.Namespace(lr=0.1, out=Path("runs/a"), phase=Phase.WARM, dtype=torch.bfloat16, tags={"b", "a"}),
        "best": Best(3, 0.25),
        1: None,
    }


def save_dcp(state, folder, **options):
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, sync_files=False, **options), no_dist=True)
    return folder


def write_samples(folder):
    """One of each format, by name."""
    arrays = {"kernel": weights()["up"].numpy(), "fortran": np.arange(12.0).reshape(3, 4).T}
    nested = {"model": weights(), "step": 3, "rng": (1, torch.arange(4))}
    torch.save(rich_state(), folder / "zip.pt")
    torch.save(rich_state(), folder / "protocol5.pt", pickle_protocol=5)
    torch.save(rich_state(), folder / "legacy.pt", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(weights(), folder / "one.safetensors")
    (folder / "plain.pkl").write_bytes(pickle.dumps({**arrays, **weights(), "long": np.arange(999.0)}))
    np.save(folder / "one.npy", arrays["kernel"])
    np.savez(folder / "stored.npz", **arrays)
    np.savez_compressed(folder / "deflated.npz", **arrays)
    save_dcp(nested, folder / "dcp")
    save_dcp(nested, folder / "dcp_zstd", _extensions=[ZStandard()])
    write_indexed(folder / "indexed")
    onnx.save(onnx_model(arrays), folder / "one.onnx")
    (folder / "external").mkdir()
    onnx.save(onnx_model(arrays), folder / "external" / "a.onnx", save_as_external_data=True, location="a.data")
    with h5py.File(folder / "one.h5", "w") as file:
        file["dense/kernel"] = arrays["kernel"]
        file.create_dataset("chunked", data=arrays["fortran"], chunks=(3, 2), compression="gzip", shuffle=True)
    return {name: folder / name for name in SAMPLES}


def onnx_model(arrays, alpha=0.1):
    initializers = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    nodes = [onnx.helper.make_node("LeakyRelu", ["x"], ["y"], alpha=alpha)]
    return onnx.helper.make_model(onnx.helper.make_graph(nodes, "graph", [], [], initializers))


def write_indexed(folder):
    folder.mkdir()
    names = {key: f"model-{i:05}-of-00003.safetensors" for i, key in enumerate(weights(), 1)}
    for key, tensor in weights().items():
        safetensors.torch.save_file({key: tensor}, folder / names[key])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": names}))
    (folder / "config.json").write_text('{"hidden_size": 13, "rope": {"theta": 1e4}}')
    (folder / "hparams.yaml").write_text(
        "lr: 0.1\nbetas: !!python/tuple [0.9, 0.95]\nbase: &a {x: 1}\nmore: {<<: *a}\n"
    )
    return folder


SAMPLES = [
    *("zip.pt", "protocol5.pt", "legacy.pt", "one.safetensors", "plain.pkl", "one.npy", "stored.npz", "deflated.npz"),
    *("dcp", "dcp_zstd", "indexed", "one.onnx", "external", "one.h5"),
]
