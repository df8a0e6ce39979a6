"""On a real NVIDIA card, with `nvidia-smi` as the witness. `make test-gpu` runs these and prints their figures."""

import json
import os
import shutil
import statistics
import subprocess
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from shardfleet.host.gpu.faults import gpu_fault_in_text
from shardfleet.host.gpu.probe import read_gpus
from shardfleet.servers.local.installer import installed_servers
from shardfleet.spec.compat import module_command

MIB = 2**20
pytestmark = [
    pytest.mark.skipif(
        not os.environ.get("TEST_GPU"), reason="Tests on a real card are run by `make test-gpu`"
    ),
    pytest.mark.skipif(
        not shutil.which("nvidia-smi"), reason="There is no NVIDIA card: nvidia-smi is not on PATH"
    ),
]


def smi(*fields):
    query = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    answer = subprocess.run(query, capture_output=True, text=True)
    if answer.returncode or not answer.stdout.strip():
        pytest.skip(f"nvidia-smi shows no card: {answer.stdout}")
    return [line.split(", ") for line in answer.stdout.splitlines()]


@pytest.fixture
def start(tmp_path):
    smi("index")
    for name in ("driver.py", "handlers.py", "torch_model.py"):
        shutil.copy(Path(__file__).with_name(name), tmp_path)
    env = {name: value for name, value in os.environ.items() if not name.startswith("SHARDFLEET_")}
    env |= {"SHARDFLEET_HOME": str(tmp_path / "home"), "SHARDFLEET_SECRET": "the tests' own secret"}

    def start(command, *words):
        if command == "run" and not installed_servers():
            pytest.skip(
                "A whole run needs the servers: `shardfleet services install`, or carry its folder here"
            )
        with open(tmp_path / "log", "w") as log:
            return subprocess.Popen(
                [*module_command("shardfleet"), command, "--output", "out", *words],
                cwd=tmp_path,
                env=env,
                stdout=log,
                stderr=log,
            )

    return start


def one_step(name):
    return [
        "--handler",
        "handlers.py:Steps",
        "--num-shards",
        "1",
        "--suffix",
        ".json",
        "--param",
        f"step={name}",
    ]


def test_discovery_and_telemetry_agree_with_nvidia_smi():
    rows = smi("index", "uuid", "name", "driver_version", "memory.total", "memory.free", "temperature.gpu")
    cards = read_gpus()
    if any(card.uuid.startswith("MIG-") for card in cards):
        pytest.skip("nvidia-smi lists whole cards, and these are cut into MIG slices")
    assert [[str(card.index), card.uuid, card.name, card.driver] for card in cards] == [
        row[:4] for row in rows
    ]
    for card, (*_, total, free, celsius) in zip(cards, rows, strict=True):
        assert card.memory_total / MIB == pytest.approx(float(total), abs=1)
        assert card.memory_free / MIB == pytest.approx(float(free), abs=256)
        assert card.temperature == pytest.approx(float(celsius), abs=5)


def test_a_handler_sees_its_own_card_and_no_other(start, tmp_path):
    index, uuid = smi("index", "uuid")[-1]
    assert start("try", *one_step("look"), "--gpus", index).wait() == 0, (tmp_path / "log").read_text()
    said = (tmp_path / "log").read_text()
    [output] = [word for word in said.split() if word.endswith(".json") and os.path.isabs(word)]
    assert json.loads(Path(output).read_text()) == [1, uuid.removeprefix("GPU-").replace("-", "")]


@pytest.mark.parametrize(("step", "fault"), [("overflow", "oom"), ("assert", "sticky")])
def test_real_faults_are_recognised(start, tmp_path, step, fault):
    assert start("try", *one_step(step)).wait() != 0
    assert gpu_fault_in_text((tmp_path / "log").read_text().rpartition("RuntimeError")[2]) == fault


