"""Files on S3 or a compatible server. The AWS variables and profiles say where and as whom."""

import errno
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import boto3
from botocore import exceptions
from botocore.config import Config
from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError

from cmi.errors import UserError
from cmi.files import TRANSFERS
from cmi.remote import Contents, Listed, Remote
from pipelines.node_cache import NodeCache

# boto3 repeats a request that fails, and not one whose answer breaks off.
_READ_ATTEMPTS = 5
_BROKEN_OFF = (
    exceptions.IncompleteReadError,
    exceptions.ResponseStreamingError,
    exceptions.ReadTimeoutError,
    exceptions.FlexibleChecksumError,
)
_PATIENT = Config(connect_timeout=10, read_timeout=20, max_pool_connections=4 * TRANSFERS)
_QUICK = Config(connect_timeout=3, read_timeout=5, retries={"mode": "standard", "total_max_attempts": 3})
_making_a_client = threading.Lock()


@cache
def _client_of(process: int, config: Config) -> Any:
    return boto3.Session().client("s3", config=config)


def _client(config: Config = _PATIENT) -> Any:
    """One for each process: a forked loader that shared its parent's connections would hang."""
    with _making_a_client:
        return _client_of(os.getpid(), config)


def _renew_lock() -> None:
    global _making_a_client
    _making_a_client = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


@dataclass(frozen=True)
class S3Path(Remote):
    bucket: str
    key: str

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, part: str) -> Self:
        return replace(self, key=self._prefix + part) if part else self

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2] or self.bucket

    @property
    def parent(self) -> Self:
        return replace(self, key=self.key.rpartition("/")[0])

    def require_reachable(self) -> None:
        """Says within seconds what other calls would keep trying for a minute."""
        with self._explained():
            _client(_QUICK).list_objects_v2(Bucket=self.bucket, Prefix=self._prefix, MaxKeys=1)

    def exists(self) -> bool:
        try:
            with self._explained():
                return bool(self.key and _client().head_object(**self._object))
        except FileNotFoundError:
            return False

    def files(self) -> Iterator[Listed]:
        with self._explained():
            for found in self._listing("list_objects_v2", "Contents"):
                if not found["Key"].endswith("/"):  # Consoles make such objects to show as folders.
                    yield Listed(found["Key"].removeprefix(self._prefix), found["Size"], found["ETag"])

    def read_bytes(self, at_most: int | None = None) -> bytes:
        return self._get(at_most)[0]

    def read_part(self, start: int, length: int, contents: Contents, again: bool = False) -> bytes:
        kept = NodeCache.configured().read(self, contents, start, length, again)
        return self._get(Range=f"bytes={start}-{start + length - 1}")[0] if kept is None else kept

    def read_with_version(self) -> tuple[bytes, str | None]:
        """The version of a file that is not there is None."""
        try:
            return self._get()
        except FileNotFoundError:
            return b"", None

    def write_bytes(self, data: bytes) -> None:
        with self._explained():
            _client().put_object(**self._object, Body=data)

    def write_if_unchanged(self, data: bytes, version: str | None) -> str | None:
        """The new version, or None if another writer came first. No other writer may have the same data."""
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        with self._explained():
            try:
                return _client().put_object(**self._object, Body=data, **condition)["ETag"]
            except exceptions.ClientError as error:
                if _status(error) not in (404, 409, 412):
                    raise
        # The other writer may be this one, if boto3 lost the answer and asked again.
        found, version = self.read_with_version()
        return version if found == data else None

    def upload(self, source: Path) -> None:
        with self._explained(), source.open("rb") as file:
            _client().upload_fileobj(file, self.bucket, self.key)

    def download(self, target: Path) -> None:
        with self._explained(), target.open("r+b" if target.exists() else "wb") as file:
            _client().download_fileobj(self.bucket, self.key, file)

    def unlink(self, missing_ok: bool = True) -> None:
        with self._explained():
            _client().delete_object(**self._object)

    def discard_unfinished(self) -> None:
        with self._explained():
            for upload in self._listing("list_multipart_uploads", "Uploads"):
                _client().abort_multipart_upload(
                    Bucket=self.bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                )

    @property
    def _object(self) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.key}

    @property
    def _prefix(self) -> str:
        return self.key and f"{self.key}/"

    def _listing(self, call: str, field: str) -> Iterator[dict[str, Any]]:
        for page in _client().get_paginator(call).paginate(Bucket=self.bucket, Prefix=self._prefix):
            yield from page.get(field, ())

    def _get(self, at_most: int | None = None, **options: str) -> tuple[bytes, str]:
        with self._explained():
            for _ in range(_READ_ATTEMPTS):
                answer = _client().get_object(**self._object, **options)
                if at_most is not None and answer["ContentLength"] > at_most:
                    answer["Body"].close()
                    raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), str(self))
                try:
                    return answer["Body"].read(), answer["ETag"]
                except _BROKEN_OFF as error:
                    last = error
            raise last

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            code = error.response.get("Error", {}).get("Code")
            if code == "NoSuchBucket":
                raise UserError(f"{self}: there is no bucket {self.bucket}. Create it.") from None
            if _status(error) == 404:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None
            # The server's own words may quote the request, with its keys.
            said = f"{self}: S3 answered {error.operation_name} with {code}"
            if _status(error) < 500 and _status(error) not in (408, 429):
                raise UserError(f"{said}. Check the AWS credentials, their rights and the region.") from None
            raise ConnectionError(f"{said}, again and again.") from None
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
            raise UserError(
                f"{self} needs credentials. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            ) from None
        except (exceptions.ParamValidationError, exceptions.ProfileNotFound) as error:
            raise UserError(f"{self} cannot be used: {error}") from None
        except (exceptions.BotoCoreError, RetriesExceededError, S3DownloadFailedError) as error:
            cause = getattr(error, "last_exception", error)
            raise ConnectionError(f"{self} cannot be reached: {cause}") from None


def _status(error: exceptions.ClientError) -> int:
    return error.response["ResponseMetadata"]["HTTPStatusCode"]
