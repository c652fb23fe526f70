import dataclasses
import hashlib
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.torch import save_file

import samerun
from samerun.checkpoints.fingerprint import fingerprint_checkpoint
from samerun.torch import check_replicas, fingerprint

TENSORS = arrays.arrays(
    st.sampled_from(["u1", "i2", "f2", "f4", "i8", "f8", "c16"]), arrays.array_shapes(min_dims=1, max_dims=4)
)


def stored(path):
    return fingerprint_checkpoint(samerun.open_checkpoint(path))[0]


def by_the_definition(state):
    """docs/fingerprint.md, word for word."""

    def h(text):
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")

    def factor(j):
        z = (j + 1) * 0x9E3779B97F4A7C15 % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return (z ^ z >> 31) | 1

    def one(array):
        data = array.tobytes()
        words = [int.from_bytes(data[at : at + 4], "little") for at in range(0, len(data), 4)]
        layout = h(f"{array.dtype}[{','.join(map(str, array.shape))}]")
        return layout + sum(word * factor(j) for j, word in enumerate(words))

    return f"fp1:{sum((h(key) | 1) * one(array) for key, array in state.items()) % 2**64:016x}"


def test_version_1_never_changes():
    assert fingerprint({"w": torch.arange(6.0).reshape(2, 3)}) == "fp1:85d569d630be200f"


@given(TENSORS, TENSORS)
def test_it_follows_the_documented_definition(a, b):
    assert (
        fingerprint({"a": a, "b": {"c": b}}) == stored({"a": a, "b": {"c": b}}) == by_the_definition({"a": a, "b.c": b})
    )


