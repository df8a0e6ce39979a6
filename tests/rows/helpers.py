import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq

from shardfleet.testing import run_shard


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
