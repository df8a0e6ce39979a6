"""Several shards in one handler process, as threads and as tasks."""

import pytest

from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

# `pause` lets the other calls run, and `until` waits for a gate.
THREADS = """
    class Model:
        def __init__(self):
            note("built")

        def __call__(self, shard):
            note("start", shard=shard.id, attempt=shard.attempt)
            {body}
            finish(shard)

        def close(self):
            note("closed")

    def until(name):
        gate(name)
"""
TASKS = """
    import asyncio

    class Model:
        def __init__(self):
            self.loop = asyncio.get_running_loop()
            note("built")

        async def __call__(self, shard):
            assert asyncio.get_running_loop() is self.loop
            note("start", shard=shard.id, attempt=shard.attempt)
            {body}
            finish(shard)

        async def close(self):
            assert asyncio.get_running_loop() is self.loop
            note("closed")

    async def until(name):
        while not (HERE / f"gate-{{name}}").exists():
            await asyncio.sleep(0.02)
"""


@pytest.fixture(params=["threads", "tasks"])
def start(request, project):
    def start(shards, *lines, **keys):
        body = "\n            ".join(lines)
        if request.param == "tasks":
            body = body.replace("until(", "await until(")
        project.module((TASKS if request.param == "tasks" else THREADS).format(body=body))
        project.configure(handler="h.py:Model", concurrency=4, **keys)
        names = project.inputs(shards)
        project.publish()
        return names, project.consume()

    start.as_tasks = request.param == "tasks"
    return start


def test_four_run_at_once_with_one_load_and_each_has_its_own_reports(project, start):
    shards, consumer = start(
        9,
        'print("hello from", shard.id)',
        "shard.progress(int(shard.id[3]) + 1, 10)",
        "shard.count(number=int(shard.id[3]))",
        '(shard.scratch / "state").write_text(shard.id)',
        'shard.save_checkpoint(shard.scratch / "state")',
        'until("go")',
    )
    status = project.wait_status(
        lambda s: s.consumers and len(s.consumers[0].shard_progress) == 4, "four shards"
    )
    [one] = status.consumers
    assert one.shards == shards[:4] and (one.shard, one.progress) == ("s000.txt", 0.1)
    assert list(one.shard_progress.values()) == [0.1, 0.2, 0.3, 0.4]
    assert status.shards.running == len(project.starts()) == 4
    folder = project.out / "_shardfleet/checkpoints"
    wait_for(lambda: len(list(folder.glob("*.json"))) == 4, "four checkpoints")
    assert sorted(path.read_text() for path in folder.glob("*.data")) == shards[:4]

    project.open_gate()
    consumer.finish()
    assert [row["counts"] for _, row in sorted(project.receipts().items())] == [
        {"number": number, "rows": 1} for number in range(9)
    ]
    assert [project.log_of(shard) for shard in shards] == [f"hello from {shard}\n" for shard in shards]
    assert len(project.notes("built")) == len(project.notes("closed")) == 1


def test_when_one_of_four_segfaults_only_that_one_is_charged(project, start):
    shards, consumer = start(
        6,
        'until("go")',
        'if shard.id == "s002.txt": __import__("ctypes").string_at(0)',
        'if (HERE / "notes.jsonl").read_text().count(\'"built"\') == 1: until("never")',
        max_attempts=2,
    )
    project.wait_starts(4)
    project.open_gate()
    consumer.finish(expect=4)
    [failure] = project.status().failures
    assert (failure.shard, failure.cause, failure.attempts) == ("s002.txt", "crash", 2)
    assert project.outputs() == [shard for shard in shards if shard != "s002.txt"]
    assert {row["attempt"] for row in project.notes("start") if row["shard"] != "s002.txt"} == {1}


def test_a_stall_stops_one_shard_and_the_others_run_on(project, start):
    shards, consumer = start(
        4,
        'if shard.id == "s001.txt" and shard.attempt == 1: shard.progress(0); until("never")',
        'while not (HERE / "gate-go").exists(): shard.progress(0); until("tick"); '
        + ("await asyncio.sleep(0.05)" if start.as_tasks else "time.sleep(0.05)"),
        stall_timeout=2,
    )
    project.open_gate("tick")
    project.wait_status(lambda status: status.retries == {"stall": 1}, "the stall")
    assert "in until" in project.log_of("s001.txt")
    project.open_gate()
    consumer.finish()
    project.assert_complete(shards)
    assert project.starts() == {shard: 2 if shard == "s001.txt" else 1 for shard in shards}
    # A task can be cancelled. A thread ends only with its process, once the others are done.
    assert len(project.notes("built")) == (1 if start.as_tasks else 2)


def test_a_lost_race_stops_one_shard_and_the_others_run_on(project, start):
    shards, consumer = start(3, 'until("never" if shard.id == "s001.txt" else "go")', max_attempts=1)
    project.wait_starts(3)
    (project.out / "s001.txt").write_text("made elsewhere")
    project.publish(keep_changed=True)
    project.wait_status(lambda status: status.consumers[0].shards == shards[::2], "the loser to be stopped")
    project.open_gate()
    consumer.finish()
    assert project.outputs() == shards and set(project.starts().values()) == {1}
    assert (project.out / "s001.txt").read_text() == "made elsewhere"


def test_programs_that_run_at_once_have_their_own_logs(project):
    script = 'echo "on $2" >&2; touch "$2.here"; until [ "$(ls *.here | wc -l)" = 3 ]; do sleep 0.02; done; : > "$1"'
    project.configure(handler=None, command=["sh", "-c", script, "sh", "{output}", "{id}"], concurrency=3)
    shards = project.inputs(3)
    project.publish()
    project.consume().finish()
    assert [project.log_of(shard) for shard in shards] == [f"on {shard}\n" for shard in shards]
