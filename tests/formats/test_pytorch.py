"""torch.save files and states in memory, against torch itself."""

import argparse
import collections
import dataclasses
import datetime
import io
import os
import pickle
import warnings
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from samerun import open_checkpoint
from samerun.core.dtypes import DTYPES
from samerun.formats.guards import check_guard, stored_crc
from samerun.formats.memory import copy_from_device
from samerun.storage.memory import MemoryStore
from tests.formats.samples import Best, Phase, rich_state, save_dcp, weights
from tests.formats.support import description, faults_of, only_fault, raw, refusal, store_of, values_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def saved(tmp_path):
    def save(state, **options):
        path = tmp_path / f"{len(os.listdir(tmp_path))}.pt"
        torch.save(state, path, **options)
        return path

    return save


def bytes_of(tensor):
    return (
        tensor.resolve_conj()
        .resolve_neg()
        .clone(memory_format=torch.contiguous_format)
        .reshape(-1)
        .view(torch.uint8)
        .numpy()
        .tobytes()
    )


def assert_reads_as(source, tensor):
    checkpoint = open_checkpoint(source)
    [found] = checkpoint.tensors
    assert (f"torch.{found.dtype.name}", found.shape) == (str(tensor.dtype), tensor.shape)
    assert raw(checkpoint, found) == bytes_of(tensor)


@pytest.mark.parametrize(
    "options", [{"pickle_protocol": p} for p in (1, 2, 3, 4, 5)] + [{"_use_new_zipfile_serialization": False}]
)
def test_a_state_in_memory_is_described_as_its_file_is(saved, options):
    assert description(saved(rich_state(), **options)) == description(rich_state())


@pytest.mark.parametrize("name", [name for name in DTYPES if not name.startswith(("q", "bits"))])
@pytest.mark.nondeterministic  # in that mode torch cannot allocate float4
def test_every_dtype(saved, name):
    dtype = getattr(torch, name)
    items = torch.arange(4 * 6 * dtype.itemsize).remainder(2 if name == "bool" else 251).to(torch.uint8)
    tensor = items.view(dtype).reshape(4, 6)
    for source in (saved(tensor[1:]), tensor[1:]):
        assert_reads_as(source, tensor[1:])


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=4), st.integers(0, 20))
def test_any_view(axes, offset):
    view = torch.arange(200, dtype=torch.int16).as_strided(
        [size for size, _ in axes], [step for _, step in axes], offset
    )
    assert_reads_as(view, view)


def test_lazy_conjugates_and_negations(saved):
    tensor = torch.randn(3, 2, dtype=torch.complex64).conj()
    for view in (tensor, tensor.imag):
        assert_reads_as(saved(view), view)


def sparse_tensors():
    dense = torch.arange(2 * 4 * 6 * 3.0).reshape(2, 4, 6, 3) * (torch.arange(24).reshape(4, 6, 1) % 5 == 0)
    yield dense.to_sparse(2)
    yield torch.zeros(3, 2).to_sparse()
    yield torch.zeros(3, 2).to_sparse_csr()
    for layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc):
        blocks = {"blocksize": (2, 3)} if "_bs" in str(layout) else {}
        yield dense[1, ..., 0].to_sparse(layout=layout, **blocks)
        yield (dense + (dense[1] != 0)).to_sparse(layout=layout, dense_dim=1, **blocks)
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        yield torch.sparse_coo_tensor([[2, 0, 2]], torch.tensor([1.5, 2, 7.25]).to(dtype), (4,))


@pytest.mark.parametrize("index", range(14))
def test_a_sparse_tensor_reads_as_dense(saved, index):
    tensor = list(sparse_tensors())[index]
    assert_reads_as(saved(tensor), tensor.to_dense())


def test_a_huge_sparse_tensor_is_described_by_what_is_stored(saved):
    checkpoint = open_checkpoint(saved({"graph": torch.sparse_coo_tensor([[1], [2]], [3.0], (10**6, 10**6))}))
    assert [tensor.key for tensor in checkpoint.tensors] == ["graph.indices", "graph.values"]


def test_tied_tensors_have_equal_pieces(saved):
    weight = torch.ones(3)
    state = {"a": weight, "b": weight.detach(), "c": weight.clone()}
    for source in (saved(state), state):
        a, b, c = (tensor.pieces for tensor in open_checkpoint(source).tensors)
        assert a == b != c


@dataclasses.dataclass(slots=True)
class Slotted:
    size: int


def looped(up):
    root = {"inner": {}}
    root["inner"]["back"] = root if up else root["inner"]
    return root


def tagged(value):
    tensor = torch.ones(2)
    tensor.scale = value
    return tensor


