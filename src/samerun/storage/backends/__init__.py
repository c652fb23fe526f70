"""One file per way of talking to remote storage. This is the only place that looks at a URL's scheme."""

from samerun.storage.backends.base import Backend
from samerun.storage.backends.generic import FsspecBackend
from samerun.storage.backends.s3 import S3Backend
from samerun.storage.backends.web import WebBackend

__all__ = ["Backend", "backend_for"]

_BY_SCHEME: dict[str, type[Backend]] = {"s3": S3Backend, "s3a": S3Backend, "http": WebBackend, "https": WebBackend}


def backend_for(url: str) -> Backend:
    scheme, _, rest = url.partition("://")
    return _BY_SCHEME.get(scheme.lower(), FsspecBackend)(f"{scheme.lower()}://{rest}")
