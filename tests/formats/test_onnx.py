"""ONNX models, against the onnx package."""

import gzip

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file

import samerun
from samerun import open_checkpoint
from tests.formats.samples import onnx_model
from tests.formats.support import only_fault, raw, refusal, values_of
from tests.remote.fixtures import prefix, web  # noqa: F401
from tests.remote.servers import upload
from tests.support import causes

WEIGHTS = {name: np.random.default_rng(seed).normal(size=(40, 30)).astype("f4") for seed, name in enumerate("ab")}
TYPES = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?", "c8", "c16", ml_dtypes.bfloat16]


def saved(path, model, **options):
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, **options)
    return path


def external(path, weights=WEIGHTS, **options):
    options = {"location": "model.onnx_data", "size_threshold": 0} | options
    return saved(path, onnx_model(weights), save_as_external_data=True, **options)


@pytest.mark.parametrize("typed", [False, True])
def test_every_type_in_raw_and_typed_fields(tmp_path, typed):
    arrays = {str(np.dtype(kind)): (np.arange(-6, 6).reshape(3, 4) * 37).astype(kind) for kind in TYPES}
    arrays |= {"scalar": np.array(3, "i8"), "empty": np.zeros((0, 2), "f4")}
    model = onnx_model({})
    for name, array in arrays.items():
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = helper.make_tensor(name, kind, array.shape, array) if typed else numpy_helper.from_array(array, name)
        model.graph.initializer.append(tensor)
    checkpoint = open_checkpoint(saved(tmp_path / "a.onnx", model))
    found = {tensor.key: (tensor.dtype.name, tensor.shape, raw(checkpoint, tensor)) for tensor in checkpoint.tensors}
    assert found == {name: (str(array.dtype), array.shape, array.tobytes()) for name, array in arrays.items()}


def test_packed_and_string_tensors(tmp_path):
    model = onnx_model({"small": np.array([[1, -2, 3]], ml_dtypes.int4)})
    model.graph.initializer.append(helper.make_tensor("words", TensorProto.STRING, [1], [b"cat"]))
    checkpoint = open_checkpoint(saved(tmp_path / "a.onnx", model))
    assert raw(checkpoint, checkpoint.tensors[0]) == b"\xe1\x03"
    assert values_of(checkpoint).items() >= {"small.shape.1": 3, "words.0": "cat"}.items()


def test_constants_in_nodes_and_subgraphs(tmp_path):
    def branch(name):
        node = helper.make_node("Constant", [], ["inner"], value=numpy_helper.from_array(WEIGHTS[name]))
        return helper.make_graph([node], name, [], [])

    model = onnx_model({})
    model.graph.node.append(helper.make_node("If", ["c"], ["out"], else_branch=branch("a"), then_branch=branch("b")))
    checkpoint = open_checkpoint(saved(tmp_path / "a.onnx", model))
    assert np.array_equal(checkpoint.read("inner"), WEIGHTS["a"])
    assert np.array_equal(checkpoint.read("out.then_branch.inner"), WEIGHTS["b"])


def test_the_graph_is_compared_where_both_sides_have_one(tmp_path):
    a = saved(tmp_path / "a.onnx", onnx_model(WEIGHTS))
    save_file(WEIGHTS, tmp_path / "a.safetensors")
    assert samerun.diff(a, tmp_path / "a.safetensors")
    assert samerun.diff(a, saved(tmp_path / "twin.onnx", onnx_model(WEIGHTS)))
    assert causes(samerun.diff(a, saved(tmp_path / "b.onnx", onnx_model(WEIGHTS, alpha=0.2)))) == ["value"]


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data(tmp_path, one_file, web, prefix):  # noqa: F811
    inline = saved(tmp_path / "inline.onnx", onnx_model(WEIGHTS))
    model = external(tmp_path / "good" / "model.onnx", all_tensors_to_one_file=one_file)
    faulty = external(tmp_path / "bad" / "model.onnx", {**WEIGHTS, "b": 2 * WEIGHTS["b"]})
    for side in (model, model.parent, upload(web, model.parent, prefix) + "/model.onnx"):
        assert samerun.diff(inline, side)
        assert causes(samerun.diff(side, faulty)) == ["scaled"]


def test_external_data_that_is_cut_or_missing(tmp_path):
    model = external(tmp_path / "model.onnx")
    assert samerun.verify(tmp_path, quick=True)
    assert samerun.verify(model, quick=True).verdict == "inconclusive"
    data = tmp_path / "model.onnx_data"
    data.write_bytes(data.read_bytes()[:-1])
    for path in (model, tmp_path):
        assert only_fault(path, "truncated", "cut short").file == str(data)
    data.unlink()
    for path in (model, tmp_path):
        assert only_fault(path, "missing", "missing").file == str(data)


def test_a_compressed_model_is_not_read_with_the_data_beside_it(tmp_path):
    model = external(tmp_path / "model.onnx")
    (tmp_path / "model.onnx.gz").write_bytes(gzip.compress(model.read_bytes()))
    refusal(tmp_path / "model.onnx.gz", "its tensors lie in")


def test_external_data_outside_the_folder_is_refused(tmp_path):
    model = onnx.load(external(tmp_path / "model.onnx"), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../model.onnx_data"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "model.onnx").write_bytes(model.SerializeToString())
    refusal(tmp_path / "inner", "outside the checkpoint")
    refusal(tmp_path / "inner" / "model.onnx", "outside the checkpoint")


def test_an_export_beside_the_weights_changes_none_of_their_keys(tmp_path):
    save_file(WEIGHTS, tmp_path / "model.safetensors")
    saved(tmp_path / "onnx" / "model.onnx", onnx_model(WEIGHTS))
    assert sorted(tensor.key for tensor in open_checkpoint(tmp_path).tensors) == ["a", "b", "onnx.a", "onnx.b"]