def test_different_states_get_different_descriptions(saved):
    ones = torch.ones(2)
    states = [
        *(None, 0, 0.0, -0.0, False, "0", b"0", 1 << 3000, (1 << 3000) + 1, 1j, [], {}, [[]], [None], {"": None}),
        *({1: 0}, {"1": 0}, {(1,): 0}, {"[1]": 0}, {"a.b": 0}, {"a": {"b": 0}}, {ones: 0}, {ones + 1: 0}),
        *(set(), {1}, {"1"}, {1, 2}, "{1}", torch.float32, torch.float16, "torch.float32", Path("a"), "a"),
        *(Phase.WARM, Phase.DECAY, Best(1, 2), (1, 2), Slotted(1), Slotted(2), argparse.Namespace(size=1), {"size": 1}),
        *(argparse.Namespace(), collections.deque([1], 2), collections.deque([1], 3), range(3), range(4), len, max),
        *(datetime.timedelta(1), datetime.timedelta(2), looped(True), looped(False), "x" * 5000, "x" * 5000 + "y"),
        *(b"\xff" * 5000, b"\xff" * 4999 + b"\xfe", list(range(100_001)), [*range(100_000), 0]),
        *(
            ones,
            ones.half(),
            ones[None],
            tagged(1),
            tagged(2),
            torch.empty(2, device="meta"),
            torch.empty(3, device="meta"),
        ),
        *(torch.quantize_per_tensor(ones * scale, scale, 0, torch.qint8) for scale in (0.5, 0.25)),
        *(torch.quantize_per_tensor(ones * scale, 0.5, 0, torch.quint4x2) for scale in (1, 2)),
        *(np.array(["a"]), np.array(["b"]), np.array([1], "M8[s]"), np.array([1], "M8[ms]"), np.array([None, 1])),
        *(np.zeros(1, [("a", "i4")]), np.zeros(1, [("b", "i4")]), np.random.default_rng(0), np.random.default_rng(1)),
        *(torch.Generator().manual_seed(seed) for seed in (0, 1)),
    ]
    seen = {}
    for state in states:
        found = description({"state": state})
        assert found == description(saved({"state": state})), state
        assert seen.setdefault(tuple(found), state) is state


def test_a_spelled_value_is_not_its_text():
    assert values_of({"dtype": torch.float32})["dtype"] != "torch.float32"
    assert repr(values_of({"dtype": torch.float32})["dtype"]) == "torch.float32"


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
@pytest.mark.parametrize("size", [2, 30])
def test_arrays_inside_a_pickle(saved, protocol, size):
    base = np.arange(size * 3 * 20, dtype="f4").reshape(size, 3, 20) * 1.5
    for array in (
        base,
        base.T,
        base.transpose(1, 0, 2),
        base[::-1],
        base.astype(">i8"),
        base.astype(ml_dtypes.bfloat16),
    ):
        plain = b"\x80\x02" + pickle.dumps([array], protocol) if protocol == 0 else None
        file = MemoryStore("a.pkl", {"a.pkl": plain}) if plain else saved([array], pickle_protocol=protocol)
        for source in (file, [array]):
            np.testing.assert_array_equal(open_checkpoint(source).read("0"), array.astype("f8"))


@pytest.mark.parametrize("protocol", [2, 4])
def test_tensors_under_plain_pickle(tmp_path, protocol):
    (tmp_path / "state").write_bytes(pickle.dumps(weights(), protocol))
    assert description(tmp_path / "state") == description(weights())


