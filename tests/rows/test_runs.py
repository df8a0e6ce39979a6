"""Row handlers in whole runs, on real servers."""

import gzip
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardfleet import ShardfleetError
from shardfleet.spec.busy import verdict
from shardfleet.storage import open_store
from shardfleet.views.metrics.exporter import Reading, exposition
from tests.rows.helpers import jsonl, parquet, rows_in
from tests.storage.http_proxy import HttpProxy
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def set_up(project, source, count=0, each="batch", **keys):
    project.module(source)
    project.configure(**{"handler": "h.py:Model", "each": each, "input": "in"} | keys)
    if count:
        parquet(project.folder / "in/a.parquet", count)


def column(project, name="n"):
    files = sorted((project.out / "data").iterdir())
    return [value for file in files for value in pq.read_table(file)[name].to_pylist()]


FIVE_BAD = """
    class Model:
        def __init__(self):
            note("built")

        @staticmethod
        def prepare(row, crash_at):
            if not os.path.exists(HERE / "mended"):
                if row["n"] == crash_at:
                    os.kill(os.getpid(), signal.SIGSEGV)
                if row["n"] in (0, 5000):
                    raise ValueError(f"cannot decode picture {row['n']}")
            return row["n"]

        def __call__(self, batch):
            if {4321, 9999} & set(batch) and not os.path.exists(HERE / "mended"):
                raise RuntimeError("bad shape")
            return {"twice": [2 * n for n in batch]}
"""


def test_five_bad_rows_are_left_out_named_and_redone(project):
    rows = {"pool": "processes", "workers": 2, "max_failed_rows": 2, "per_shard": 2500}
    set_up(project, FIVE_BAD, 10_000, rows=rows, params={"crash_at": 777})
    summary = project.cli("run", "run.toml").stdout
    bad = [0, 777, 4321, 5000, 9999]
    assert column(project, "twice") == [2 * n for n in range(10_000) if n not in bad]
    assert len(project.notes("built")) == 1 and "Left out 5 failed rows" in summary
    assert project.status().counts == {"rows_in": 10_000, "rows_out": 9995, "rows_failed": 5}
    lines = [json.loads(line) for line in project.cli("failures", "out", "--json").stdout.splitlines()]
    assert sorted((line["shard"], line["row"]) for line in lines) == [
        (f"part-{n // 2500:08}", f"a.parquet, row {n}") for n in bad
    ]
    text = project.cli("failures", "out").stdout
    assert (
        "2 rows: ValueError: cannot decode" in text
        and "1 row: The `prepare` process was killed by SIGSEGV" in text
    )

    project.write("mended", "")
    assert "Requeued 4 shards" in project.cli("redo", "out", "--failed-rows").stdout
    project.cli("run", "run.toml")
    assert (
        column(project) == list(range(10_000)) and "No shard or row" in project.cli("failures", "out").stdout
    )


def test_without_max_failed_rows_the_error_names_the_row_and_the_key(project):
    set_up(project, FIVE_BAD, 200, params={"crash_at": -1}, rows={"per_shard": 100}, max_attempts=2)
    text = project.cli("run", "run.toml", expect=4).stdout
    assert "max_failed_rows is 0. a.parquet, row 0: ValueError: cannot decode picture 0" in text
    assert project.outputs() == ["data/part-00000001.parquet"] and len(project.notes("built")) == 1
    [line] = project.cli("failures", "out", "--json").stdout.splitlines()
    assert json.loads(line)["shard"] == "part-00000000" and json.loads(line)["row"] is None


@pytest.mark.parametrize(
    ("result", "words"),
    [
        ("[{}] * 3", "3 results for a batch of 32"),
        ("[row['m'] for row in batch]", "asks for `m`, and the rows have n"),
    ],
)
def test_a_broken_recipe_stops_the_run_at_once(project, result, words):
    set_up(project, f"def Model(batch):\n    return {result}", 20_000, rows={"max_failed_rows": "50%"})
    assert words in project.cli("run", "run.toml", expect=5).stdout
    assert project.status().state == "blocked" and not project.records.failure_keys()


def test_another_consumer_resumes_a_killed_shard_from_its_checkpoint(project):
    source = """
        def Model(batch):
            note("call", first=batch[0]["n"])
            if batch[0]["n"] == 7300:
                gate()
            return {"by": [os.getppid()] * len(batch)}
    """
    set_up(
        project,
        source,
        10_000,
        rows={"per_shard": 10_000, "batch_size": 100, "checkpoint_every": 0},
        stale_after=2,
    )
    project.publish()
    project.consume()

    def has_checkpoint():
        saved = [path.read_text() for path in project.out.glob("_shardfleet/checkpoints/*.json")]
        return saved and json.loads(saved[0])["counts"]["rows_in"] == 7300

    wait_for(has_checkpoint, "a checkpoint of 7,300 rows")
    project.kill_everything()
    project.open_gate()
    project.consume().finish()
    assert [call["first"] for call in project.notes("call")] == [
        *range(0, 7400, 100),
        *range(7300, 10_000, 100),
    ]
    makers = column(project, "by")
    assert column(project) == list(range(10_000)) and makers == makers[:1] * 7300 + makers[-1:] * 2700
    assert project.status().counts["rows_out"] == 10_000 and makers[0] != makers[-1]


