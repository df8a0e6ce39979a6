"""A row gets its own result, and a value is written as it was given."""

import datetime as dt
import io
import json
import threading
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from shardfleet import ShardfleetError
from shardfleet.rows import encoder
from shardfleet.rows.copies import copied
from shardfleet.testing import run_shard
from tests.rows.helpers import jsonl, parquet, through, unchanged

STAMP = 1_700_000_000_123_456_789


def written(tmp_path, result, each="batch", count=2):
    result = through(lambda _: result, parquet(tmp_path / "in.parquet", count), each, keep=[])
    return pq.read_table(result.output)["c"].combine_chunks()


def series_cases():
    pd, pl = pytest.importorskip("pandas"), pytest.importorskip("polars")
    stamps = pa.array([STAMP, None], pa.timestamp("ns", "Asia/Tokyo"))
    nested = pa.array([{"a": [2**60 + 1, None]}, None], pa.struct({"a": pa.large_list(pa.int64())}))
    return [
        (pd.Series([2**60 + 1, None], dtype="Int64"), pa.array([2**60 + 1, None])),
        (pd.array([True, None], dtype="boolean"), pa.array([True, None])),
        (pd.Series(stamps.to_pandas()), stamps),
        (pd.Series(["a", np.nan], dtype=object), pa.array(["a", None])),
        (pd.Series([{"a": 1}, pd.NA]), pa.array([{"a": 1}, None])),
        (pd.Series([3, None], dtype="Int8").astype("category"), pa.array([3, None], pa.int8())),
        ([pd.Timestamp(STAMP, tz="Asia/Tokyo"), pd.NaT], stamps),
        ([pd.Timedelta(7), None], pa.array([7, None], pa.duration("ns"))),
        (pl.Series([2**64 - 1, None], dtype=pl.UInt64), pa.array([2**64 - 1, None], pa.uint64())),
        (pl.Series(stamps), stamps),
        (pl.Series(nested), nested),
        (pl.Series(["a", None], dtype=pl.Categorical), pa.array(["a", None], pa.large_string())),
        (pl.Series([1, 2], dtype=pl.Int128), pa.array([1, 2])),
    ]


def test_columns_of_pandas_and_polars_keep_their_nulls_zones_and_digits(tmp_path):
    for given, wanted in series_cases():
        assert written(tmp_path, {"c": given}).equals(wanted), given


def test_a_frame_is_a_result_and_a_series_is_a_list(tmp_path):
    pd, pl = pytest.importorskip("pandas"), pytest.importorskip("polars")
    values = [2**60 + 1, None]
    for frame in (pd.DataFrame({"c": pd.array(values, "Int64")}), pl.DataFrame({"c": values})):
        assert written(tmp_path, frame).to_pylist() == values
        assert written(tmp_path, {"c": frame["c"]}, "row", 1).to_pylist() == [values]
        assert written(tmp_path, {"c": frame}, "row", 1).to_pylist() == [[{"c": one} for one in values]]


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
        (np.ma.array([[1.5, 2], [3, 4]], mask=[[0, 1], [0, 0]]), [[1.5, None], [3, 4]]),
        (np.arange(8).reshape(2, 2, 2).transpose(0, 2, 1), [[[0, 2], [1, 3]], [[4, 6], [5, 7]]]),
        (np.zeros((2, 0)), [[], []]),
        (np.array([1, 2], ">i4"), [1, 2]),
        (np.array(["2026-01-02", "NaT"], "M8[D]"), [dt.date(2026, 1, 2), None]),
        (np.array(["2026-01-02T03:04", "NaT"], "M8[m]"), [dt.datetime(2026, 1, 2, 3, 4), None]),
        (
            np.array([(1, 0.5), (2, 1.5)], [("a", "i2"), ("b", "f4")]),
            [{"a": 1, "b": 0.5}, {"a": 2, "b": 1.5}],
        ),
        (np.array(["a", "bc"]), ["a", "bc"]),
    ],
    ids=lambda value: str(getattr(value, "dtype", "")),
)
def test_numpy_arrays_are_the_same_as_a_column_and_row_by_row(tmp_path, given, wanted):
    assert written(tmp_path, {"c": given}).to_pylist() == wanted
    assert written(tmp_path, {"c": list(given)}).to_pylist() == wanted


