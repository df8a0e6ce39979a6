"""Consumers on stand-in cards."""

import sys

import pytest

from shardfleet.host.gpu import nvidia
from shardfleet.spec.errors import DriverError
from tests.support.cards import FAKE_NVML, GIB, Cards
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

NOTE_CARDS = """
    note("cards", visible=os.environ["CUDA_VISIBLE_DEVICES"], order=os.environ["CUDA_DEVICE_ORDER"])
    gate()
"""
OOM = 'raise type("OutOfMemoryError", (RuntimeError,), {"__module__": "torch"})("CUDA out of memory.")'


@pytest.fixture
def cards(project):
    cards = Cards(project.folder)
    project.env |= cards.env
    return cards


def visible(project, count):
    rows = wait_for(lambda: len(found := project.notes("cards")) >= count and found, f"{count} handlers")
    assert {row["order"] for row in rows} == {"PCI_BUS_ID"}
    return sorted(row["visible"] for row in rows)


def test_four_replicas_take_four_cards_and_a_lost_card_charges_nothing(project, cards):
    shards = project.setup(4, NOTE_CARDS, consumers=1, max_attempts=1)
    project.publish()
    replicas = [project.consume() for _ in range(4)]
    assert visible(project, 4) == ["0", "1", "2", "3"]

    cards.remove(3)
    cards.heat(0, 91)
    status = project.wait_status(
        lambda s: any(one.state == "down" for one in s.consumers), "a card to be down"
    )
    [down] = [one for one in status.consumers if one.state == "down"]
    assert [(gpu.uuid, gpu.up, gpu.temperature) for gpu in down.gpus] == [(cards.uuids[3], False, None)]
    wait_for(lambda: "91 C" in project.cli("status", "out").stdout, "the temperature")
    project.open_gate()
    for replica in replicas:
        replica.finish()
    project.assert_complete(shards)
    assert {row["gpu"] for row in project.receipts().values()} == set(cards.uuids[:3])


def test_two_gpus_each_gives_two_consumers(project, cards):
    project.setup(2, NOTE_CARDS, requires={"gpus": 2})
    command = project.start("run", "run.toml")
    assert visible(project, 2) == ["0,1", "2,3"]
    assert len(project.status().consumers) == 2
    project.open_gate()
    command.finish()


def test_inherited_and_chosen_cards_and_free_memory(project, cards):
    project.setup(2, NOTE_CARDS, requires={"free_vram": "10GiB"})
    cards.fill(2, free=2 * GIB)
    command = project.start("run", "run.toml", "--gpus", "1-2", env={"CUDA_VISIBLE_DEVICES": "1,2,3"})
    assert visible(project, 1) == ["1"]
    project.wait_status(
        lambda s: any("free memory" in (one.detail or "") for one in s.consumers), "the reason"
    )
    cards.empty(2)
    assert visible(project, 2) == ["1", "2"]
    project.open_gate()
    command.finish()


def test_a_gpu_is_never_replaced_by_the_cpu(project, cards):
    project.setup(1, requires={"gpus": 1}, consumers=1)
    assert "0 usable" in project.cli("run", "run.toml", env={"CUDA_VISIBLE_DEVICES": ""}, expect=6).stderr
    pytest.importorskip("onnxruntime")
    project.module("import onnxruntime\ndef f(shard): finish(shard)")
    project.configure(requires=None)
    assert "would run on the CPU" in project.cli("try", "run.toml", expect=2).stderr
    assert "would run on the CPU" in project.cli("run", "run.toml", expect=2).stderr
    assert not project.out.exists()
    assert "compute capability 8.9" in project.cli("doctor").stdout


@pytest.mark.parametrize("each", ["shard", "row"])
@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("import onnxruntime", 2, "would run on the CPU"),
        (
            'raise RuntimeError("CUDA error: no kernel image is available for execution")',
            6,
            "driver is at fault",
        ),
    ],
)
def test_what_only_the_first_call_shows_stops_the_host_and_charges_no_shard(
    project, cards, each, body, status, words
):
    pytest.importorskip("onnxruntime")
    project.setup(2, consumers=1, max_attempts=1, each=each)
    work = "finish(given)" if each == "shard" else "return {}"
    project.module(f"def f(given):\n    {body}\n    {work}")
    assert words in project.cli("run", "run.toml", expect=status).stderr
    assert not project.records.outputs() and not project.records.failure_keys()
    project.module(f"def f(given): {work}")
    project.cli("run", "run.toml")


def test_a_ready_handler_is_given_the_build_for_this_machine(project, cards):
    project.cli("init", "--example", "embed_chunks")
    assert "onnxruntime-gpu[cuda,cudnn]" in (project.folder / "requirements.txt").read_text().split()


