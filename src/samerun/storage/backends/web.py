"""HTTP and HTTPS. A folder is a URL that ends in a slash and serves an index page.

fsspec gives the session and the user's settings. Its own calls are not used: they drop the headers that show an ignored
Range or a changed file, and start with HEAD, which a presigned URL refuses.
"""

import asyncio
import html
import re
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

import fsspec
from fsspec.asyn import sync

from samerun.core.errors import ReadError
from samerun.storage.backends import faults
from samerun.storage.backends.base import SILENCE_SECONDS, Backend, UrlContents
from samerun.storage.backends.generic import etag
from samerun.storage.listing import Stamp, changed
from samerun.storage.locations import name_of

T = TypeVar("T")

# Index pages often leave out names that start with a dot, and these decide whether a checkpoint is whole.
# Each comes with a pattern of the files that cannot be judged without it, if there are any.
_HIDDEN_NAMES = {
    ".samerun-seal": None,
    ".metadata": r".*\.distcp",
    ".metadata.tmp": None,
    ".metadata.json": r"model_and_optim",
    ".zarray": r"\d+(\.\d+)*",
}
_LINK = re.compile(r"""<a\s[^>]*?href=["']?([^"'\s>]+)""", re.IGNORECASE)
_DEEPEST = 16


class WebBackend(Backend):
    def _connect(self) -> tuple[Any, str]:
        users = fsspec.config.conf.get("http", {}) | fsspec.config.conf.get("https", {})
        # trust_env brings in proxies and ~/.netrc. Quoting a redirect again would break its signature.
        ours = {"trust_env": True, "auto_decompress": False, "requote_redirect_url": False}
        return fsspec.filesystem(self.scheme, client_kwargs=ours | users.get("client_kwargs", {})), self.url

    def _contents(self) -> UrlContents:
        stamp = self._run(self._stamp, "")
        if stamp:
            return UrlContents(True, {name_of(self.url): stamp})
        return UrlContents(False, self._run(self._walk, ""))

    def _one_level(self) -> tuple[list[str], list[str]]:
        if self._run(self._stamp, ""):
            raise ReadError("not a folder", file=self.describe())
        return self._run(self._index, "")

    def _fetch(self, name: str, offset: int, length: int, stamp: Stamp) -> bytes:
        return self._run(self._range, name, offset, length, stamp)

    def _run(self, function: Callable[..., Coroutine[Any, Any, T]], *arguments: Any) -> T:
        result: T = sync(self._opened[0].loop, function, *arguments)
        return result

    async def _range(self, name: str, offset: int, length: int, stamp: Stamp) -> bytes:
        async with self._get(name, f"bytes={offset}-{offset + length - 1}") as answer:
            if answer.status == 416:
                raise changed(self.describe(name))
            content_range = answer.headers.get("Content-Range") if answer.status == 206 else None
            self._check_answer(name, offset, length, stamp, content_range, _version(answer.headers))
            data: bytes = await answer.read()
            return data

    async def _stamp(self, name: str) -> Stamp | None:
        """None for a folder."""
        async with self._get(name, "bytes=0-0") as answer:
            if answer.content_type == "text/html" and not name.endswith((".html", ".htm")):
                if answer.url.path.endswith("/"):
                    return None
                raise ReadError(
                    "the server sent a web page, not a file",
                    file=self.describe(name),
                    fix="Give the link that downloads the file itself; it may need a login.",
                )
            total = re.search(r"/(\d+)$", answer.headers.get("Content-Range", ""))
            if answer.status == 416 or (answer.status == 200 and answer.content_length in (0, 1)):
                return (0 if answer.status == 416 else answer.content_length), _version(answer.headers)
            if answer.status != 206 or not total:
                raise self._ignores_range(name)
            await answer.read()  # or the connection cannot be used again
            return int(total[1]), _version(answer.headers)

    async def _index(self, folder: str) -> tuple[list[str], list[str]]:
        async with self._get(folder) as answer:
            return linked_names(str(answer.url), await answer.text(errors="replace"))

    async def _walk(self, folder: str) -> dict[str, Stamp]:
        if folder.count("/") > _DEEPEST:
            raise ReadError("the index pages lead ever deeper", file=self.describe())
        folders, files = await self._index(folder)
        stamps: dict[str, Stamp] = {}

        async def look(name: str) -> None:
            try:
                stamp = await self._stamp(folder + name)
            except FileNotFoundError:
                reason = "the folder's index page links to it, and it is not there"
                raise ReadError(reason, file=self.describe(folder + name)) from None
            stamps.update({folder + name: stamp} if stamp else await self._walk(f"{folder}{name}/"))

        async def guess(name: str) -> None:
            try:
                stamp = await self._stamp(folder + name)
            except FileNotFoundError:
                return
            except Exception as error:
                # Many servers refuse every name that starts with a dot, whether or not it exists.
                if not faults.is_refusal(error):
                    raise
                if _is_needed(name, [*folders, *files]):
                    raise faults.explain(error, self._url_of(folder + name)) from None
                return
            if stamp:
                stamps[folder + name] = stamp

        async def descend(name: str) -> None:
            stamps.update(await self._walk(f"{folder}{name}/"))

        hidden = [name for name in _HIDDEN_NAMES if name not in files]
        await asyncio.gather(*map(look, files), *map(guess, hidden), *map(descend, folders))
        return stamps

    @asynccontextmanager
    async def _get(self, name: str, byte_range: str | None = None) -> AsyncIterator[Any]:
        import aiohttp
        import yarl

        system, _ = self._opened
        options = {"timeout": aiohttp.ClientTimeout(sock_connect=10, sock_read=SILENCE_SECONDS), **system.kwargs}
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity"}
        if byte_range:
            options["headers"]["Range"] = byte_range
        url = yarl.URL(quote(self._url_of(name), safe="%/:?#[]@!$&'()*+,;="), encoded=True)
        async with (await system.set_session()).get(url, **options) as answer:
            if answer.status in (404, 410):
                raise FileNotFoundError
            if answer.status != 416:
                answer.raise_for_status()
            if answer.headers.get("Content-Encoding", "identity") not in ("", "identity"):
                raise ReadError("the server compresses it, so its ranges cannot be read", file=self.describe(name))
            yield answer


def linked_names(base: str, page: str) -> tuple[list[str], list[str]]:
    """The folders and the files one level below `base` that its index page links to."""
    here = urlsplit(base)
    names = set()
    for link in _LINK.findall(page):
        there = urlsplit(urljoin(base, html.unescape(link)))
        below = re.fullmatch(re.escape(unquote(here.path)) + "([^/]+/?)", unquote(there.path))
        if below and there.netloc == here.netloc and below[1].strip("./"):
            names.add(below[1])
    folders = [name.removesuffix("/") for name in names if name.endswith("/")]
    files = [name for name in names if not name.endswith("/")]
    return folders, files


def _is_needed(hidden: str, listed: list[str]) -> bool:
    pattern = _HIDDEN_NAMES[hidden]
    return pattern is not None and any(re.fullmatch(pattern, name) for name in listed)


def _version(headers: Mapping[str, str]) -> str | None:
    return etag(headers.get("ETag") or headers.get("Last-Modified"))
