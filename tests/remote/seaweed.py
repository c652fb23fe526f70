"""SeaweedFS on loopback: a second S3 server, written by other people, which also checks signatures."""

import functools
import http.client
import os
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, suppress

from werkzeug import Request, Response

from tests.remote.servers import KEY_ID, S3, SECRET

_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class Seaweed(S3):
    def __init__(self):
        with ExitStack() as stack:
            ports = {
                name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in _PORTS
            }
        self._folder = tempfile.TemporaryDirectory()
        settings = {
            **ports,
            "ip": "127.0.0.1",
            "dir": self._folder.name,
            "filer.localSocket": f"{self._folder.name}/filer.sock",
            "s3.localSocket": f"{self._folder.name}/s3.sock",
            "s3.port.iceberg": 0,
            "master.peers": "none",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 32,
        }
        self._process = subprocess.Popen(
            ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in settings.items())],
            cwd=self._folder.name,
            env=os.environ | {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            self._wait_for(ports["s3.port"])
            super().__init__(Request.application(functools.partial(_relay, ports["s3.port"])))
        except BaseException:
            self._process.kill()
            raise

    def stop(self):
        super().stop()
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()

    def _wait_for(self, port):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and self._process.poll() is None:
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                return
            time.sleep(0.2)
        raise RuntimeError("SeaweedFS did not start")


def _relay(port, request):
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        headers = {name: value for name, value in request.headers if name != "Expect"}
        connection.request(request.method, request.environ["RAW_URI"], request.get_data(), headers)
        answer = connection.getresponse()
        response = Response(answer.read(), answer.status)
        response.headers.update({name: value for name, value in answer.getheaders() if name != "Transfer-Encoding"})
        return response
