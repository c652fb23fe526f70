"""S3, and servers that speak it. s3fs lists and writes; ranges use its client, since `cat_file` drops the headers."""

from typing import Any

import fsspec
from fsspec.asyn import sync

from samerun.storage.backends.base import CONNECTIONS, SILENCE_SECONDS
from samerun.storage.backends.generic import FsspecBackend, etag
from samerun.storage.listing import Stamp, changed

_READ_FIELDS = ("SSECustomer", "RequestPayer", "ExpectedBucketOwner", "VersionId")


class S3Backend(FsspecBackend):
    def _connect(self) -> tuple[Any, str]:
        # The retries of botocore, s3fs and ourselves would multiply into minutes.
        ours = {"max_pool_connections": CONNECTIONS, "read_timeout": SILENCE_SECONDS, "retries": {"max_attempts": 0}}
        users = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        system, path = fsspec.url_to_fs(self.url, config_kwargs=ours | users)
        system.retries = 1
        return system, path

    def _fetch(self, name: str, offset: int, length: int, stamp: Stamp) -> bytes:
        data: bytes = sync(self._opened[0].loop, self._get, name, offset, length, stamp)
        return data

    async def _get(self, name: str, offset: int, length: int, stamp: Stamp) -> bytes:
        system, _ = self._opened
        bucket, key, version = system.split_path(self._path_of(name))
        await system.set_session()
        client = await system.get_s3(bucket)
        request = {**system.s3_additional_kwargs, **system.req_kw, **({"VersionId": version} if version else {})}
        request = {field: value for field, value in request.items() if field.startswith(_READ_FIELDS)}
        try:
            answer = await client.get_object(
                Bucket=bucket, Key=key, Range=f"bytes={offset}-{offset + length - 1}", **request
            )
        except client.exceptions.ClientError as error:
            if error.response["Error"].get("Code") in ("NoSuchKey", "InvalidRange"):
                raise changed(self.describe(name)) from None
            raise
        try:
            self._check_answer(name, offset, length, stamp, answer.get("ContentRange"), etag(answer.get("ETag")))
            data: bytes = await answer["Body"].read()
        finally:
            answer["Body"].close()
        return data
