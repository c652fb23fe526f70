"""A server that misbehaves gives the right bytes or an error, never other bytes."""

import random
import socket
import threading
import time

import pytest
from werkzeug import Request, Response

from samerun.core.errors import ReadError
from samerun.core.source import Range
from samerun.storage import open_store, remote
from samerun.storage.backends import base, faults
from tests.remote import servers

DATA = random.Random(0).randbytes(3 << 20)
SPAN = Range("data.bin", 100_000, 200_000)
EXPECTED = DATA[100_000:300_000]
PASSING = {
    "500": servers.status(500),
    "503": servers.status(503),
    "429": servers.status(429),
    "short": servers.short_body,
    "dropped": servers.dropped_connection,
}


@pytest.fixture
def store(server, prefix):
    server.put(f"{prefix}/data.bin", DATA)
    store = open_store(f"{server.url}/{prefix}/data.bin")
    server.reset()
    return store


@pytest.mark.parametrize("fault", PASSING)
def test_a_passing_fault_is_retried_and_a_lasting_one_is_an_error(server, store, fault):
    server.fault = servers.failing(3, PASSING[fault])
    assert store.preload([SPAN]).read(*SPAN) == EXPECTED
    assert len(server.requests) == 4

    server.reset()
    server.fault = PASSING[fault]
    with pytest.raises(ReadError, match=r"data\.bin: .*trying again did not help") as caught:
        store.preload([SPAN]).read(*SPAN)
    assert len(server.requests) == 1 + len(base.PAUSES)
    assert servers.SECRET not in str(caught.value)


def test_an_outage_is_waited_for_once_and_its_end_is_noticed(server, store):
    server.fault = servers.status(503)
    for _ in range(3):
        with pytest.raises(ReadError):
            store.read(*SPAN)
    assert len(server.requests) == len(base.PAUSES) + 3
    server.fault = None
    assert store.read(*SPAN) == EXPECTED


def test_a_server_that_falls_silent_is_asked_again(web, prefix, monkeypatch):
    web.put(f"{prefix}/data.bin", DATA)
    store, finished = open_store(f"{web.url}/{prefix}/data.bin"), threading.Event()
    monkeypatch.setattr("samerun.storage.backends.web.SILENCE_SECONDS", 0.5)
    web.reset()
    web.fault = servers.failing(1, lambda request, forward: (finished.wait(), forward())[1])
    assert store.read(*SPAN) == EXPECTED
    finished.set()
    while len(web.sent) < len(web.requests):  # or a late answer would be counted in the next test
        time.sleep(0.01)


def test_a_refusal_is_not_retried(server, store):
    server.fault = servers.status(403)
    with pytest.raises(ReadError, match="403 Forbidden") as caught:
        store.read(*SPAN)
    assert len(server.requests) == 1
    assert "credentials" in caught.value.fix


@pytest.mark.parametrize("server", ["s3", "web"], indirect=True)  # SeaweedFS would notice: Range is signed
@pytest.mark.parametrize("fault", [servers.ignored_range, servers.shifted_range])
def test_a_range_that_is_not_the_one_asked_for(server, store, fault):
    server.fault = fault
    with pytest.raises(ReadError, match="ignores Range"):
        store.read(*SPAN)


def test_a_change_shows_in_the_very_next_answer(server, prefix, store):
    server.put(f"{prefix}/data.bin", DATA[::-1])
    with pytest.raises(ReadError, match="changed while"):
        store.read(*SPAN)


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (lambda: Response(DATA), "ignores Range"),
        (lambda: Response("<html>Log in</html>", mimetype="text/html"), "a web page"),
        (lambda: Response(b"x", 206, {"Content-Range": "bytes 0-0/9", "Content-Encoding": "gzip"}), "compresses"),
    ],
)
def test_a_web_server_that_cannot_serve_ranges_is_refused_on_opening(web, response, message):
    other = servers.Server(Request.application(lambda request: response()))
    try:
        with pytest.raises(ReadError, match=message):
            open_store(f"{other.endpoint}/model.pt")
    finally:
        other.stop()