def test_a_pickle_runs_nothing(saved, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.system, (f"touch {tmp_path}/ran",)

    assert "system('touch" in values_of(saved({"trap": Trap()}))["trap"]
    assert not (tmp_path / "ran").exists()


def repacked(path, method, change=lambda name, data: data):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(path.with_suffix(".zip"), "w", method) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return path.with_suffix(".zip")


def test_a_deflated_archive(saved):
    assert description(repacked(saved(rich_state()), zipfile.ZIP_DEFLATED)) == description(rich_state())


def test_storages_from_a_gpu(saved):
    path = repacked(saved(weights()), 0, lambda name, data: data.replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:7"))
    assert b"cuda:7" in path.read_bytes()
    assert description(path) == description(weights())


def test_a_file_from_a_big_endian_machine(saved):
    tensor = torch.randn(5)
    swapped = {"byteorder": b"big", "0": tensor.numpy().byteswap().tobytes()}
    path = repacked(saved(tensor), 0, lambda name, data: swapped.get(name.rpartition("/")[2], data))
    assert_reads_as(path, torch.load(path))
    assert_reads_as(path, tensor)


@pytest.mark.slow
def test_a_zip_of_over_four_gigabytes(saved):
    path = saved({"big": torch.zeros(1 << 30), "after": torch.arange(3), "array": np.ones(50_000_000, "u1")})
    checkpoint = open_checkpoint(path)
    assert (checkpoint.read("after").tolist(), checkpoint.read("array").sum()) == ([0, 1, 2], 50_000_000)
    assert all(check_guard(checkpoint.source, guard) == (True, []) for guard in checkpoint.guards)
    path.unlink()


def test_a_flip_in_the_zip_directory_is_found_or_harmless(saved):
    tensor = torch.arange(5.0)
    healthy = saved(tensor).read_bytes()
    for at in range(healthy.index(b"PK\x01\x02"), len(healthy)):
        for bit in range(8):
            data = healthy[:at] + bytes([healthy[at] ^ 1 << bit]) + healthy[at + 1 :]
            store = store_of(Path(__file__), {"a.pt": data})
            if not faults_of(store) and not any(
                check_guard(store, guard).damage for guard in open_checkpoint(store).guards
            ):
                assert torch.equal(torch.load(io.BytesIO(data)), tensor), (at - len(healthy), bit)


def test_guards_pin_a_flipped_bit_on_its_entry(saved):
    path = saved(weights())
    [piece] = open_checkpoint(path).tensors[1].pieces
    data = bytearray(path.read_bytes())
    data[piece.offset + 7] ^= 4
    path.write_bytes(data)
    checkpoint = open_checkpoint(path)
    [damage] = [error for guard in checkpoint.guards for error in check_guard(checkpoint.source, guard).damage]
    assert (damage.offset, damage.length) == (piece.offset, piece.length)
    assert (piece.offset, piece.length) in [stored_crc(guard)[1:3] for guard in checkpoint.guards]


def test_a_flipped_bit_in_a_key_is_a_flaw(saved):
    path = saved(weights())
    path.write_bytes(path.read_bytes().replace(b"embed", b"embee"))
    only_fault(path, "corrupt", "data.pkl does not match its CRC-32")


def test_zero_crcs_vouch_for_nothing(saved, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        file, folder = open_checkpoint(saved(weights())), open_checkpoint(save_dcp(weights(), tmp_path / "dcp"))
    finally:
        torch.serialization.set_crc32_options(True)
    assert (file.flaws, file.guards) == ([], [])
    assert [check_guard(folder.source, guard) for guard in folder.guards] == [(False, [])] * 3


def test_torchscript_is_refused_by_name(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)), tmp_path / "model.pt")
    refusal(tmp_path / "model.pt", "TorchScript")


@pytest.mark.parametrize("name", ["float4_e2m1fn_x2", "float8_e8m0fnu", "float8_e4m3fnuz", "complex64", "uint16"])
def test_safetensors_dtypes_are_pytorchs(tmp_path, name):
    state = {"x": torch.arange(48, dtype=torch.uint8).view(getattr(torch, name)).reshape(2, -1)}
    safetensors.torch.save_file(state, tmp_path / "x", metadata={"bookkeeping": "1"})
    assert description(tmp_path / "x") == description(state)


def test_objects_with_a_state_dict_at_any_level():
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    plain = {"parts": [model.state_dict(), (optimizer.state_dict(),)]}
    assert description({"parts": [model, (optimizer,)]}) == description(plain)


def test_a_state_in_memory_is_not_copied_or_pinned():
    tensor, array = torch.zeros(4, 2), np.zeros((4, 6))
    checkpoint = open_checkpoint({"tensor": tensor.t(), "array": array[::2, 1::2]})
    tensor += 1
    array += 2
    assert (checkpoint.read("tensor").sum(), checkpoint.read("array").sum()) == (8, 12)
    assert description(pickle.loads(pickle.dumps(checkpoint))) == description(checkpoint)
    tensor.untyped_storage().resize_(0)
    refusal(checkpoint, "changed while")


def test_the_path_for_other_devices_copies_a_range():
    buffer = memoryview(bytearray(3))
    copy_from_device(torch.arange(9, dtype=torch.uint8).untyped_storage(), 2, buffer)
    assert list(buffer) == [2, 3, 4]


def test_what_could_not_be_saved_is_refused():
    refusal({"schedule": lambda step: 1}, "cannot be saved or compared")
    refusal({"batches": (batch for batch in ())}, "could not be saved")
    assert values_of({"counts": collections.defaultdict(lambda: 0, a=1)}) == {"counts.a": 1}


def test_a_dtensor_is_the_tensor_only_where_the_rank_holds_all_of_it(saved):
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh = DeviceMesh("cpu", [0, 1])
        placements = {"whole": Replicate(), "rows": Shard(0), "columns": Shard(1)}
        state = {key: DTensor.from_local(torch.ones(2, 2), mesh, [one]) for key, one in placements.items()}
        checkpoint = open_checkpoint(state)
        assert description(saved(state)) == description(checkpoint)
    finally:
        torch.distributed.destroy_process_group()
    assert [tensor.key for tensor in checkpoint.tensors] == ["whole", "rows._local_tensor", "columns._local_tensor"]
    assert values_of(checkpoint).items() >= {"rows.shape.0": 4, "columns.shape.1": 4}.items()


def test_storages_with_integer_keys(saved, tmp_path):
    """As the incremental saver of litgpt writes them."""
    state = {"first": torch.arange(4.0), "second": torch.ones(3)}
    with zipfile.ZipFile(saved(state)) as source, zipfile.ZipFile(tmp_path / "lit_model.pth", "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if name.endswith("data.pkl"):
                for number in range(len(state)):
                    text = pickle.BINUNICODE + b"\1\0\0\0" + str(number).encode()
                    assert text in data
                    data = data.replace(text, pickle.BININT1 + bytes([number]))
            target.writestr(name, data)
    checkpoint = open_checkpoint(tmp_path / "lit_model.pth")
    for key, tensor in torch.load(tmp_path / "lit_model.pth", weights_only=False).items():
        assert checkpoint.read(key).tolist() == tensor.tolist() == state[key].tolist()
