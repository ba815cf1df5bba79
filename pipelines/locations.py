"""Paths and s3:// URLs as users give them."""

from pathlib import Path

from cmi.errors import UserError
from cmi.remote import AnyPath
from pipelines.environment import in_job


def locate(text: str) -> AnyPath:
    """A bucket that is missing or out of reach is refused here, before any work."""
    if text.startswith("s3://"):
        from pipelines.s3 import S3Path  # boto3 is slow to import.

        bucket, _, key = text.removeprefix("s3://").partition("/")
        if "@" in bucket:
            raise UserError("An s3:// URL takes no credentials. Set them in the AWS variables.")
        path = S3Path(bucket, key.strip("/"))
        path.require_reachable()
        return path
    if "://" in text:
        raise UserError(f"{text}: give a path or an s3:// URL.")
    local = Path(text).expanduser()
    if in_job() and not local.is_absolute():
        raise UserError(
            f"{text} would be in the job's own folder, which holds only the code and is deleted with it. "
            "Give --store, --data and other places as s3:// URLs, or as absolute paths on the cluster."
        )
    return local


def absolute(path: AnyPath) -> AnyPath:
    return path.resolve() if isinstance(path, Path) else path
