"""Real frameworks' files against what their own loaders say is in them."""

import pytest

import samerun
from samerun.core.checkpoint import join_key
from tests.formats.support import TRUTHS, path_of, tensors_of, truth_of

GROUPS = {}
for case in TRUTHS:
    GROUPS.setdefault(truth_of(case).get("same_as"), []).append(case)
PAIRS = [(group[0], other) for name, group in GROUPS.items() if name for other in group[1:]]


def key_of(entry, truth):
    """A part's keys start with its file's name, unless it is the folder's only set of tensors or a layout's."""
    sets = {tensor.get("file") for tensor in truth["tensors"]}
    if "olmo_core/" in truth["path"]:  # Its truth leaves out the random states in train/.
        sets.add("train")
    file = entry.get("file")
    if file is None or sets == {file} or "optimizer_tensors" in truth:
        return join_key(entry["key"])
    return join_key([*file.split(".")[0].split("/"), *entry["key"]])


@pytest.mark.parametrize("case", TRUTHS)
def test_tensors_match_the_truth(case):
    truth, checkpoint = truth_of(case), samerun.open_checkpoint(path_of(case))
    entries = [(key_of(entry, truth), entry) for entry in truth["tensors"]]
    entries += [(join_key(["optimizer.state", *e["key"]]), e) for e in truth.get("optimizer_tensors", ())]
    entries += [(join_key(["module", *e["key"]]), e) for e in truth.get("module_tensors", ())]
    expected = {(key, entry["dtype"], tuple(entry["shape"]), entry["sha256"]) for key, entry in entries}
    found = {(join_key(path), *rest) for path, *rest in tensors_of(checkpoint)}
    assert not checkpoint.flaws
    assert expected <= found
    # The truth files leave out random states and step counters.
    assert [key for key, *_ in found - expected if not ("rng" in key or "np_generator" in key or "step" in key)] == []


@pytest.mark.parametrize("case", TRUTHS)
def test_values_match_the_truth(case):
    truth = truth_of(case)
    found = {value.key: value.value for value in samerun.open_checkpoint(path_of(case)).values}
    for entry in truth.get("values", ()):
        key, value = key_of(entry, truth), entry["value"]
        leaves = {f"{key}.{i}": item for i, item in enumerate(value)} if isinstance(value, list) else {key: value}
        assert {key: repr(found.get(key, "absent")) for key in leaves} == {key: repr(v) for key, v in leaves.items()}


@pytest.mark.parametrize(("a", "b"), PAIRS)
def test_the_same_state_diffs_as_equal(a, b):
    options = {"tensors_only": b == "dcp_ref_safetensors" or a == "dcp_ref_safetensors"}
    if a.startswith("olmo_sharded"):  # Separate runs, with their own configurations and paths.
        options = {"only": ["model.*", "optim.state.*"]}
    report = samerun.diff(path_of(a), path_of(b), **options)
    assert report.verdict == "pass", report


def test_zero_stages_diff_by_parameter_name():
    report = samerun.diff(path_of("deepspeed_zero2"), path_of("deepspeed_zero3"), ignore="module.*", tensors_only=True)
    assert not {"only_a", "only_b", "shape", "dtype"} & {finding.cause for finding in report.findings}
    assert "layers.0.up.weight" in report.details["equal"]