def test_a_card_whose_library_is_missing_is_no_machine_without_one(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(FAKE_NVML)
    monkeypatch.delitem(sys.modules, "pynvml", raising=False)
    monkeypatch.setattr(nvidia, "_DEVICE_FILES", f"{tmp_path}/nvidia[0-9]*")
    assert nvidia.read_cards() == []
    (tmp_path / "nvidia0").touch()
    with pytest.raises(DriverError, match="LD_LIBRARY_PATH"):
        nvidia.read_cards()
    del sys.modules["pynvml"]


def test_cpu_only_hides_the_cards_and_divides_the_cores(project, cards, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    body = 'note("env", cards=os.environ["CUDA_VISIBLE_DEVICES"], threads=os.environ["OMP_NUM_THREADS"])'
    project.setup(1, body, requires={"gpus": 0})
    project.cli("run", "run.toml")
    [row] = project.notes("env")
    assert row["cards"] == "" and int(row["threads"]) >= 1


def test_out_of_memory_beside_a_neighbour_waits_and_is_not_charged(project, cards):
    body = f"""
        note("oom_count", count=shard.oom_count)
        if not (HERE / "gate-room").exists():
            {OOM}
    """
    shards = project.setup(1, body, max_attempts=1)
    cards.fill(0, free=GIB)
    command = project.start("run", "run.toml", "--gpus", "0")
    project.wait_status(lambda s: any("neighbour" in (one.detail or "") for one in s.consumers), "the wait")
    project.open_gate("room")
    cards.empty(0)
    command.finish()
    project.assert_complete(shards)
    assert project.receipts()["s000.txt"]["attempt"] == 1 and project.notes("oom_count")[-1]["count"] >= 1


@pytest.mark.parametrize("shared", [False, True])
def test_a_shard_that_is_too_large_fails_in_the_end(project, cards, shared):
    project.setup(1, f'note("oom_count", count=shard.oom_count)\n{OOM}', max_attempts=2, oom_patience=1)
    if shared:
        cards.fill(0, free=GIB)
    project.cli("run", "run.toml", "--gpus", "0", expect=4)
    [failure] = project.status().failures
    assert (failure.cause, failure.attempts) == ("oom", 2)
    counts = [row["count"] for row in project.notes("oom_count")]
    assert counts == list(range(len(counts))) and (len(counts) > 2) == shared


def test_after_a_sticky_error_the_next_shard_gets_a_fresh_process(project, cards):
    body = """
        if shard.id == "s001.txt":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
    """
    project.setup(3, body, max_attempts=1)
    project.cli("run", "run.toml", "--gpus", "0", expect=4)
    first, second, third = (row["pid"] for row in project.notes("start"))
    assert first == second != third


def test_a_hanging_probe_delays_no_heartbeat(project, cards):
    shards = project.setup(1, "gate()", stale_after=3)
    command = project.start("run", "run.toml", "--gpus", "0")
    project.wait_starts(1)
    cards.hang()
    status = project.wait_status(lambda s: s.consumers[0].gpus[0].temperature is None, "readings to lapse")
    assert status.consumers[0].state == "busy" and status.restarts == 0
    project.open_gate()
    command.finish()
    project.assert_complete(shards)


def test_a_handler_process_that_grows_is_replaced_between_shards(project):
    body = 'if shard.id == "s001.txt": globals()["leak"] = b"x" * 150_000_000\ntime.sleep(0.05)'
    shards = project.setup(3, body, max_memory="100MB")
    project.cli("run", "run.toml")
    project.assert_complete(shards)
    first, second, third = (row["pid"] for row in project.notes("start"))
    assert first == second != third


@pytest.mark.parametrize("how", ["dropped", "errs"])
def test_the_only_card_failing_in_nvml_charges_no_shard(project, how):
    cards = Cards(project.folder, count=1)
    project.env |= cards.env
    project.setup(4, 'gate()\nraise RuntimeError("unknown error")', max_attempts=1)
    project.publish()
    project.consume()
    project.wait_starts(1)
    cards.remove(0) if how == "dropped" else cards.set(0, errors={"nvmlDeviceGetMemoryInfo": "Unknown"})
    project.open_gate()
    status = project.wait_status(
        lambda s: s.consumers[0].state == "down" and s.retries, "the card to be down"
    )
    assert status.retries == {"gpu_lost": 1} and not status.failures and len(project.starts()) == 1


def test_two_runs_on_one_host_take_different_cards(project, project_on, cards):
    other = project_on(project.urls)
    other.env |= cards.env
    for one in (project, other):
        one.setup(1, NOTE_CARDS, consumers=1)
        one.publish()
    project.consume(), other.consume()
    assert sorted(visible(project, 1) + visible(other, 1)) == ["0", "1"]


def test_an_engine_that_refuses_a_full_card_is_loaded_once_there_is_room(project, cards):
    project.module("""
        if not (HERE / "gate-room").exists():
            print("ValueError: Free memory on device (1/24 GiB) on startup is less than desired GPU memory")
            raise RuntimeError("Engine core initialization failed. See root cause above.")
        f = finish
    """)
    project.configure()
    shards = project.inputs(1)
    cards.fill(0, free=GIB)
    project.publish()
    consumer = project.consume("--gpus", "0")
    project.wait_status(lambda s: any("neighbour" in (one.detail or "") for one in s.consumers), "the wait")
    project.open_gate("room")
    cards.empty(0)
    consumer.finish()
    project.assert_complete(shards)