@given(TENSORS, st.data())
def test_any_changed_bit_changes_it(array, data):
    changed = array.copy()
    changed.reshape(-1).view("u1")[data.draw(st.integers(0, array.nbytes - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert fingerprint({"w": changed}) != fingerprint({"w": array})


@given(TENSORS, st.data())
def test_any_swap_changes_it(array, data):
    i, j = (data.draw(st.integers(0, array.size - 1)) for _ in "ij")
    changed = array.copy()
    changed.flat[[i, j]] = array.flat[[j, i]]
    assert (fingerprint({"w": changed}) == fingerprint({"w": array})) == (changed.tobytes() == array.tobytes())


@given(st.sampled_from([torch.bfloat16, torch.float32, torch.float64]), st.lists(st.booleans(), min_size=1))
def test_any_sign_flips_change_it(dtype, flips):
    assume(any(flips))
    tensor = torch.zeros(len(flips), dtype=dtype)
    assert fingerprint({"w": torch.where(torch.tensor(flips), -tensor, tensor)}) != fingerprint({"w": tensor})


def test_keys_shapes_and_dtypes_count_and_the_order_of_keys_does_not():
    a, b = torch.zeros(6), torch.ones(6)
    states = [{"a": a, "b": b}, {"a": b, "b": a}, {"a": a.view(2, 3), "b": b}, {"a": a.int(), "b": b}, {"b": b}]
    states += [{"c": a, "b": b}, {"a": a, "b": b, "c": torch.zeros(0)}]
    assert len({fingerprint(state) for state in states}) == len(states)
    assert fingerprint({"b": b, "a": a, "step": 3}) == fingerprint(states[0]) == fingerprint(states[-1], ignore="c")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_every_format_and_any_cut_into_work_gives_the_live_fingerprint(tmp_path, monkeypatch):
    monkeypatch.setattr("samerun.core.reader.UNIT_BYTES", 64)
    monkeypatch.setattr("samerun.core.reader.CHUNK_BYTES", 32)
    monkeypatch.setattr("samerun.core.reader.UNIT_BYTES", 64)
    monkeypatch.setattr("samerun.torch.sums._COPY_BYTES", 48)
    state = {
        "turned": torch.randn(9, 7).bfloat16().T,
        "scalar": torch.tensor(3),
        "flags": torch.rand(5, 3, 11) > 0.5,
        "empty": torch.zeros(0, 3),
        "one": torch.randn(4, 4)[1:2, 2],
        "narrow": torch.randn(131).to(torch.float8_e4m3fn),
    }
    torch.save(state, tmp_path / "state.pt")
    save_file(
        {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in state.items()},
        tmp_path / "s.safetensors",
    )
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    assert {stored(tmp_path / name) for name in ("state.pt", "s.safetensors", "dcp")} == {fingerprint(state)}
    assert samerun.show(tmp_path / "dcp", fingerprint=True).fingerprint == fingerprint(state)


@pytest.mark.parametrize("slots", [False, True])
def test_the_tensors_of_a_dataclass_count(slots):
    record = dataclasses.make_dataclass("Record", ["w"], slots=slots)(torch.ones(2))
    assert fingerprint({"a": record, "b": [record.w]}) == fingerprint({"a.w": record.w, "b.0": record.w})


def test_a_file_that_has_changed_or_is_flawed_gets_no_fingerprint(tmp_path):
    save_file({"w": torch.ones(9)}, file := tmp_path / "w.safetensors")
    opened = samerun.open_checkpoint(file)
    file.write_bytes(file.read_bytes() + b"more")
    with pytest.raises(samerun.SamerunError, match="changed"):
        fingerprint_checkpoint(opened)
    with pytest.raises(samerun.SamerunError, match="bytes"):
        stored(file)


def test_each_tensor_has_its_own_whatever_its_key_and_however_many_reads_it_takes(tmp_path):
    large = torch.randn(3 << 20)
    save_file({"a": large, "b": large.clone(), "c": large.flip(0)}, file := tmp_path / "w.safetensors")
    report = samerun.show(file, fingerprint=True)
    a, b, c = (tensor["fingerprint"] for tensor in report.tensors)
    assert a == b != c and report.fingerprint == fingerprint({"a": large, "b": large, "c": large.flip(0)})


def test_a_tensor_can_still_be_freed_as_fsdp_does_it():
    tensor = torch.ones(4)
    fingerprint({"w": tensor})
    assert tensor.untyped_storage().resizable()


def test_nothing_to_fingerprint_or_compare_is_no_answer():
    with pytest.raises(samerun.SamerunError, match="no tensors"):
        fingerprint({"step": 1})
    with pytest.raises(samerun.SamerunError, match="no tensor matches 'v'"):
        fingerprint({"w": torch.ones(2)}, only=["w", "v"])
    with pytest.raises(samerun.SamerunError, match="no tensors"):
        stored({"step": 1})
    assert check_replicas({"w": torch.ones(2)}).verdict == "inconclusive"


@pytest.fixture(scope="module")
def on_four_ranks(hosts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    outcome = hosts.saving.run("tests.roundtrip.cases.sharded:run", folder, world=4, timeout=300)
    assert not outcome.failure, "\n".join(outcome.failure.traceback)
    results = list(map(pickle.loads, outcome.results))
    assert all(result == results[0] for result in results)
    return {**results[0], "folder": folder}


def test_every_placement_gives_the_fingerprint_of_the_whole_with_one_all_reduce(on_four_ranks):
    assert len(on_four_ranks["placed"]) > 15
    assert set(on_four_ranks["placed"].values()) == {(on_four_ranks["whole"], ("all_reduce",))}


def test_a_model_under_fsdp_and_tp_has_the_fingerprint_of_its_checkpoint(on_four_ranks):
    assert on_four_ranks["model"] == stored(on_four_ranks["folder"])


def test_ranks_may_hold_different_keys(on_four_ranks):
    assert on_four_ranks["stages"] == fingerprint({f"stage{n}": torch.full((3,), n) for n in (0, 1)})


def test_drifted_copies_are_named_with_their_ranks(on_four_ranks):
    assert on_four_ranks["healthy"] == ("pass", [])
    assert on_four_ranks["drifted"] == ("fail", [(["plain"], [0]), (["half"], [3]), (["cancelling"], [1, 2])])
    assert on_four_ranks["in_groups"] == on_four_ranks["staged"] == ("pass", [])
    assert on_four_ranks["tied"] == ("fail", [(["v", "w"], [1, 3])])
    assert on_four_ranks["both_halves"] == ("fail", [(["w"], [1, 3])])
    assert on_four_ranks["reshaped"] == ("fail", [(["w"], [0])])


def test_what_was_not_compared_is_named_and_is_no_pass(on_four_ranks):
    assert on_four_ranks["mistyped"] == "inconclusive"
    assert on_four_ranks["one_copy"] == ["inconclusive"] * 2
    assert on_four_ranks["left_out"] == ["plain values", "4 tensors with one copy", "keys that match half"]


def test_a_drifted_copy_spoils_the_fingerprint(on_four_ranks):
    before, after, warned = on_four_ranks["spoilt"]
    assert before != after and "copies of w" in warned
