"""Whatever types a run's parts have, they end with one schema and every value, even if the rewrite is killed."""

import hashlib
import secrets
from contextlib import suppress
from unittest import mock

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardfleet.output.fence import fenced_by
from shardfleet.output.fence_disk import DiskFence
from shardfleet.output.fence_s3 import S3Fence
from shardfleet.output.one_schema import widen_parts
from shardfleet.output.part_types import PartTypes
from shardfleet.output.receipts import own_receipts
from shardfleet.output.records import Records
from shardfleet.spec.receipt import adopted
from shardfleet.storage import disk, open_store
from shardfleet.storage.base import Staged
from shardfleet.storage.s3_client import Bucket
from shardfleet.tables import parts, value_types
from tests.rows.helpers import needs_null_vectors
from tests.support import arrow_data
from tests.support.arrow_data import comparable

FAMILIES = [
    [pa.int8(), pa.int32(), pa.int64(), pa.uint8(), pa.uint64(), pa.float32(), pa.float64()],
    [pa.string(), pa.large_string()],
    [pa.timestamp("ms"), pa.timestamp("us"), pa.timestamp("ns")],
    [pa.timestamp("us", "UTC"), pa.timestamp("us", "Europe/Paris")],
    [pa.int32(), pa.decimal128(5, 2), pa.decimal128(12, 4)],
]
SHAPES = [
    [lambda leaf: leaf],
    [pa.list_, pa.large_list, lambda leaf: pa.list_(leaf, 1), lambda leaf: pa.list_(leaf, 2)],
    [
        lambda leaf: pa.struct({"a": leaf}),
        lambda leaf: pa.struct({"c": leaf, "b": leaf}),
        lambda leaf: pa.map_(pa.string(), leaf),
    ],
]


@st.composite
def runs(draw):
    """Parts whose types mostly go together. Now and then one has any type at all."""
    leaves = st.sampled_from([pa.null(), *draw(st.sampled_from(FAMILIES))])
    outer, inner = (st.sampled_from(draw(st.sampled_from(SHAPES))) for _ in range(2))
    related = st.builds(lambda outer, inner, leaf: outer(inner(leaf)), outer, inner, leaves)
    tables = []
    for _ in range(draw(st.integers(2, 5))):
        length = draw(st.integers(0, 3))
        names = draw(st.permutations(["x", "y"]))[: draw(st.integers(1, 2))]
        types = st.one_of(related, related, related, arrow_data.types)
        tables.append(pa.record_batch({name: draw(arrow_data.arrays(draw(types), length)) for name in names}))
    return tables


def commit(records, folder, number, table):
    path, name = records.store.staging("writer", folder) / str(number), f"data/part-{number:08}.parquet"
    written = parts.write_part(path, [table], parts.types_in(table))
    content = {"bytes": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
    origin = {"consumer": "writer", "generation": 0, "types": PartTypes(records).note(written)}
    assert records.store.commit("writer", [Staged(str(path), adopted(str(number), name, content) | origin)])
    return name


class Killed(BaseException):
    pass


def widen(records, names, steps):
    """Killed after so many of the system calls or requests that change the output."""

    def fused(original):
        def call(*arguments, **keys):
            nonlocal steps
            steps -= 1
            if steps < 0:
                raise Killed
            return original(*arguments, **keys)

        return call

    receipts = list(own_receipts(records, set(names)))
    assert len(receipts) == len(names)
    with (
        suppress(Killed),
        fenced_by(
            (S3Fence if records.store.remote else DiskFence)(
                records.store.location, secrets.token_hex(4), lambda: None
            )
        ),
        mock.patch.object(Bucket, "call", fused(Bucket.call)),
        mock.patch("os.replace", fused(disk.os.replace)),
        mock.patch.object(disk.journal, "append", fused(disk.journal.append)),
    ):
        return widen_parts(records, receipts)
    return None


def read_by_each(folder):
    yield pyarrow.dataset.dataset(folder).to_table().to_pylist()
    duckdb, polars = pytest.importorskip("duckdb"), pytest.importorskip("polars")
    yield duckdb.read_parquet(f"{folder}/*.parquet").to_arrow_table().to_pylist()
    yield polars.read_parquet(folder).to_arrow().to_pylist()


@needs_null_vectors
@pytest.mark.parametrize("place", ["disk", pytest.param("s3", marks=pytest.mark.slow)])
@settings(suppress_health_check=list(HealthCheck))
@given(runs(), st.integers(0, 12))
def test_widened_parts_open_everywhere_with_every_value(request, tmp_path_factory, place, tables, steps):
    folder = tmp_path_factory.mktemp("types")
    root = request.getfixturevalue("bucket") if place == "s3" else str(folder)
    records = Records(open_store(f"{root}/{folder.name}"))
    records.store.prepare()
    given_in = {commit(records, folder, number, table): table for number, table in enumerate(tables)}
    while (leftovers := widen(records, given_in, steps)) is None or leftovers.misfits:
        steps = 10**6
        for shard in leftovers.misfits if leftovers else ():
            del given_in[f"data/part-{int(shard):08}.parquet"]
    assert given_in and not leftovers.altered
    with suppress(value_types.MisfitError):  # none is given up if all of them fit together
        widest = {}
        for table in tables:
            widest = value_types.widened_table(widest, parts.types_in(table))
        assert len(given_in) == len(tables)

    (copies := folder / "copies").mkdir()
    for receipt in own_receipts(records, set(given_in)):
        records.store.download(receipt["output"], copy := copies / receipt["output"].removeprefix("data/"))
        assert hashlib.sha256(copy.read_bytes()).hexdigest() == receipt["sha256"]
    assert len({str(pq.read_schema(copy)) for copy in copies.iterdir()}) == 1
    wanted = comparable([row for table in given_in.values() for row in table.to_pylist()])
    for rows in read_by_each(copies):
        assert comparable(rows) == wanted
