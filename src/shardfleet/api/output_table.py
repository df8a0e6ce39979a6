"""A run's output as a pyarrow dataset."""

import os

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs

from shardfleet.output.pipeline import served_records
from shardfleet.output.records import records_of
from shardfleet.spec.errors import UsageError
from shardfleet.text.display import one_line

_FORMATS = {".parquet": "parquet", ".jsonl": "json", ".csv": "csv", ".arrow": "arrow"}


def table_of(output: str) -> ds.Dataset:
    """The committed outputs, in order. A pipeline's are those of its last step."""
    records = served_records(records_of(output))[-1]
    naming = records.require_run().naming
    committed = records.outputs()
    names = sorted(committed.intersection(shard.output_name(naming) for shard in records.shards()))
    formats = {_FORMATS.get(os.path.splitext(name)[1]) for name in names} or {"parquet"}
    if len(formats) > 1 or None in formats or naming.of_folders:
        raise UsageError(
            f"The outputs in {one_line(output)} are not tables of one format.",
            f"`table()` reads {', '.join(_FORMATS)}.",
        )
    filesystem, folder = _filesystem_of(records.store.location)
    format = formats.pop()
    if format != "parquet":  # whose readers refuse an empty file
        names = [name for name in names if getattr(records.store.stat(name), "size", 0)]
    paths = [f"{folder}/{name}" for name in names]
    dataset = ds.dataset(paths, format=format, filesystem=filesystem)
    if not paths or (format == "parquet" and records.summary() and records.require_run().survey):
        return dataset  # a complete run's parts have one schema
    schemas = [fragment.physical_schema for fragment in dataset.get_fragments()]
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    return ds.dataset(paths, schema, format=format, filesystem=filesystem)


def _filesystem_of(location: str) -> tuple[pyarrow.fs.FileSystem, str]:
    if not location.startswith("s3://"):
        return pyarrow.fs.LocalFileSystem(), location
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    path = location.removeprefix("s3://")
    if endpoint:
        return pyarrow.fs.S3FileSystem(endpoint_override=endpoint), path
    return pyarrow.fs.S3FileSystem(region=pyarrow.fs.resolve_s3_region(path.partition("/")[0])), path