def test_a_batch_too_large_for_the_card_shrinks_and_no_shard_restarts(project):
    source = """
        def Model(batch):
            note("call", size=len(batch))
            if len(batch) > 10:
                raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
            return [{} for _ in batch]
    """
    set_up(project, source, 640)
    project.cli("run", "run.toml")
    assert [call["size"] for call in project.notes("call")] == [32, 16] + [8] * 80
    assert {(one["batch_size"], one["attempt"]) for one in project.receipts().values()} == {(8, 1)}
    assert column(project) == list(range(640)) and not project.status().retries


def test_async_slots_stay_full_across_shards_and_a_lost_race_keeps_the_model(project):
    source = """
        import asyncio

        class Model:
            def __init__(self):
                note("built")
                self.barrier = asyncio.Barrier(256)

            async def __call__(self, row):
                if row["n"] < 256:
                    await self.barrier.wait()
                if row["n"] == 999 and not (HERE / "redone").exists():
                    note("stuck")
                    await asyncio.Event().wait()
                return {"m": row["n"]}
    """
    set_up(project, source, 1000, each="row", concurrency=256, rows={"per_shard": 50})
    command = project.start("run", "run.toml")
    project.wait_status(
        lambda status: status.shards.done == 19 and project.notes("stuck"), "all but the last"
    )
    project.write("redone", "")
    project.cli("redo", "out", "part-00000019")
    command.finish()
    assert column(project, "m") == list(range(1000)) and len(project.notes("built")) == 1


@pytest.mark.parametrize("stage", ["prepare", "call"])
def test_code_that_hangs_is_a_stall_and_gets_a_new_process(project, stage):
    source = """
        class Model:
            def __init__(self, stage):
                note("built")
                self.stage = stage

            def step(self, stage, n):
                if (stage, n) == (self.stage, 32) and not (HERE / "hung").exists():
                    (HERE / "hung").touch()
                    gate("never")

            def prepare(self, row):
                self.step("prepare", row["n"])
                return row["n"]

            def __call__(self, batch):
                self.step("call", batch[0])
                return [{} for _ in batch]
    """
    set_up(project, source, 100, stall_timeout=1, params={"stage": stage}, rows={"workers": 1})
    project.cli("run", "run.toml")
    assert column(project) == list(range(100)) and len(project.notes("built")) == 2


SPARSE = """
    def Model(row):
        n = row["n"]
        return None if n < 10 or 30 <= n < 40 else {"late": n if n >= 40 else None, "never": None, "tags": []}
"""


def test_every_reader_opens_the_data_though_the_first_shards_are_empty_or_null(project, monkeypatch):
    set_up(project, SPARSE, each="row", rows={"per_shard": 10})
    jsonl(project.folder / "in/a.jsonl", [{"n": n} | ({"extra": 0.5} if n == 49 else {}) for n in range(50)])
    project.cli("run", "run.toml")
    data = project.out / "data"
    types = {"n": pa.int64(), "late": pa.int64(), "never": pa.string()}
    assert [pq.read_schema(file) for file in data.iterdir()] == [
        pa.schema(types | {"tags": pa.list_(pa.string()), "extra": pa.float64()})
    ] * 5
    assert project.status().counts["rows_in"] == 50 and not project.status().retries
    wanted = [None] * 20 + list(range(40, 50))

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    datasets, duckdb, pd, pl = map(pytest.importorskip, ("datasets", "duckdb", "pandas", "polars"))
    import pyarrow.dataset

    assert pyarrow.dataset.dataset(data).to_table()["late"].to_pylist() == wanted
    assert [None if pd.isna(one) else one for one in pd.read_parquet(data)["late"]] == wanted
    assert pl.read_parquet(data)["late"].to_list() == wanted
    assert [one for (one,) in duckdb.read_parquet(str(data)).select("late").fetchall()] == wanted
    assert list(datasets.load_dataset(str(data), cache_dir=project.folder / "hf")["train"]["late"]) == wanted


def test_added_inputs_come_last_and_a_file_that_shrinks_leaves_no_old_rows(project):
    set_up(project, "def Model(row):\n    return {}", each="row", rows={"per_shard": 4})
    jsonl(project.folder / "in/m.jsonl", [{"n": n} for n in range(10)])
    project.cli("run", "run.toml")
    jsonl(project.folder / "in/m.jsonl", [{"n": n} for n in range(20, 23)])
    (project.folder / "in/a.jsonl.gz").write_bytes(
        gzip.compress(b"".join(b'{"n": %d}\n' % n for n in range(99)))
    )
    assert "has changed" in project.cli("run", "run.toml", expect=2).stderr
    project.cli("redo", "run.toml", "--changed")
    project.cli("run", "run.toml")
    assert (
        column(project) == [20, 21, 22, *range(99)]
        and "4 outputs verified" in project.cli("verify", "out").stdout
    )