def test_torch_tensors_keep_their_shapes_and_values(tmp_path):
    torch = pytest.importorskip("torch")
    tensor = torch.arange(8.0, requires_grad=True).reshape(2, 2, 2)
    for given in (tensor, tensor.bfloat16(), tensor.detach().to_sparse(), list(tensor.half())):
        assert written(tmp_path, {"c": given}).to_pylist() == tensor.tolist()


def test_a_row_that_is_returned_whole_keeps_its_types_and_features(tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["a", "b"]}, "other": {"_type": "ClassLabel"}}
    table = pa.table(
        {
            "label": [0, 1],
            "other": [0, 1],
            "small": pa.array([0.1, None], pa.float32()),
            "map": pa.array([[("a", "b")], []], pa.map_(pa.string(), pa.string())),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8).reshape(2, 2, 2)),
        },
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    pq.write_table(table, path := tmp_path / "in.parquet")
    result = through(lambda row: row | {"other": 7, "copy": row["map"], "seen": row["tensor"]}, path)
    output = pq.read_table(result.output)
    assert output.drop(["other", "copy", "seen"]).equals(pq.read_table(path).drop(["other"]))
    assert output["copy"].to_pylist() == [[("a", "b")], []] and output["seen"][1].as_py() == [[4, 5], [6, 7]]
    assert json.loads(output.schema.metadata[b"huggingface"])["info"]["features"] == {
        "label": features["label"]
    }


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
def test_a_column_stays_in_the_rows_whose_result_lacks_it(tmp_path, suffix):
    results = {"a": {}, "b": {"text": "B"}, "c": {"text": None}}
    path = jsonl(tmp_path / "in.jsonl", [{"text": text} for text in "abca"])
    output = run_shard(lambda row: results[row["text"]], path, each="row", suffix=suffix).output
    rows = map(json.loads, output.open()) if suffix == ".jsonl" else pq.read_table(output).to_pylist()
    assert [row["text"] for row in rows] == ["a", "B", None, "a"]


def test_an_empty_object_stays_empty(tmp_path):
    assert through(unchanged, jsonl(tmp_path / "in.jsonl", [{"meta": {}}])).rows == [{"meta": []}]


@pytest.mark.parametrize("odd_at", [0, 5, 9])
def test_the_odd_value_out_fails_its_row_with_all_of_its_items(tmp_path, odd_at):
    class Twice:
        def prepare(self, row):
            yield from ((row["n"], part) for part in range(2))

        def __call__(self, item):
            return {"answer": ["a"] if item == (odd_at, 1) else "a", "tokens": 3}

    path = parquet(tmp_path / "in.parquet", 10)
    result = through(Twice, path, max_failed_rows=1, count=["tokens"])
    assert [row["n"] for row in result.rows] == [n for n in range(10) if n != odd_at for _ in range(2)]
    assert result.counts == {"rows_in": 10, "rows_out": 18, "rows_failed": 1, "tokens": 54}
    with pytest.raises(
        ShardfleetError, match=rf"row {odd_at}: .*`answer` is list<string>, where others are string"
    ):
        through(Twice, path)


def test_files_whose_types_differ_lose_no_digit(tmp_path):
    parquet(tmp_path / "in/a.parquet", id=[0.5, 1.5])
    parquet(tmp_path / "in/b.parquet", id=[2, 2**53 + 1])
    result = through(unchanged, tmp_path / "in", max_failed_rows=1)
    assert [row["id"] for row in result.rows] == [0.5, 1.5, 2]
    assert result.failed_rows[0][0] == "b.parquet, row 1" and "`id`" in result.failed_rows[0][1]


