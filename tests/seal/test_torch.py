import io
import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint._extension import ZStandard

import samerun
from samerun.torch import SealingWriter, VerifyingReader, load, load_safetensors
from samerun.torch.items import Item
from tests.seal import samples
from tests.seal.samples import bytes_read, count_reads, find, flip, flipped, seal_of, state
from tests.support import causes

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected an existing")


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def loaded(path, like, **options):
    into = {key: torch.zeros_like(value) if torch.is_tensor(value) else None for key, value in like.items()}
    dcp.load(into, storage_reader=VerifyingReader(path, **options), no_dist=True)
    return into


def refusal(path, like, **options):
    with pytest.raises(dcp.CheckpointException) as caught:
        loaded(path, like, **options)
    return str(caught.value.failures[0][0])


def varied():
    big = torch.randn(400, 300)
    return state() | {
        "big": big,
        "transposed": big.t(),
        "half": torch.randn(1000, 700).bfloat16(),
        "fp8": torch.randn(600, 500).to(torch.float8_e4m3fn),
        "flags": torch.rand(300_000) > 0.5,
        "conj": torch.randn(40_000, dtype=torch.cfloat).conj(),
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 3),
        "step": 7,
    }


class TestWriter:
    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"thread_count": 3},
            {"single_file_per_rank": False},
            {"_extensions": [ZStandard()]},
            {"algorithm": "blake3"},
        ],
    )
    def test_what_it_writes_is_sealed_and_loads_anywhere(self, tmp_path, options, monkeypatch):
        tensors, reads = varied(), count_reads(monkeypatch)
        dcp.save(tensors, storage_writer=SealingWriter(tmp_path, sync_files=False, **options))
        assert not reads
        assert samerun.verify(tmp_path, require_seal=True)
        assert_same(loaded(tmp_path, tensors, require_seal=True), tensors)
        plain = {"big": torch.zeros(400, 300)}
        dcp.load(plain, checkpoint_id=tmp_path)
        assert_same(plain["big"], tensors["big"])
        for key, file, offset, length in samples.items_of(tmp_path):
            with flipped(file, offset + length // 2):
                assert [finding.keys for finding in samerun.verify(tmp_path).findings] == [[key]]

    def test_async_save_and_reuse(self, tmp_path):
        writer = SealingWriter(tmp_path)
        for name, rows in (("a", 4), ("b", 5), ("b", 6)):
            dcp.async_save(state(rows), checkpoint_id=tmp_path / name, storage_writer=writer).result()
            assert samerun.verify(tmp_path / name, require_seal=True)
        assert pickle.loads(pickle.dumps(writer)).path == writer.path

    def test_a_trainer_may_add_files_and_seal_it_all(self, tmp_path):
        dcp.save(state(), storage_writer=SealingWriter(tmp_path))
        torch.save(state(5), tmp_path / "rng.pt")
        assert samerun.verify(tmp_path)
        assert causes(samerun.verify(tmp_path, require_seal=True)) == ["missing"]
        samerun.seal(tmp_path / "rng.pt")
        assert (report := samerun.verify(tmp_path, require_seal=True))
        assert causes(samerun.verify(tmp_path, expect=report.root)) == ["missing"]
        assert samerun.verify(tmp_path, expect=samerun.seal(tmp_path).root)

    def test_a_writer_thread_that_dies_leaves_no_seal(self, tmp_path, monkeypatch):
        monkeypatch.setattr("threading.excepthook", lambda arguments: None)
        monkeypatch.setattr("queue.Queue.get_nowait", _dropping_results())
        with pytest.raises(dcp.CheckpointException, match="items were written"):
            dcp.save(state(), storage_writer=SealingWriter(tmp_path, thread_count=2))
        assert not seal_of(tmp_path).exists()


def _dropping_results():
    dropped = []

    def get_nowait(self):
        item = self.get(block=False)
        if isinstance(item, list) and not dropped:
            dropped.append(item)
            return []
        return item

    return get_nowait


@pytest.mark.parametrize("seal", [True, False])
class TestReader:
    def saved(self, folder, seal, tensors=None, write=samples.dcp_one, **options):
        path = write(folder, tensors or state(), **options)
        assert not seal or samerun.seal(path)
        return path

    def test_it_loads_what_was_saved_and_reads_each_byte_once(self, tmp_path, seal, monkeypatch, caplog):
        path = self.saved(tmp_path, seal, tensors := varied())
        reads = count_reads(monkeypatch)
        assert_same(loaded(path, tensors), tensors)
        assert bytes_read(reads) <= sum(file.stat().st_size for file in samples.files_of(path))
        assert not samples.logged(caplog)

    @pytest.mark.parametrize("rows", [4, 100_000])
    def test_damage_never_reaches_the_model(self, tmp_path, seal, rows):
        path = self.saved(tmp_path, seal, tensors := state(rows), samples.dcp_two)
        file, offset = find(path, tensors["optim.m"][-1])
        flip(file, offset)
        into = {"optim.m": torch.zeros(rows, 3)}
        with pytest.raises(dcp.CheckpointException, match=rf"{file.name}.* in optim\.m"):
            dcp.load(into, storage_reader=VerifyingReader(path))
        assert not into["optim.m"][rows // 2 :].any()
        del tensors["optim.m"]
        assert_same(loaded(path, tensors), tensors)

    @pytest.mark.parametrize("options", [{}, {"_extensions": [ZStandard()]}])
    def test_a_flip_anywhere_is_refused_or_harmless(self, tmp_path, seal, options):
        path = self.saved(tmp_path, seal, tensors := {"w": state()["model.a"], "name": "run"}, **options)
        file = path / "__0_0.distcp"
        for offset in range(0, file.stat().st_size, 23):
            with flipped(file, offset):
                try:
                    into = loaded(path, tensors)
                except dcp.CheckpointException:
                    continue
            assert not seal and into["name"] == "run" and torch.equal(into["w"], tensors["w"])

    def test_lost_files(self, tmp_path, seal):
        path = self.saved(tmp_path, seal, write=samples.dcp_two)
        os.truncate(path / "__1_0.distcp", 100)
        assert "cut short" in refusal(path, state())
        (path / "__1_0.distcp").unlink()
        assert "__1_0.distcp: the file is missing; in model.a" in refusal(path, state())
        os.truncate(path / ".metadata", 100)
        assert ".metadata: " in refusal(path, state())

    def test_a_user_s_function_is_asked(self, tmp_path, seal):
        path, asked = self.saved(tmp_path, seal), []
        loaded(path, {"model.b": torch.zeros(4, 3)}, validate=lambda *arguments: not asked.append(arguments))
        _, file, *spec = samples.items_of(path)[1]
        assert asked == [(str(path / ".metadata"), None), (str(file), [tuple(spec)])]
        assert "refused" in refusal(path, state(), validate=lambda path, specs: specs is None)


@pytest.mark.filterwarnings("ignore:.*(quantize|ComplexHalf|[Ss]parse|TypedStorage)")
def test_an_item_gives_what_torch_load_gives_and_a_plain_one_is_not_copied():
    noise = torch.arange(192, dtype=torch.uint8)
    kinds = "uint8 int8 int16 int32 int64 uint16 uint64 half bfloat16 float double chalf cfloat cdouble float8_e5m2"
    plain = [noise.view(getattr(torch, kind)).view(3, -1) for kind in kinds.split()]
    plain += [noise > 9, noise[7], noise.view(12, 16)[2:, 3::2].T, noise[:3].expand(4, 3)]
    weights = torch.arange(6.0)
    others = [weights.cfloat().add(1j).conj(), weights._neg_view(), weights.to_sparse(), weights[:0].clone()]
    others += [torch.nn.Parameter(weights), torch.quantize_per_tensor(weights, 0.5, 1, torch.qint8)]
    for number, tensor in enumerate(plain + others):
        torch.save(tensor, stream := io.BytesIO())
        got = Item(data := memoryview(bytearray(stream.getvalue()))).tensor()
        assert (got.dtype, got.shape, repr(got)) == (tensor.dtype, tensor.shape, repr(tensor))
        data[:] = bytes(len(data))
        assert (repr(got) != repr(tensor)) == (number < len(plain))


def with_metadata(path, change):
    metadata = pickle.loads((path / ".metadata").read_bytes())
    change(metadata)
    (path / ".metadata").write_bytes(pickle.dumps(metadata))
    return path


@pytest.mark.parametrize(("kept", "gap"), [(1, "[2:4, 0:3]"), (0, "[0:4, 0:3]")])
def test_pieces_that_do_not_cover_a_tensor(tmp_path, kept, gap):
    def drop(metadata):
        del metadata.state_dict_metadata["optim.m"].chunks[kept:]

    assert f"no piece holds optim.m{gap}" in refusal(with_metadata(samples.dcp_two(tmp_path, state()), drop), state())


def test_metadata_that_leads_outside(tmp_path):
    def redirect(metadata):
        for place in metadata.storage_data.values():
            place.relative_path = f"../dcp/{place.relative_path}"

    assert "outside the checkpoint" in refusal(with_metadata(samples.dcp_one(tmp_path, state()), redirect), state())


def test_damaged_metadata_or_seal_and_a_required_seal(tmp_path, monkeypatch):
    path = samples.dcp_one(tmp_path, state())
    monkeypatch.setenv("SAMERUN_REQUIRE_SEAL", "1")
    assert "no seal" in refusal(path, state())
    assert_same(loaded(path, state(), require_seal=False), state())
    samerun.seal(path, output=tmp_path / "kept")
    assert_same(loaded(path, state(), seal=tmp_path / "kept"), state())
    with flipped(path / ".metadata", 500):
        assert "do not match the seal" in refusal(path, state(), seal=tmp_path / "kept")
    with flipped(tmp_path / "kept", 100):
        assert "the seal is damaged" in refusal(path, state(), seal=tmp_path / "kept")


def test_files_that_stand_in_for_sealed_ones(tmp_path):
    path = samples.dcp_one(tmp_path, state())
    samerun.seal(path)
    (path / "__0.metadata").write_bytes((path / ".metadata").read_bytes())
    with flipped(path / ".metadata", 500):
        assert "not list" not in refusal(path, state())
    (path / ".metadata").rename(tmp_path / "metadata")
    assert "the seal does not list" in refusal(path, state())
    seal_of(path).unlink()
    (path / ".metadata").write_bytes((tmp_path / "metadata").read_bytes()[:-9])
    assert "malformed" in refusal(path, state())


class TestSingleFiles:
    @pytest.mark.parametrize(
        ("write", "seal", "options"),
        [
            (samples.torch_zip, True, {}),
            (samples.torch_zip, False, {}),
            (samples.torch_zip, True, {"mmap": True}),
            (samples.torch_legacy, True, {}),
            (samples.safetensors, True, {}),
        ],
    )
    @pytest.mark.parametrize("rows", [4, 200_000])
    def test_damage_raises_and_is_named(self, tmp_path, write, seal, options, rows, caplog):
        path = write(tmp_path, tensors := state(rows))
        assert not seal or samerun.seal(path)
        read = load_safetensors if write is samples.safetensors else load
        assert_same(read(path, "cpu", **options), tensors)
        assert not samples.logged(caplog)
        with flipped(*find(path, tensors["model.b"][-1])), pytest.raises(samerun.SamerunError, match=r"in model\.b\["):
            read(path, **options)
        with flipped(path, 9), pytest.raises(samerun.SamerunError, match="the header"):
            read(path, **options)
        os.truncate(path, path.stat().st_size - 30)
        with pytest.raises(samerun.SamerunError):
            read(path, **options)

    def test_safetensors_as_the_library_loads_them_or_only_some(self, tmp_path, monkeypatch):
        tensors = {key: value.contiguous().clone() for key, value in varied().items() if key not in ("step", "conj")}
        path = samples.safetensors(tmp_path, tensors)
        samerun.seal(path)
        assert_same(load_safetensors(path), load_file(path))
        assert load_safetensors(path)["big"].untyped_storage().resizable()
        flip(*find(path, tensors["optim.m"]))
        assert list(load_safetensors(path, only="model.*")) == ["model.a", "model.b"]
        with pytest.raises(samerun.SamerunError, match="no tensor matches"):
            load_safetensors(path, only="nothing")

    @pytest.mark.parametrize(("write", "read"), [(samples.torch_no_crc, load), (samples.safetensors, load_safetensors)])
    def test_with_nothing_to_check_against(self, tmp_path, write, read, caplog):
        path = write(tmp_path, state())
        assert_same(read(path), state())
        assert "neither a seal nor a checksum" in caplog.text
        with pytest.raises(samerun.SamerunError, match="no seal"):
            read(path, require_seal=True)

    @pytest.mark.parametrize("seal", [True, False])
    def test_a_file_that_has_grown(self, tmp_path, seal):
        path = samples.safetensors(tmp_path, state())
        assert not seal or samerun.seal(path)
        samples.overwrite(path, path.stat().st_size, b"more")
        with pytest.raises(samerun.SamerunError, match="bytes"):
            load_safetensors(path)


def test_load_takes_a_safetensors_file_as_torch_load_does(tmp_path):
    path = samples.safetensors(tmp_path, state())
    samerun.seal(path)
    assert_same(load(path), state())
    flip(*find(path, state()["model.b"]))
    with pytest.raises(samerun.SamerunError, match=r"model\.b"):
        load(path)


def test_a_refusal_by_the_user_s_function_names_the_tensors(tmp_path):
    reader = VerifyingReader(samples.dcp_one(tmp_path, state()), validate=lambda path, specs: specs is None)
    with pytest.raises(dcp.CheckpointException, match=r"__0_0\.distcp: .* refused the ranges of model\.b"):
        dcp.load({"model.b": torch.zeros(4, 3)}, storage_reader=reader)
