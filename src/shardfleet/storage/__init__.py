"""Folders and buckets: inputs are read from them, and an output location is the truth about its run."""

from shardfleet.model.errors import UsageError
from shardfleet.model.locations import is_remote
from shardfleet.storage.base import Store
from shardfleet.storage.disk import DiskStore


def open_store(location: str) -> Store:
    """The store at an absolute path or an s3:// URL. Nothing is read or written yet."""
    if not is_remote(location):
        return DiskStore(location)
    try:
        from shardfleet.storage.s3 import S3Store
    except ModuleNotFoundError:
        raise UsageError(
            f"{location} needs boto3, which is not installed.", "Run: pip install 'shardfleet[s3]'"
        ) from None
    return S3Store(location)
