"""A real S3 server and a real web server on loopback, behind a layer that counts requests and plants faults."""

import functools
import html
import logging
import os
import threading
from pathlib import Path
from urllib.parse import quote

from werkzeug import Request, Response
from werkzeug.serving import make_server
from werkzeug.utils import redirect, send_file

KEY_ID = "dummy-key-id"
SECRET = "dummy-secret-that-must-not-leak"


def s3_environment(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class Server:
    """`fault(request, forward)` answers each request for file content in the server's place.

    Any request for which `refuses(request)` is true gets a 403.
    """

    def __init__(self, application):
        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self._application = application
        self._server = make_server("127.0.0.1", 0, Request.application(self._answer), threaded=True)
        self.endpoint = f"http://127.0.0.1:{self._server.port}"
        self.reset()
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def reset(self):
        self.fault = None
        self.refuses = lambda request: False
        self.requests = []
        self.sent = []

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, request):
        self.requests.append(request.full_path)
        if self.refuses(request):
            return Response(status=403)
        forward = functools.partial(Response.from_app, self._application, request.environ, buffered=True)
        if request.headers.get("Range") in (None, "bytes=0-0"):
            return forward()
        response = self.fault(request, forward) if self.fault else forward()
        self.sent.append(len(response.data))
        return response


class S3(Server):
    def __init__(self, application=None):
        import boto3
        from moto.server import create_backend_app

        super().__init__(application or create_backend_app("s3"))
        self.environment = s3_environment(self.endpoint)
        self.client = boto3.Session(KEY_ID, SECRET, region_name="us-east-1").client("s3", endpoint_url=self.endpoint)
        self.client.create_bucket(Bucket="bucket")
        self.url = "s3://bucket"

    def put(self, name, data):
        self.client.put_object(Bucket="bucket", Key=name, Body=data)

    def delete(self, name):
        self.client.delete_object(Bucket="bucket", Key=name)


class Folder:
    """Local files, with the same few methods as the servers."""

    def __init__(self, root):
        self.root = Path(root)
        self.url = str(root)

    def put(self, name, data):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        before = path.stat().st_mtime if path.exists() else None
        path.write_bytes(data)
        if before is not None:
            os.utime(path, (before + 2, before + 2))  # whatever the clock's resolution

    def delete(self, name):
        (self.root / name).unlink()


class Web(Server, Folder):
    """Like nginx, its index pages leave out hidden files."""

    def __init__(self, root):
        Folder.__init__(self, root)
        Server.__init__(self, Request.application(self._serve))
        self.url = self.endpoint

    def _serve(self, request):
        path = self.root / request.path.lstrip("/")
        if path.is_file():
            return send_file(path, request.environ, mimetype="application/octet-stream")
        if not path.is_dir():
            return Response(status=404)
        if not request.path.endswith("/"):
            return redirect(quote(request.path) + "/")
        names = [child.name + "/" * child.is_dir() for child in path.iterdir() if not child.name.startswith(".")]
        links = [f'<a href="{quote(name)}">{html.escape(name)}</a>' for name in names]
        return Response(['<a href="../">..</a><a href="?C=N;O=D">Name</a>', *links], mimetype="text/html")


def upload(place, local, prefix):
    """Copy a local file or folder, and return its URL."""
    local = Path(local)
    for file in [local] if local.is_file() else filter(Path.is_file, local.rglob("*")):
        place.put(f"{prefix}/{file.relative_to(local.parent)}", file.read_bytes())
    return f"{place.url}/{prefix}/{local.name}"


def failing(times, fault):
    """`fault` for the first few requests, and honest answers after them."""
    left = iter(range(times))
    return lambda request, forward: forward() if next(left, None) is None else fault(request, forward)


def status(code):
    body = f"<Error><Code>Refused</Code><Message>for the key {SECRET}</Message></Error>"
    return lambda request, forward: Response(body, status=code)


def short_body(request, forward):
    """A well-formed answer that holds half of what was asked for."""
    response = forward()
    response.data = response.data[: len(response.data) // 2]
    return response


def dropped_connection(request, forward):
    response = forward()
    length = len(response.data)
    response.data = response.data[: length // 2]
    response.content_length = length
    return response


def ignored_range(request, forward):
    del request.environ["HTTP_RANGE"]
    return forward()


def shifted_range(request, forward):
    """The right number of bytes, from the start of the file."""
    start, stop = request.range.ranges[0]
    request.environ["HTTP_RANGE"] = f"bytes=0-{stop - start - 1}"
    return forward()
