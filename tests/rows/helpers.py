import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardfleet.inputs.rows.reader import RowReader
from shardfleet.storage.readers import Readers
from shardfleet.storage.sources import folder_at
from shardfleet.testing import run_shard
from tests.inputs.helpers import jobs_in, run_in


def parquet(path, count=0, row_group_size=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns or {"n": range(count)}), path, row_group_size=row_group_size)
    return path


def jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tar(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def rows_in(path):
    return pq.read_table(path).to_pylist()


def through(handler, path, each="row", *, table=None, fetch=None, concurrency=1, **rows):
    """One shard's result, with its output's rows as `.rows`."""
    result = run_shard(
        handler, path, each=each, rows=rows, table=table or {}, fetch=fetch or {}, concurrency=concurrency
    )
    result.rows = rows_in(result.output)
    return result


def unchanged(row):
    return {}


def shard_rows(path, per_shard, format=None, **table):
    """The rows of each shard, with their places."""
    keys = {
        "each": "row",
        "input": path.name,
        "rows": {"per_shard": per_shard, "format": format},
        "table": table,
    }
    reader = RowReader(folder_at(str(path.parent), Readers()), run_in(path.parent, **keys))
    return [
        [
            pair
            for _, block in reader.blocks(job.inputs, job.fields)
            for pair in zip(block.places, block.rows if type(block.rows) is list else block.rows.to_pylist())  # noqa: B905
        ]
        for job in jobs_in(path.parent, **keys)
    ]


def _reads_null_vectors():
    pq.write_table(pa.table({"vector": pa.array([None, [1]], pa.list_(pa.int8(), 1))}), file := io.BytesIO())
    try:
        return pq.ParquetFile(file).read().num_rows == 2
    except pa.ArrowInvalid:
        return False


needs_null_vectors = pytest.mark.skipif(
    not _reads_null_vectors(), reason="this pyarrow cannot read a null in a list of fixed size from Parquet"
)
