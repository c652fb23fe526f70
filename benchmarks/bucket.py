"""A read-only S3 server on loopback over a folder. It costs almost nothing, so it hides none of a client's waiting."""

import os
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit


class Bucket(ThreadingHTTPServer):
    """Serves `s3://bucket/`. `sent` has the size of each answer, and `delay` is added to each request."""

    request_queue_size = 256

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.delay, self.sent = Path(root), 0.0, []
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{self.server_port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        time.sleep(self.server.delay)
        url = urlsplit(self.path)
        file = self.server.root / unquote(url.path).removeprefix("/bucket").lstrip("/")
        if "list-type" in url.query:
            self._list(dict(parse_qsl(url.query)))
        elif file.is_file():
            self._send(file)
        else:
            self._start(404, 0)

    do_HEAD = do_GET

    def _send(self, file):
        status = file.stat()
        first, last = map(int, self.headers.get("Range", f"bytes=0-{status.st_size - 1}")[6:].split("-", 1))
        headers = {"ETag": f'"{status.st_mtime_ns}"', "Last-Modified": formatdate(status.st_mtime, usegmt=True)}
        if self.command == "HEAD":
            self._start(200, status.st_size, headers)
            return
        self._start(206, last + 1 - first, headers | {"Content-Range": f"bytes {first}-{last}/{status.st_size}"})
        with open(file, "rb") as opened:
            self.connection.sendfile(opened, first, last + 1 - first)

    def _list(self, query):
        prefix, entries = query.get("prefix", ""), {}
        for file in sorted(filter(Path.is_file, (self.server.root / prefix.rpartition("/")[0]).rglob("*"))):
            key, status = str(file.relative_to(self.server.root)), file.stat()
            if not key.startswith(prefix):
                continue
            if "delimiter" in query and "/" in key[len(prefix) :]:
                folder = key[: key.index("/", len(prefix)) + 1]
                entries[folder] = f"<CommonPrefixes><Prefix>{folder}</Prefix></CommonPrefixes>"
            else:
                fields = f'<Key>{key}</Key><Size>{status.st_size}</Size><ETag>"{status.st_mtime_ns}"</ETag>'
                entries[key] = f"<Contents>{fields}</Contents>"
        body = f"<ListBucketResult><KeyCount>{len(entries)}</KeyCount>{''.join(entries.values())}</ListBucketResult>"
        self._start(200, len(body))
        self.wfile.write(body.encode())

    def _start(self, status, length, headers=()):
        self.server.sent.append(0 if self.command == "HEAD" else length)
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": length}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *arguments):
        pass