@pytest.mark.parametrize(("step", "cause"), [("overflow", "oom"), ("assert", "gpu_error")])
def test_a_run_records_real_faults_as_such(start, tmp_path, step, cause):
    assert start("run", *one_step(step), "--max-attempts", "1").wait() != 0
    start("status", "--json").wait()
    assert f'"{cause}"' in (tmp_path / "log").read_text()


@pytest.mark.parametrize("command", ["try", "run"])
def test_a_row_jobs_use_of_the_card(start, tmp_path, command):
    rows = 9600
    (tmp_path / "in.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(rows)))
    job = ["--handler", "handlers.py:Rows", "--each", "batch", "--input", "in.jsonl", "--suffix", ".jsonl"]
    per_shard = rows if command == "try" else rows // 10
    process = start(command, *job, "--gpus", "0", "--rows", f"per_shard={per_shard}", "--rows", "workers=4")
    readings = []
    while process.poll() is None:
        readings.append((time.time(), read_gpus()[0].utilization))
        time.sleep(0.2)
    assert process.returncode == 0, (tmp_path / "log").read_text()
    calls = list(map(float, (tmp_path / "calls").read_text().split()))
    during = [
        use for at, use in readings if calls[0] + 1 <= at <= calls[-1]
    ]  # NVML looks up to a second back
    print(
        f"\n{command}: NVML saw {read_gpus()[0].name} {statistics.mean(during):.1%} busy in {len(during)} readings"
    )
    assert len(calls) == rows / 32 and max(during) > 0


def start_model(start, tmp_path, rows, *words):
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return start("run", "--handler", "torch_model.py:Model", "--each", "batch", "--input", "in.jsonl", *words)


def calls_in(tmp_path):
    return [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]


def right_rows(process, tmp_path, count):
    """Rows whose numbers differ by seven are the same image."""
    assert process.wait() == 0, (tmp_path / "log").read_text()
    rows = pq.read_table(tmp_path / "out/data").to_pylist()
    assert [row["n"] for row in rows] == list(range(count))
    scores = [row["score"] for row in rows]
    assert scores[7:] == pytest.approx(scores[:-7], abs=1e-3)
    return rows


def test_a_torch_model_is_pinned_and_its_busy_share_agrees_with_nvml(start, tmp_path):
    index, uuid = smi("index", "uuid")[-1]
    count, readings = 20_000, []
    process = start_model(start, tmp_path, [{"n": n} for n in range(count)], "--gpus", index)
    while process.poll() is None:
        readings.append((time.time(), read_gpus()[-1].utilization))
        time.sleep(0.2)
    rows = right_rows(process, tmp_path, count)
    assert {tuple(row["cards"]) for row in rows} == {(uuid.removeprefix("GPU-"),)}

    times = [call["at"] for call in calls_in(tmp_path)]
    by_nvml = statistics.mean(use for at, use in readings if times[0] + 1 <= at <= times[-1])
    start("status", "--json").wait()
    busy = json.loads((tmp_path / "log").read_text())["busy"]
    print(f"\ntorch: shardfleet says {busy:.1%} busy, and NVML {by_nvml:.1%}")
    assert busy > by_nvml - 0.1  # ours also counts the call's own work on the CPU


def test_a_batch_that_does_not_fit_on_the_card_is_halved(start, tmp_path):
    rows = [{"n": n, "do": "fill"} for n in range(64)]
    right_rows(start_model(start, tmp_path, rows, "--gpus", "0", "--rows", "per_shard=64"), tmp_path, 64)
    calls = calls_in(tmp_path)
    assert [call["rows"] for call in calls[:4]] == [32, 16, 8, 4]
    assert len({call["pid"] for call in calls}) == 1


@pytest.mark.parametrize("fault", ["assert", "die"])
def test_a_sticky_error_or_a_kill_costs_one_process_and_no_row(start, tmp_path, fault):
    rows = [{"n": n, "do": fault if n == 300 else None} for n in range(512)]
    right_rows(start_model(start, tmp_path, rows, "--gpus", "0", "--retry-delay", "0"), tmp_path, 512)
    assert len({call["pid"] for call in calls_in(tmp_path)}) == 2