def test_declared_types_fix_their_columns(tmp_path):
    path = jsonl(tmp_path / "in.jsonl", [{"id": 1, "meta": {"a": 1}}, {"id": "b", "meta": [2]}])
    types = {"id": "string", "meta": "string", "score": "float32", "never": "list<int8>"}
    result = through(lambda row: {"score": 0.5}, path, types=types)
    assert [(row["id"], row["meta"]) for row in result.rows] == [("1", '{"a": 1}'), ("b", "[2]")]
    assert pq.read_schema(result.output).types[2:] == [pa.float32(), pa.list_(pa.int8())]
    with pytest.raises(ShardfleetError, match="`score` does not fit int64"):
        through(lambda row: {"score": 1.5}, path, keep=[], types={"score": "int64"})


def test_a_value_that_python_cannot_hold_fails_its_row(tmp_path):
    days, times = pa.array([1, 10**7, 2, 3], pa.date32()), pa.array([0, 0, 1, 0], pa.time64("ns"))
    result = through(unchanged, parquet(tmp_path / "in.parquet", day=days, time=times), max_failed_rows=2)
    assert [row["day"].day for row in result.rows] == [2, 4]
    assert ["`day`" in result.failed_rows[0][1], "`time`" in result.failed_rows[1][1]] == [True, True]


def test_json_has_no_infinity_so_its_row_fails(tmp_path):
    path = parquet(tmp_path / "in.parquet", x=[1.0, -np.inf])
    result = run_shard(unchanged, path, each="row", suffix=".jsonl", rows={"max_failed_rows": 1})
    assert result.output.read_text() == '{"x":1.0}\n' and "`x` is infinite" in result.failed_rows[0][1]


def test_one_value_too_large_for_parquet_fails_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "MAX_VALUE_BYTES", 1000)
    path = parquet(tmp_path / "in.parquet", size=[900, 2000, 900])
    result = through(lambda row: {"blob": bytes(row["size"])}, path, max_failed_rows=1)
    assert len(result.rows) == 2 and "2 GiB or more" in result.failed_rows[0][1]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_batch_of_over_2_gib_is_written(tmp_path):
    blob = bytes(70 * 2**20)
    result = run_shard(
        lambda batch: {"blob": [blob] * 32}, parquet(tmp_path / "in.parquet", 32), each="batch"
    )
    batches = pq.ParquetFile(result.output).iter_batches(1)
    assert [len(batch["blob"][0].as_buffer()) for batch in batches] == [len(blob)] * 32


def test_a_set_has_no_order_so_it_is_no_column(tmp_path):
    with pytest.raises(ShardfleetError, match="one set as the column `c`"):
        written(tmp_path, {"c": {1, 2}})


def test_a_buffer_that_prepare_fills_again_and_the_call_changes_gives_each_row_its_own(tmp_path):
    class Normalises:
        buffer = np.zeros(2)

        def prepare(self, row):
            self.buffer[:] = row["n"]
            return {"pixels": self.buffer}

        def __call__(self, batch):
            for item in batch:
                item["pixels"] += 1
            if len(batch) > 2:
                raise RuntimeError("CUDA out of memory")
            return {"c": [item["pixels"][0] for item in batch]}

    result = through(Normalises, parquet(tmp_path / "in.parquet", 8), "batch", workers=1)
    assert [row["c"] for row in result.rows] == list(range(1, 9))


def test_a_copy_shares_nothing_that_can_be_changed_and_all_that_is_no_data():
    @dataclass
    class Item:
        parts: list

    lock, cycle = threading.Lock(), []
    cycle.append(cycle)
    item = Item([np.zeros(1), io.BytesIO(b"x"), Image.new("L", (1, 1)), ({"a": [1]},), lock, cycle])
    array, stream, image, (nested,), same_lock, other_cycle = copied(item).parts
    array += 1
    stream.read()
    image.putpixel((0, 0), 9)
    nested["a"].append(2)
    assert (item.parts[0][0], item.parts[1].tell(), item.parts[2].getpixel((0, 0))) == (0, 0, 0)
    assert item.parts[3] == ({"a": [1]},) and same_lock is lock and other_cycle[0] is other_cycle is not cycle