def test_a_signed_url_is_sent_as_it_is_and_never_shown(web, prefix):
    web.put(f"{prefix}/data.bin", DATA)
    query = f"?X-Amz-Credential=a%2Fb&X-Amz-Signature={servers.SECRET}"
    store = open_store(web.url.replace("//", f"//me:{servers.SECRET}@") + f"/{prefix}/data.bin{query}")
    assert store.read(*SPAN) == EXPECTED
    assert all(request.endswith(query) for request in web.requests)
    assert store.location == store.describe("data.bin") == f"{web.url}/{prefix}/data.bin"


def test_a_server_that_is_down(web):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(ReadError, match="Cannot connect") as caught:
            open_store(f"http://127.0.0.1:{reserved.getsockname()[1]}/a.pt?token={servers.SECRET}")
    assert servers.SECRET not in str(caught.value)


def test_a_library_message_loses_its_secrets(monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "key-from-the-shell")
    error = OSError("bad key-from-the-shell at 'https://u:p@host/a?sig=from-a-redirect' for from-the-url")
    message = str(faults.explain(error, "https://host/a?token=from-the-url"))
    assert message.startswith("https://host/a: OSError: bad *** at 'https://host/a' for ***")


def test_two_versions_of_one_object_are_told_apart(s3):
    s3.client.create_bucket(Bucket="versioned")
    s3.client.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
    versions = [s3.client.put_object(Bucket="versioned", Key="a.pt", Body=body)["VersionId"] for body in (b"1", b"22")]
    stores = [open_store(f"s3://versioned/a.pt?versionId={version}") for version in versions]
    assert [store.read("a.pt") for store in stores] == [b"1", b"22"]


def test_folder_markers_are_not_files(s3, prefix):
    for name, data in {"v1.0": b"", "v1.0/": b"", "v1.0/sub/": b"", "v1.0/a": b"a"}.items():
        s3.put(f"{prefix}/{name}", data)
    assert open_store(f"{s3.url}/{prefix}/v1.0").files() == {"a": 1}


def test_neighbours_are_fetched_as_one(server, store):
    spans = [Range("data.bin", offset, 4000) for offset in range(0, 2 << 20, 4096)]
    preloaded = store.preload(spans)
    assert all(preloaded.read(*span) == DATA[span.offset :][:4000] for span in spans)
    assert len(server.requests) == 1


def test_far_ranges_are_fetched_at_once(server, store):
    spans = [Range("data.bin", offset, 100) for offset in range(0, 3 << 20, 1 << 18)]
    together = threading.Barrier(len(spans), timeout=60)
    server.fault = lambda request, forward: (together.wait(), forward())[1]
    preloaded = store.preload(spans)
    assert [preloaded.read(*span) for span in spans] == [DATA[span.offset :][:100] for span in spans]
    assert not together.broken


def test_a_preload_past_its_memory_bound_still_reads(server, store, monkeypatch):
    monkeypatch.setattr(remote, "_MOST_PRELOADED_BYTES", 1 << 20)
    spans = [Range("data.bin", 0, 1 << 20), Range("data.bin", 2 << 20, 1 << 20)]
    preloaded = store.preload(spans)
    assert preloaded.read(*spans[0]) == DATA[: 1 << 20]
    assert sum(server.sent) == 1 << 20
    assert preloaded.read("data.bin") == DATA


def test_a_stream_of_small_reads_takes_few_requests_and_each_byte_once(server, store):
    assert b"".join(store.read("data.bin", offset, 4096) for offset in range(0, len(DATA), 4096)) == DATA
    assert len(server.requests) <= 8
    assert sum(server.sent) == len(DATA)


def test_a_small_file_is_fetched_once(server, prefix):
    server.put(f"{prefix}/small", DATA[:100_000])
    store = open_store(f"{server.url}/{prefix}/small")
    for span in (Range("small", 0, 8), Range("small", 99_000, 1000), Range("small", 50_000, 8)):
        assert store.preload([span]).read(*span) == DATA[span.offset :][: span.length]
    assert server.sent == [100_000]


def test_a_long_read_is_split(web, prefix):
    web.put(f"{prefix}/log", DATA * 7)
    assert open_store(f"{web.url}/{prefix}/log").read("log", 5) == (DATA * 7)[5:]
    assert len(web.sent) == 3


def test_the_bare_forbidden_of_gcsfs_is_not_retried():
    assert not faults.is_transient(OSError("Forbidden: b/bucket/o/model.pt"))
    assert faults.is_transient(OSError("Connection reset by peer"))
