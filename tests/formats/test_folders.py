"""A folder of parts, and files that are not what they should be."""

import json

import pytest
import safetensors.torch
import torch

from samerun import open_checkpoint
from tests.formats.samples import weights, write_indexed
from tests.formats.support import copy_of, description, faults_of, only_fault, refusal, values_of
from tests.support import cli

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes | str):
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        elif name.endswith(".safetensors"):
            safetensors.torch.save_file(content, folder / name)
        else:
            torch.save(content, folder / name)
    return folder


W = {"w": torch.ones(2)}


@pytest.mark.parametrize(
    ("files", "keys"),
    [
        ({"model.pt": W, "config.json": '{"a": 1}', "sched.pt": {"b": 2}}, ["w", "config.a", "sched.b"]),
        ({"model.pt": W, "common.pt": W, "metadata.json": "{}"}, ["common.w", "model.w", "metadata"]),
        ({"deep/er/model.pt": W}, ["w"]),
        ({"model.pt": W, "train/rank0.pt": W, "ema/weights": W}, ["model.w", "ema.w", "train.rank0.w"]),
        ({"model.pt": W, "model.safetensors": W}, ["model.pt.w", "model.safetensors.w"]),
        ({"step-0.5.ckpt": W, "other.json": W}, ["other.w", "step-0.5.w"]),
    ],
)
def test_keys_in_a_folder(tmp_path, files, keys):
    checkpoint = open_checkpoint(fill(tmp_path, files))
    assert [leaf.key for leaf in (*checkpoint.tensors, *checkpoint.values)] == keys


def test_foreign_files_are_listed(tmp_path):
    foreign = {
        "README.md": "# A model",
        "empty.txt": "",
        "overrides.yaml": "",
        "tokens.bin": b"\x83\xa5ab\xc1" * 9,
        "data-00000-of-00002.bin": b"token ids",
        "noise": b"\x80\x02}\xff\xff",
        "logs.gz": b"\x1f\x8b\x08 cut",
        "tokenizer.model": POINTER,
        "log.json": '{"step": 1}\n{"step": 2}\n',
        "._model.pt": b"\0\5\x16\7",
        ".git/lfs/objects/ab": W,
    }
    checkpoint = open_checkpoint(fill(tmp_path, foreign | {"model.pt": W}))
    assert (sorted(checkpoint.unread), checkpoint.flaws, checkpoint.tensors[0].key) == (sorted(foreign), [], "w")


@pytest.mark.parametrize(
    ("name", "content", "kind", "words"),
    [
        ("optimizer.pt", b"", "truncated", "empty"),
        ("optimizer.pt", bytes(900), "corrupt", "does not start as a .pt file"),
        ("optimizer.pt", b"PK\x03\x04" + bytes(900), "truncated", "cut short"),
        ("model.safetensors", POINTER, "missing", "Git LFS"),
        ("config.json", '{"a": [1, ', "truncated", "cut short"),
        ("config.json", '{"a"; 1}', "corrupt", "malformed"),
        ("sampler.json", "", "truncated", "empty"),
        ("config.yaml", "", "truncated", "empty"),
        ("config.yaml", "a: [1", "corrupt", "malformed"),
        ("notes.yaml", b"a: 1\n" + bytes(90), "corrupt", "zero bytes"),
    ],
)
def test_a_damaged_part_is_a_flaw(tmp_path, name, content, kind, words):
    assert only_fault(fill(tmp_path, {"ema.pt": W, name: content}), kind, words).file == str(tmp_path / name)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "no such file"),
        (b"", "empty"),
        (b"PK\x03", "cut short"),
        (b"just some text, long enough", "not a checkpoint"),
        (POINTER, "Git LFS pointer"),
    ],
)
def test_bad_input_is_one_line(tmp_path, content, words):
    path = tmp_path / "model.pt"
    if content is not None:
        path.write_bytes(content)
    assert refusal(path, words).file == str(path)


def test_bad_input_on_the_command_line(samples, tmp_path):
    (tmp_path / "cut.pt").write_bytes(samples["zip.pt"].read_bytes()[:3000])
    done = cli("show", tmp_path / "cut.pt")
    assert (done.returncode, "cut.pt: the file is cut short" in done.stdout + done.stderr) == (2, True)


def test_a_folder_without_a_checkpoint(tmp_path):
    refusal(tmp_path, "the folder is empty")
    refusal(fill(tmp_path, {"config.json": "{}"}), "holds no checkpoint")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(("name", "text"), [("a.json", '{\n"é": [1]\n}\n'), ("a.yaml", "é:\n- 1\n")])
def test_text_as_windows_saves_it(tmp_path, encoding, name, text):
    assert values_of(fill(tmp_path, {"m.pt": W, name: text.replace("\n", "\r\n").encode(encoding)})) == {"a.é.0": 1}


def test_text_that_is_not_entered_is_still_compared(tmp_path):
    files = {"tokenizer.json": '{"vocab": {"a": 1}}', "notes.json": '{"a": 1, /* why */ }', "t.yaml": "a: {{ b }}: c"}
    assert values_of(fill(tmp_path, {"m.pt": W, **files})) == {name.split(".")[0]: text for name, text in files.items()}


