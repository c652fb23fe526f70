"""What every store must do, run unchanged on each kind."""

import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from samerun import storage
from samerun.core.errors import DamageError, NotFoundError, ReadError, UnsupportedError, UsageError
from samerun.core.source import Range
from samerun.storage import open_store
from samerun.storage.backends import base
from tests.remote.fixtures import SERVERS
from tests.remote.servers import Folder

BIG = random.Random(0).randbytes(700_000)
FILES = {"big.bin": BIG, "empty": b"", "one": b"1", ".metadata": b"hidden", "sub/deep/a b%20+é#.txt": b"awkward name"}


class Memory:
    """Stands for every fsspec file system that has no backend of its own."""

    url = "memory://store"

    def put(self, name, data):
        fsspec.filesystem("memory").pipe_file(f"/store/{name}", data)

    def delete(self, name):
        fsspec.filesystem("memory").rm_file(f"/store/{name}")


@pytest.fixture(params=["local", "fsspec", *SERVERS])
def place(request, tmp_path, monkeypatch):
    monkeypatch.setattr(base, "PAUSES", (0.0,))
    if request.param not in ("local", "fsspec"):
        return request.getfixturevalue(request.param)
    return Folder(tmp_path) if request.param == "local" else Memory()


@pytest.fixture
def url(place, prefix):
    for name, data in FILES.items():
        place.put(f"{prefix}/step-1/{name}", data)
    place.put(f"{prefix}/step-10/neighbour", b"its name only starts the same")
    return f"{place.url}/{prefix}/step-1"


def test_a_folder_lists_and_reads_every_file(url):
    for location in (url, url + "/"):
        store = open_store(location)
        assert not store.single
        assert list(store.files().items()) == sorted((name, len(data)) for name, data in FILES.items())
        assert {name: store.read(name) for name in FILES} == FILES
        store.assert_unchanged()


def test_a_file_is_a_store_of_one(url):
    for name, data in FILES.items():
        store = open_store(storage.join(url, name))
        last = name.rpartition("/")[2]
        assert (store.single, store.files(), store.read(last)) == (True, {last: len(data)}, data)
        store.assert_unchanged()


def test_what_is_not_there(url):
    for missing in (url[:-1], url + "/absent.pt", url + "/absent/"):
        with pytest.raises(NotFoundError, match="no such file or folder"):
            open_store(missing)
        with pytest.raises(NotFoundError):
            storage.subfolders_and_files(missing)
    store = open_store(url)
    for name, offset, length, kind in [
        ("absent", 0, 1, "missing"),
        ("one", 0, 2, "truncated"),
        ("one", -1, 1, "corrupt"),
    ]:
        for source in (store, store.preload([Range(name, offset, length)])):
            with pytest.raises(DamageError) as caught:
                source.read(name, offset, length)
            assert caught.value.kind == kind
    with pytest.raises(UnsupportedError, match="outside"):
        store.read("../step-10/neighbour")


def test_any_range_reads_the_same_from_threads_preloads_and_copies(url):
    store, rng = open_store(url), random.Random(1)
    spans = [Range("big.bin", rng.randrange(600_000), rng.choice([0, 1, 900, 100_000])) for _ in range(24)]
    for source in (store.preload(spans[::3]), pickle.loads(pickle.dumps(store)), store):
        assert source.token == store.token
        with ThreadPoolExecutor(4) as pool:
            read = list(pool.map(lambda span, source=source: source.read(*span), spans))
        assert read == [BIG[offset : offset + length] for _, offset, length in spans]


def test_small_neighbours_read_the_same_when_preloaded(url):
    store, rng = open_store(url), random.Random(2)
    spans = [Range("big.bin", rng.randrange(690_000), rng.choice([0, 1, 900, 9000])) for _ in range(300)]
    source = store.preload([*spans[::2], Range("big.bin", 699_000, 500), Range("big.bin", 699_900, 500)])
    assert [source.read(*span) for span in spans] == [BIG[offset : offset + length] for _, offset, length in spans]
    with pytest.raises(DamageError, match="cut short"):
        source.read("big.bin", 699_900, 500)


def test_what_is_preloaded_of_one_file_is_not_given_for_another(url):
    source = open_store(url).preload([Range("big.bin", 0, 100), Range("big.bin", 100, 100)])
    assert (source.read("one", 0, 1), source.read("big.bin", 0, 1)) == (b"1", BIG[:1])


@pytest.mark.parametrize("change", ["rewritten", "cut", "deleted"])
@pytest.mark.parametrize("copied", [False, True])
def test_a_change_while_reading_is_a_read_error(place, prefix, url, change, copied):
    store = open_store(url)
    reader = pickle.loads(pickle.dumps(store)) if copied else store
    reader.read("big.bin", 0, 10)
    name = f"{prefix}/step-1/big.bin"
    if change == "deleted":
        place.delete(name)
    else:
        place.put(name, BIG[::-1] if change == "rewritten" else BIG[:1000])
    try:
        data = reader.read("big.bin", 600_000, 10)
        store.assert_unchanged()
    except ReadError as error:
        assert error.file.endswith("big.bin")
    else:
        # A local file that is already open can be read to its end, as it was.
        assert (change, copied, data) == ("deleted", True, BIG[600_000:600_010]) and isinstance(place, Folder)


def test_a_local_change_that_keeps_the_size_and_modification_time(tmp_path):
    (file := tmp_path / "file").write_bytes(b"old")
    before, store = file.stat(), open_store(file)
    assert store.read("file") == b"old"
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # the kernel's clock moves in ticks
        file.write_bytes(b"new")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ReadError, match="changed"):
        store.assert_unchanged()


def test_a_change_to_a_file_that_was_not_read_is_no_error(place, prefix, url):
    store = open_store(url)
    assert store.read("one") == b"1"
    place.put(f"{prefix}/step-1/empty", b"a log that grows")
    store.assert_unchanged()
    assert store.files()["empty"] == 0


def test_one_level(url):
    assert storage.subfolders_and_files(storage.parent(url)) == (["step-1", "step-10"], [])
    folders, files = storage.subfolders_and_files(url)
    assert (folders, [name for name in files if name != ".metadata"]) == (["sub"], ["big.bin", "empty", "one"])
    with pytest.raises(ReadError, match="not a folder"):
        storage.subfolders_and_files(url + "/one")


def test_writing(url):
    if url.startswith("http"):
        with pytest.raises(UsageError, match="does not write"):
            storage.write(url + "/seal", b"")
        return
    storage.write(url + "/seal", b"old")
    open_store(url).write("seal", b"new")
    open_store(url + "/one").write("beside", b"it")
    store = open_store(url)
    assert (store.read("seal"), store.read("beside")) == (b"new", b"it")
    assert store.files().keys() == {*FILES, "seal", "beside"}
