"""Reading inputs from folders, buckets and URLs, and keeping an output in a folder or a bucket.

base        the Reader and Store interfaces
readers     picks the reader for a path or a URL
layout      where this host finds a run's inputs
sources     a run's inputs as one reader
disk        a store in a local or NFS folder
durable     fsync, and atomic links and renames
journal     receipts on disk
s3          a store in a bucket
s3_client   requests to a bucket, and their errors
s3_reader   lists and downloads objects
s3_upload   uploads objects, whole or in parts
downloads   resumes remote reads, and keeps each to one version
retries     retries a request, with backoff
pauses      waits that a server has asked for
ranges      a remote file to seek in
parallel    many small requests at once
web         reads http:// and https:// URLs
addresses   which URLs are never fetched
drivers     reads other URLs, through fsspec
hub         reads hf:// URLs
commits     the commit that each Hub branch stands for
"""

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
