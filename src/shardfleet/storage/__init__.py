"""Folders, buckets and URLs. Inputs are read from any of them, and an output is one of the first two."""

from shardfleet.spec.errors import UsageError
from shardfleet.storage.base import Store
from shardfleet.storage.disk import DiskStore
from shardfleet.text.locations import is_remote, is_s3


def open_store(location: str, *, is_input: bool = False) -> Store:
    """The store at an absolute path or an s3:// URL. Nothing is read or written yet."""
    if not is_remote(location):
        return DiskStore(location)
    if not is_s3(location):
        raise UsageError("An output is a folder or an s3:// prefix.", "Other URLs can only be inputs.")
    try:
        from shardfleet.storage.s3 import S3Store
    except ModuleNotFoundError:
        raise UsageError(
            f"{location} needs boto3, which is not installed.", "Run: pip install 'shardfleet[s3]'"
        ) from None
    return S3Store(location, is_input=is_input)
