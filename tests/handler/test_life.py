"""A handler process from its load to its end: signals, children, clean-up, and what passes between shards."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from queue import SimpleQueue

import psutil
import pytest

from shardfleet import Run, ShardfleetError
from shardfleet.consumer.io.handler_process import HandlerProcess
from shardfleet.consumer.io.handler_start import start_handler
from shardfleet.handler import wire
from shardfleet.host.processes import is_running
from shardfleet.testing import run_shard
from shardfleet.usercode.setup import setup_of
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

# As vLLM's engine does: a session of its own, and a title that overwrites its environment.
ENGINE = """
    import subprocess
    note("child", child=subprocess.Popen(["sleep", "600"], env={}, start_new_session=True).pid)
"""


def begin(project, shards, body="pass", **keys):
    names = project.setup(shards, body, **keys)
    project.publish()
    return names, project.consume()


def test_sigterm_to_every_process_at_once_keeps_the_grace_period(project):
    _, consumer = begin(project, 3, "gate()", grace=60)
    project.wait_starts(1)
    for process in reversed(project.processes()):
        with suppress(psutil.Error):
            process.terminate()
    project.wait_status(lambda status: status.consumers[0].state == "stopping", "the consumer to be stopping")
    project.open_gate()
    consumer.finish(expect=130)
    assert project.outputs() == ["s000.txt"] and project.starts() == {"s000.txt": 1}


@pytest.mark.parametrize("reaction", ["1 / 0", "sys.exit(1)", "os._exit(0)"])
def test_a_handler_that_traps_sigterm_is_not_charged_even_if_it_hears_first(project, reaction):
    body = f"""
        signal.signal(signal.SIGTERM, lambda *_: {reaction})
        note("armed")
        gate()
    """
    shards, consumer = begin(project, 1, body, max_attempts=1)
    os.kill(wait_for(lambda: project.notes("armed"), "the trap")[0]["pid"], signal.SIGTERM)
    project.wait_status(lambda status: status.retries == {"terminated": 1}, "the shard to be handed back")
    project.open_gate()
    consumer.finish()
    project.assert_complete(shards)


def test_forked_workers_still_end_on_sigterm(project):
    body = """
        import multiprocessing
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        worker.start(), worker.terminate(), worker.join()
        assert worker.exitcode == -signal.SIGTERM
    """
    shards, consumer = begin(project, 3, body, max_attempts=1)
    consumer.finish()
    project.assert_complete(shards)
    assert len({row["pid"] for row in project.notes("start")}) == 1


def test_a_child_that_hides_ends_with_a_handler_that_crashes(project):
    body = """
        if shard.attempt == 1:
            import subprocess
            note("child", child=subprocess.Popen(["sleep", "600"], env={}, start_new_session=True).pid)
            os.abort()
        gate()
    """
    _, consumer = begin(project, 1, body)
    project.wait_starts(2)
    assert not is_running(project.notes("child")[0]["child"])
    project.open_gate()
    consumer.finish()


def test_a_child_that_hides_ends_when_consumer_and_supervisor_are_killed(project):
    _, consumer = begin(project, 1, ENGINE + "    gate()")
    [row] = wait_for(lambda: project.notes("child"), "the child")
    os.killpg(consumer.pid, signal.SIGKILL)
    wait_for(lambda: not is_running(row["child"]), "the child to end")


def test_memory_that_leaks_in_a_child_counts(project):
    body = """
        if shard.id == "s001.txt":
            import subprocess
            leak = "import time; leak = b'x' * 150_000_000; print(flush=True); time.sleep(600)"
            subprocess.Popen([sys.executable, "-c", leak], stdout=subprocess.PIPE).stdout.readline()
        time.sleep(0.05)
    """
    shards, consumer = begin(project, 3, body, max_memory="100MB")
    consumer.finish()
    project.assert_complete(shards)
    first, second, third = (row["pid"] for row in project.notes("start"))
    assert first == second != third


def test_clean_up_has_the_grace_period_and_its_errors_are_only_logged(project):
    project.module("""
        import atexit

        class Model:
            def __init__(self):
                atexit.register(note, "exited")
            def __call__(self, shard):
                note("folder", name=os.getcwd())
                os.chdir(shard.scratch)
                finish(shard)
            def close(self):
                time.sleep(4.5)  # the slow clean-up under test
                raise OSError("could not flush")
    """)
    project.configure(handler="h.py:Model", grace=60)
    shards = project.inputs(2)
    project.publish()
    text = project.consume().finish()
    project.assert_complete(shards)
    assert "close() failed" in text and "could not flush" in text and project.notes("exited")
    assert [row["name"] for row in project.notes("folder")] == [str(project.folder)] * 2


def test_a_load_outlasts_a_busy_server_and_a_kill(project):
    project.module("""
        class Model:
            def __init__(self):
                note("load")
                loads = (HERE / "notes.jsonl").read_text().count('"load"')
                if loads == 1:
                    from urllib.error import HTTPError
                    raise HTTPError("https://example.invalid/weights", 429, "Too Many Requests", None, None)
                if loads == 2:
                    os.kill(os.getpid(), signal.SIGKILL)
            def __call__(self, shard):
                finish(shard)
    """)
    project.configure(handler="h.py:Model")
    shards = project.inputs(2)
    assert "HTTP Error 429" in project.cli("run", "run.toml").stderr
    project.assert_complete(shards)
    assert len(project.notes("load")) == 3


def test_load_timeout_shows_where_the_load_was(project):
    project.module("class Model:\n    def __init__(self): gate()\n    def __call__(self, shard): ...")
    project.configure(handler="h.py:Model", load_timeout=3)
    project.inputs(1)
    text = project.cli("run", "run.toml", expect=2).stderr
    assert "load_timeout (3s)" in text and "in gate" in text and not project.out.exists()


def test_a_failure_while_the_output_disk_is_away_is_known_for_that_at_once(tmp_path):
    events = SimpleQueue()
    (tmp_path / "h.py").write_text("def f(shard): shard.output.touch()")
    run = Run(handler="h.py:f", num_shards=1, output="out", base_dir=tmp_path)
    owner = tmp_path.name + str(os.getpid())
    process = HandlerProcess(run, owner, start_handler(owner, {}, run.name), print, events.put)
    try:
        process.send(setup_of(run))
        assert isinstance(events.get(timeout=60).reports[0], wire.Loaded)
        process.send(
            wire.Start([wire.CallRequest(0, "s", [], f"{tmp_path}/away/s", "", {}, 1, 0, None, {})], 0)
        )
        assert events.get(timeout=60).reports[0].cause == "storage"
    finally:
        process.close(0)


def test_counts_from_threads_are_all_kept():
    def count_in_threads(shard):
        together = threading.Barrier(8)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda _: [together.wait(), *(shard.count(n=1) for _ in range(5000))], range(8)))
        shard.output.touch()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        assert run_shard(count_in_threads).counts == {"n": 40_000}
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_counts_from_forked_children_are_kept_and_it_says_so(capfd):
    def count_in_children(shard):
        shard.count(n=1)
        for child in [get_context("fork").Process(target=shard.count, kwargs={"n": 10}) for _ in range(2)]:
            child.start(), child.join()
        shard.output.touch()

    assert run_shard(count_in_children).counts == {"n": 21}
    assert capfd.readouterr().err.count("forked child") == 1


def test_run_shard_takes_async_handlers_and_closes_classes():
    closed = []

    class Model:
        async def __call__(self, shard):
            shard.output.write_text("made")

        async def close(self):
            closed.append(self)

    assert run_shard(Model).output.read_text() == "made" and len(closed) == 1
    with pytest.raises(TypeError, match="async def"):
        run_shard(lambda shard: Model()(shard))

    async def generator(shard):
        yield

    with pytest.raises(ShardfleetError, match="generator"):
        run_shard(generator)
