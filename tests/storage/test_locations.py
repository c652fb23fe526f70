import pickle

import pytest

from samerun.core.errors import UsageError
from samerun.storage import display, join, name_of, open_store, parent


@pytest.mark.parametrize(
    ("location", "folder", "name"),
    [
        ("run/step-1/", "run", "step-1"),
        ("model.pt", ".", "model.pt"),
        ("/model.pt", "/", "model.pt"),
        ("s3://bucket/run/step#1/", "s3://bucket/run", "step#1"),
        ("s3://bucket", "s3://bucket", "bucket"),
        ("https://host/a/b%20c.pt?sig=x/y", "https://host/a?sig=x/y", "b c.pt"),
    ],
)
def test_parent_and_name(location, folder, name):
    assert (parent(location), name_of(location)) == (folder, name)


def test_join_quotes_only_for_the_web():
    assert join("https://host/a/?sig=1", "b c#") == "https://host/a/b%20c%23?sig=1"
    assert join("s3://bucket/a/", "b c#") == "s3://bucket/a/b c#"


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("https://me:pass@word@host:8/a?X-Amz-Signature=abc#x", "https://host:8/a"),
        ("https://token@host/a@b", "https://host/a@b"),
        ("sftp://me:password@host/a", "sftp://host/a"),
        ("az://container/a?sv=1&sig=abc", "az://container/a"),
        ("abfs://container@account/a", "abfs://container@account/a"),
        ("hf://org/model@main/a", "hf://org/model@main/a"),
        ("s3://bucket/a?versionId=3", "s3://bucket/a?versionId=3"),
        ("odd?name=me:x@y", "odd?name=me:x@y"),
    ],
)
def test_display_drops_credentials_and_nothing_else(location, shown):
    assert display(location) == shown


def test_a_file_url_is_a_local_path(tmp_path):
    (tmp_path / "a").write_bytes(b"abc")
    assert open_store(f"file://{tmp_path}/a").read("a") == b"abc"


def test_an_unknown_scheme_is_wrong_usage():
    with pytest.raises(UsageError, match="no s4:// storage"):
        open_store("s4://bucket/a")


def test_a_missing_library_names_its_extra(monkeypatch):
    def absent(scheme):
        raise ImportError

    monkeypatch.setattr("fsspec.get_filesystem_class", absent)
    with pytest.raises(UsageError) as caught:
        open_store("gs://bucket/a")
    assert 'pip install ".[gcs]"' in caught.value.fix


def test_a_copy_of_a_store_of_many_files_is_small_and_shares_its_listing(tmp_path):
    for rank in range(1024):
        (tmp_path / f"__{rank}_0.distcp").touch()
    packed = pickle.dumps(open_store(tmp_path))
    assert len(packed) < 12 * 1024
    assert pickle.loads(packed).files() is pickle.loads(packed).files()


def test_a_name_that_is_not_utf8_keeps_its_bytes():
    assert join("https://host/run", "caf\udce9.pt") == "https://host/run/caf%E9.pt"
