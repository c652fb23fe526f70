"""Paths and URLs as text. Nothing here touches storage."""

import os
import re

Location = str | os.PathLike[str]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
# Only these carry a query. In an object store, "?" and "#" are part of a key.
_WITH_QUERY = re.compile(r"(https?://[^?#]*)(.*)", re.IGNORECASE | re.DOTALL)
_PASTED_TOKEN = re.compile(r"\?(?!versionId=)[\w-]+=.*", re.DOTALL)
# In abfs://container@account the part before "@" is no secret, so other schemes lose only a user with a password.
_USER = re.compile(r"(?i)(?:(?<=http://)|(?<=https://))[^/\s]*@|(?<=://)[^/\s:]*:[^/\s]*@")


def is_url(location: Location) -> bool:
    return _URL.match(os.fspath(location)) is not None


def display(location: Location) -> str:
    """The location less its credentials: the only form that may go into a report or a file."""
    text = os.fspath(location)
    return _USER.sub("", _PASTED_TOKEN.sub("", split_query(text)[0])) if is_url(text) else text


def name_of(location: Location) -> str:
    """The last part of a location."""
    text = os.fspath(location)
    if not is_url(text):
        return os.path.basename(os.path.abspath(text))
    from urllib.parse import unquote

    name = display(text).rstrip("/").rpartition("/")[2]
    return unquote(name) if _WITH_QUERY.match(text) else name


def parent(location: Location) -> str:
    """The folder that holds a file or folder. A root is its own parent."""
    text = os.fspath(location)
    if not is_url(text):
        folder, name = os.path.split(text.rstrip("/") or text)
        return os.path.join(text, "..") if name in (".", "..") else folder or "."
    url, query = split_query(text)
    scheme, _, path = url.partition("://")
    folder, slash, _ = path.rstrip("/").rpartition("/")
    return f"{scheme}://{folder or '/'}{query}" if slash else text


def join(location: Location, name: str) -> str:
    """The location of `name`, a relative POSIX path, in a folder."""
    text = os.fspath(location)
    if not is_url(text):
        return os.path.join(text, name)
    url, query = split_query(text)
    if _WITH_QUERY.match(text):
        from urllib.parse import quote

        name = quote(name, errors="surrogateescape")
    return f"{url.removesuffix('/')}/{name}{query}"


def split_query(url: str) -> tuple[str, str]:
    match = _WITH_QUERY.match(url)
    return (match[1], match[2]) if match else (url, "")