def test_a_compressed_file_is_one_shard_and_a_notice_says_so(project, caplog):
    set_up(project, "def Model(row):\n    return {}", each="row", input="a.csv.gz")
    (project.folder / "a.csv.gz").write_bytes(
        gzip.compress(b"n\n" + b"".join(b"%d\n" % n for n in range(999)))
    )
    assert project.publish(consumers=1).status.shards.total == 1 and "compressed" not in caplog.text
    project.configure(output="other")
    project.publish(consumers=2)
    assert "cannot be cut into shards (a.csv.gz), so at most 1 consumer" in caplog.text


def test_the_first_shard_is_prepared_while_the_model_loads_and_a_slow_prepare_is_named(project):
    source = """
        class Model:
            def __init__(self):
                gate("prepared")

            @staticmethod
            def prepare(row):
                note("prepare", n=row["n"])
                (HERE / "gate-prepared").touch()
                time.sleep(0.02)

            def __call__(self, batch):
                return [{} for _ in batch]
    """
    set_up(project, source, 150, rows={"workers": 1, "batch_size": 5})
    summary = project.cli("run", "run.toml").stdout
    assert [row["n"] for row in project.notes("prepare")] == list(range(150))
    assert "bottleneck: prepare" in summary and "Raise `workers`" in summary
    status = project.status()
    assert status.bottleneck == "prepare" and status.busy < 0.5
    page = exposition(Reading(True, True, [status]), monitor_healthy=True).decode()
    assert 'shardfleet_bottleneck{activity="prepare"' in page and "shardfleet_busy_ratio{" in page


def test_busy_and_bottleneck_are_null_until_measured_and_shard_handlers_have_them_too(project):
    project.setup(2, 'gate("go")', concurrency=4)
    assert project.publish().status.busy is None and verdict({}) == (None, None)
    project.consume()
    status = project.wait_status(lambda s: s.busy and 0.45 < s.busy <= 0.5, "two of four slots to be busy")
    assert status.bottleneck == "queue"


def test_a_bucket_is_read_by_ranges_and_only_in_the_wanted_columns(project, bucket, minio, monkeypatch):
    path = parquet(
        project.folder / "a.parquet",
        row_group_size=50,
        n=range(200),
        blob=[os.urandom(20_000) for _ in range(200)],
    )
    store = open_store(bucket)
    store.write("in/a.parquet", path)
    for number in range(3):
        store.write(f"in/clips/{number}.txt", b"clip %d" % number)
    rows = {"columns": ["n"], "per_shard": 80, "max_failed_rows": "100%"}
    source = "def Model(row):\n    return {'text': row['file'].read_text()}"
    set_up(
        project,
        source,
        each="row",
        input=f"{bucket}/in/*.parquet",
        output=f"{bucket}/out",
        rows=rows,
        table={"file": "clips/{n}.txt"},
    )
    with HttpProxy(minio.env["AWS_ENDPOINT_URL"], monkeypatch) as proxy:
        project.cli("run", "run.toml")
    ranges = [
        one.headers["range"][6:].split("-")
        for one in proxy.requests
        if (one.method, one.path[-9:]) == ("GET", "a.parquet")
    ]
    hashed = 3 * 256 * 1024  # by the publish, to know copies of it
    assert sum(int(end) - int(start) for start, end in ranges) - hashed < path.stat().st_size / 10
    store.download("out/data/part-00000000.parquet", path)
    assert rows_in(path) == [{"n": n, "text": f"clip {n}"} for n in range(3)]
    assert len(project.cli("failures", "run.toml", "--json").stdout.splitlines()) == 197


def test_try_prints_the_first_rows_and_commits_nothing(project):
    project.module("def f(row):\n    return {'loud': row['text'].upper() + '\\x1b[2J'}")
    project.write("in.csv", "id;text\n1;a\n2;b\n")
    flags = ["--handler", "h.py:f", "--each", "row", "--input", "in.csv", "--output", "out"]
    text = project.cli("try", *flags, "--rows", "keep=id", "--table", "delimiter=;").stdout
    assert "First rows\n  id: '1', loud: 'A\\x1b[2J'\n  id: '2'" in text and not project.out.exists()


def test_numbered_files_of_unknown_origin_are_not_adopted(project):
    set_up(project, "def Model(row):\n    return {}", 10, "row")
    parquet(project.out / "data/part-00000001.parquet", 1)
    with pytest.raises(ShardfleetError, match="no record of its rows"):
        project.publish()


def test_a_run_that_drops_every_row_says_so_and_its_files_open(project):
    set_up(project, "def Model(row):\n    row['m'] = 1", 8, "row")
    assert "No row came out" in project.cli("run", "run.toml").stdout
    assert column(project) == [] and len(project.outputs()) == 2


def test_data_dir_holds_a_shard_handlers_outputs(project):
    shards = project.setup(2, data_dir="parts")
    project.cli("run", "run.toml")
    project.assert_complete(shards)
    assert project.outputs() == [f"parts/{shard}" for shard in shards]
