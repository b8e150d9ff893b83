"""Blob storage on S3.

The usual library for this, s3fs, pins botocore to a few older releases, which would pin the user's
boto3 too.
"""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from postroad.backends.sqs.aws import require_boto
from postroad.backends.sqs.errors import RequestRefused, from_exception
from postroad.core.errors import ConfigError

_URL = re.compile(r"s3://([\w.-]+)(/[^?#@]*)?", re.ASCII)


class S3Files:
    """The part of fsspec's file system interface that `Blobs` uses. Every call blocks.

    A path is a key in the bucket, with a slash in front.
    """

    protocol = ("s3",)

    def __init__(self, url: str) -> None:
        # The error leaves the URL out, because it may contain a secret key.
        if not (parts := _URL.fullmatch(url)):
            raise ConfigError(
                "The blobs URL is not of the form s3://bucket/folder. Give credentials and an"
                " endpoint as for any AWS client, such as by a role and AWS_ENDPOINT_URL."
            )
        require_boto("s3://")
        self._bucket, self.root = parts[1], parts[2] or ""
        self._client_lock = threading.Lock()
        self._client: Any = None

    def pipe_file(self, path: str, data: bytes) -> None:
        with self._request("PutObject") as s3:
            s3.put_object(Bucket=self._bucket, Key=path[1:], Body=data)

    @contextmanager
    def open(self, path: str, mode: str) -> Iterator[Any]:
        with self._request("GetObject") as s3:
            response = s3.get_object(Bucket=self._bucket, Key=path[1:])
            with closing(response["Body"]) as body:
                yield body

    def find(self, folder: str) -> list[str]:
        with self._request("ListBucket") as s3:
            listing = s3.get_paginator("list_objects_v2")
            pages = listing.paginate(Bucket=self._bucket, Prefix=f"{folder[1:]}/")
            return [f"/{each['Key']}" for page in pages for each in page.get("Contents", ())]

    def ls(self, folder: str, detail: bool) -> list[str]:
        """A blob's folder has no subfolders, so this is the same as `find`."""
        return self.find(folder)

    def rm_file(self, path: str) -> None:
        with self._request("DeleteObject") as s3:
            s3.delete_object(Bucket=self._bucket, Key=path[1:])

    def rm(self, folder: str, recursive: bool) -> None:
        for path in self.find(folder):
            self.rm_file(path)

    def invalidate_cache(self) -> None:
        """Nothing is cached."""

    @contextmanager
    def _request(self, action: str) -> Iterator[Any]:
        """Yield the client, and translate the errors of the request that is made with it."""
        try:
            yield self._connect()
        except Exception as cause:
            error = from_exception(f"s3:{action} on s3://{self._bucket}", cause)
            # A client that was created without credentials never looks for them again.
            if type(error) is ConfigError:
                self._client = None
            if isinstance(error, RequestRefused) and error.code == "NoSuchKey":
                raise FileNotFoundError(str(error)) from None
            raise error from None

    def _connect(self) -> Any:
        import botocore.session
        from botocore.config import Config

        with self._client_lock:
            if self._client is None:
                config = Config(
                    connect_timeout=5,
                    read_timeout=10,
                    retries={"mode": "standard", "total_max_attempts": 3},
                    max_pool_connections=100,
                )
                try:
                    self._client = botocore.session.Session().create_client(
                        "s3", region_name=os.environ.get("AWS_REGION") or None, config=config
                    )
                except ValueError:
                    raise ConfigError(
                        "The endpoint of S3 is not a URL. Write AWS_ENDPOINT_URL like"
                        " http://localhost:4566."
                    ) from None
            return self._client