def test_yaml_tags_are_data(tmp_path):
    text = f"a: !!python/object/apply:os.system ['touch {tmp_path}/ran']\nday: 2020-01-02\n"
    values = values_of(fill(tmp_path, {"m.pt": W, "h.yaml": text}))
    assert (values["h.a.0"], "2020-01-02" in values["h.day"]) == (f"touch {tmp_path}/ran", True)
    assert not (tmp_path / "ran").exists()


def edit_index(folder, **places):
    path = folder / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["weight_map"] |= places
    path.write_text(json.dumps(index))


def test_an_index_against_its_shards(tmp_path):
    folder = write_indexed(tmp_path / "model")
    edit_index(folder, ghost="model-00001-of-00003.safetensors")
    only_fault(folder, "missing", "it lacks ghost")
    (folder / "model.safetensors.index.json").unlink()
    only_fault(folder, "incomplete", "index.json, which is written last")
    (folder / "model-00003-of-00003.safetensors").unlink()
    only_fault(folder, "missing", "model-00003-of-00003")


def test_what_an_index_does_not_need_is_listed(tmp_path):
    other = json.dumps({"weight_map": {"w": "pytorch_model-00001-of-00001.bin"}})
    strays = {"model-00001-of-00002.safetensors": W, "pytorch_model.bin.index.json": other}
    checkpoint = open_checkpoint(fill(write_indexed(tmp_path / "model"), strays))
    assert (list(checkpoint.unread), checkpoint.flaws) == (list(strays), [])


def test_an_index_that_an_unsharded_save_left_behind(tmp_path):
    folder = fill(write_indexed(tmp_path / "model"), {"model.safetensors": weights()})
    first, *others = folder.glob("model-*")
    first.unlink()
    only_fault(folder, "missing", first.name)
    for shard in others:
        shard.unlink()
    checkpoint = open_checkpoint(folder)
    assert (list(checkpoint.unread), checkpoint.flaws) == (["model.safetensors.index.json"], [])
    edit_index(folder, **dict.fromkeys([*weights(), "ghost"], "model.safetensors"))
    only_fault(folder, "missing", "it lacks ghost")


def test_a_tensor_in_two_shards_must_be_the_same(tmp_path):
    folder = write_indexed(tmp_path / "model")
    fill(folder, {"model-00003-of-00003.safetensors": {"count": torch.arange(5), "up": weights()["up"] + 1}})
    refusal(folder, "replicas disagree")


@pytest.mark.parametrize("path", ["../outside.safetensors", "/etc/passwd", "..\\outside.safetensors"])
def test_an_index_that_points_outside_is_refused(tmp_path, path):
    fill(tmp_path, {"outside.safetensors": W})
    edit_index(write_indexed(tmp_path / "model"), w=path)
    refusal(tmp_path / "model", "outside the checkpoint")


def test_symbolic_links_as_in_a_hugging_face_cache(samples, tmp_path):
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(copy_of(samples["indexed"], tmp_path).iterdir()):
        file.rename(tmp_path / f"blob{number}")
        (snapshot / file.name).symlink_to(f"../../blob{number}")
    assert description(snapshot) == description(samples["indexed"])


TRAINER = dict.fromkeys(("model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"), W)
TRAINER["trainer_state.json"] = "{}"


@pytest.mark.parametrize("lost", [None, *sorted(TRAINER.keys() - {"training_args.bin"})])
def test_a_trainer_checkpoint_needs_all_its_files(tmp_path, lost):
    folder = fill(tmp_path / "checkpoint-3", {name: content for name, content in TRAINER.items() if name != lost})
    assert [lost in str(fault) for fault in faults_of(folder)] == [True] * bool(lost)


def test_a_trainers_final_model_is_whole(tmp_path):
    assert not faults_of(fill(tmp_path, {"model.safetensors": W, "training_args.bin": {}}))


def test_accelerate_needs_each_ranks_random_state(tmp_path):
    only_fault(fill(tmp_path, {"model.safetensors": W, "optimizer.bin": W}), "incomplete", "random_states_0.pkl")
    assert not faults_of(fill(tmp_path, {"random_states_0.pkl": W}))
    only_fault(fill(tmp_path, {"random_states_2.pkl": W}), "missing", "random_states_1.pkl")


def test_accelerate_needs_weights_under_some_name(tmp_path):
    only_fault(fill(tmp_path, {"optimizer.bin": W, "random_states_0.pkl": W}), "missing", "model.safetensors")
    assert not faults_of(fill(tmp_path, {"lora.safetensors": W}))


@pytest.mark.parametrize("name", ["step3-tmp", "step3-unsharded-tmp", "3.orbax-checkpoint-tmp-17", "tmp-checkpoint-3"])
def test_a_temporary_name_is_a_sign(tmp_path, name):
    only_fault(fill(tmp_path / name, {"model.pt": W}), "incomplete", "temporary name")
