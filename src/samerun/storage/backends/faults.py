"""Telling transient faults from lasting ones, and wording both without credentials."""

import os
import re
from collections.abc import Iterator
from http import HTTPStatus
from urllib.parse import unquote

from samerun.core.errors import ReadError, RefusedError
from samerun.storage.locations import display, split_query

_LASTING = (PermissionError, IsADirectoryError, NotADirectoryError, NotImplementedError, ValueError, TypeError)
# The cloud libraries are optional, so their classes are known by name.
_LASTING_NAMES = re.compile("Credential|Authentication|Certificate|Profile|Validation|Offline|Redirects")
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_REFUSING_STATUSES = {400, 401, 403}
_SECRET_VARIABLE = re.compile("KEY|SECRET|TOKEN|PASSWORD|CONNECTION_STRING", re.IGNORECASE)
_CREDENTIALS_FIX = "Check the URL, and that the storage's own tools can read it with the credentials of this shell."


class ShortRead(Exception):
    pass


def is_transient(error: BaseException) -> bool:
    status, code = _answer(error)
    if status is not None:
        return status in _TRANSIENT_STATUSES or code == "RequestTimeout"
    return not isinstance(error, _LASTING) and not _LASTING_NAMES.search(type(error).__name__)


def is_refusal(error: BaseException) -> bool:
    return isinstance(error, PermissionError) or _answer(error)[0] in _REFUSING_STATUSES


def explain(error: BaseException, url: str) -> ReadError:
    status, code = _answer(error)
    fix = None
    if status is not None:
        # The server's own text is left out, since it may quote the request's key or signature.
        phrase = next((known.phrase for known in HTTPStatus if known == status), "")
        reason = f"the server answered {status} {phrase}".rstrip() + (f" ({code})" if code else "")
        fix = _CREDENTIALS_FIX if status in (401, 403) else None
    elif type(error).__name__ == "NoCredentialsError":
        reason = "no AWS credentials were found"
        fix = (
            "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; for a public bucket, FSSPEC_S3_ANON=true."
        )
    elif isinstance(error, ShortRead):
        reason = str(error)
    else:
        reason = f"{type(error).__name__}: {_scrubbed(str(error), url)}".removesuffix(": ")
    kind = RefusedError if is_refusal(error) else ReadError
    return kind(reason + ("; trying again did not help" if is_transient(error) else ""), file=display(url), fix=fix)


def _answer(error: BaseException) -> tuple[int | None, str]:
    """The HTTP status and the service's error code. Each library keeps them somewhere else."""
    for link in _chain(error):
        response = getattr(link, "response", None)
        if isinstance(response, dict):
            code = str(response.get("Error", {}).get("Code", ""))
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode"), code if code.isalpha() else ""
        # For a 403, gcsfs raises a bare OSError with no status or errno: only this word shows it.
        if type(link) is OSError and str(link).startswith("Forbidden"):
            return HTTPStatus.FORBIDDEN.value, ""
        # Only gcsfs's `code` is the server's: aiohttp gives a broken connection the code 400.
        field = "code" if type(link).__name__ == "HttpError" else "status_code"
        for status in (getattr(link, "status", None), getattr(link, field, None), getattr(response, field, None)):
            if isinstance(status, int):
                return (status if status >= 300 else None), ""
    return None, ""


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _scrubbed(text: str, url: str) -> str:
    text = re.sub(r"""\w+://[^\s'"]+""", lambda match: display(match[0]), text)
    secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    secrets += re.findall(r"://[^/]*:([^/]*)@", url) + re.findall(r"=([^&]*)", split_query(url)[1])
    for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
        if len(secret) >= 6:
            text = text.replace(secret, "***")
    return " ".join(text.split())[:300]
