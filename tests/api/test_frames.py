"""`apply`, in a real Jupyter kernel, and the joins that it makes."""

import numpy as np
import pyarrow as pa
import pytest

from shardfleet import ShardfleetError, apply
from shardfleet.api.frame_kinds import frame_of
from shardfleet.api.result import RunResult
from tests.usercode.test_notebooks import kernel_in

CELL = """
import pandas as pd, polars as pl, pyarrow as pa, datasets, shardfleet

def measure(row):
    with open("calls", "a") as calls:
        print(row["text"], file=calls)
    return {"length": len(row["text"])}

def check(data, **keys):
    open("calls", "w").close()
    result = shardfleet.apply(measure, data, output="out", rows={"columns": ["text"]}, **keys)
    assert type(result) is type(data)
    assert list(map(int, map(str, result["length"]))) == [len(str(text)) for text in data["text"]]
    return result, len(open("calls").readlines())

frame = pd.DataFrame({"text": [f"text {n ** 2}" for n in range(300)], "odd": [object()] * 300}).sample(frac=1)
"""


@pytest.mark.slow
def test_a_cell_that_is_run_again_calls_only_the_rows_that_changed(project):
    for library in ("pandas", "polars", "datasets"):
        pytest.importorskip(library)
    with kernel_in(project) as kernel:

        def calls(cell):
            return kernel.run(f"result, calls = {cell}\ncalls").splitlines()[-1]

        assert kernel.run(CELL) == ""
        assert calls("check(frame)") == "300"
        assert kernel.run("result.drop(columns='length').equals(frame)") == "True"
        assert calls("check(frame)") == "0"
        kernel.run("frame.iloc[::30, 0] += '!'; frame = frame.sort_index()")
        assert calls("check(frame)") == "10"
        kernel.run("table = pa.table({'text': list(frame['text'])})")
        for data in ("table", "pl.from_arrow(table)", "datasets.Dataset(table).shuffle()"):
            assert calls(f"check({data})") == "0"
        refusal = kernel.run("check(frame.head(5))")
        assert "out of date" in refusal and "shardfleet.apply(..., redo_changed=True)" in refusal
        assert calls("check(frame)") == "0"


ROWS = pa.array([0, 2, 2])  # the second row was dropped, and the third made two
RESULTS = pa.table({"n": [2**60 + 1, None, 5], "text": ["A", "C", "CC"], "vector": [[1.0], [2.0], [3.0]]})
JOINED = [
    {"id": id, "text": text, "n": n, "vector": vector}
    for id, (n, text, vector) in zip([7, 9, 9], zip(*RESULTS.to_pydict().values(), strict=True), strict=True)
]
DATA = {"id": [7, 8, 9], "text": ["a", "b", "c"]}


@pytest.mark.parametrize("index", [[2, 0, 1], ["x", "x", "x"], [("a", 1), ("b", 1), ("a", 1)]])
def test_pandas_keeps_any_index(index):
    pd = pytest.importorskip("pandas")
    data = pd.DataFrame(DATA, pd.Index(index))
    joined = frame_of(data).joined(ROWS, RESULTS)
    assert joined.index.equals(data.index[[0, 2, 2]])
    assert pa.Table.from_pandas(joined, preserve_index=False).to_pylist() == JOINED
    assert data.to_dict("list") == DATA


def test_arrow_and_polars():
    assert frame_of(pa.table(DATA)).joined(ROWS, RESULTS).to_pylist() == JOINED
    pl = pytest.importorskip("polars")
    assert frame_of(pl.DataFrame(DATA)).joined(ROWS, RESULTS).to_dicts() == JOINED


def test_a_dataset_keeps_its_order_features_and_format():
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"id": [9, 8, 7], "text": ["c", "b", "a"]}).select([2, 1, 0])
    data = data.cast_column("id", datasets.ClassLabel(num_classes=10)).with_format("numpy")
    assert frame_of(data).as_arrow(["text"]).to_pydict() == {"text": DATA["text"]}
    joined = frame_of(data).joined(ROWS, RESULTS)
    assert joined.features["id"] == data.features["id"] and isinstance(joined[0]["vector"], np.ndarray)
    assert joined.with_format(None).to_list() == JOINED


@pytest.mark.parametrize(
    ("data", "keys", "says"),
    [
        ([{"a": 1}], {}, "not a list"),
        (pa.table([[1], [2]], ["a", "a"]), {}, "two columns called `a`"),
        (pa.table(DATA), {"input": "in"}, "takes no `input`"),
        (pa.table(DATA), {"rows": {"columns": ["txet"]}}, "Did you mean `text`"),
    ],
)
def test_what_apply_refuses(tmp_path, data, keys, says):
    with pytest.raises(ShardfleetError, match=says):
        apply("builtins:dict", data, output=tmp_path / "out", **keys)
    assert not (tmp_path / "out").exists()


@pytest.mark.every_version
def test_a_result_opens_as_a_dataset(project, place):
    project.write("in.jsonl", "".join(f'{{"n": {n}}}\n' for n in range(6)))
    project.module("def f(row):\n    return {'half': row['n'] / 2}\n")
    project.configure(input="in.jsonl", each="row", rows={"per_shard": 2}, output=f"{place}/out")
    project.cli("run", "run.toml")
    table = RunResult.of(project.status()).table().to_table()
    assert table.to_pylist() == [{"n": n, "half": n / 2} for n in range(6)]
