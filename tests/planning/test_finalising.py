"""A holder of the run's lock that freezes, loses the lock and thaws changes nothing."""

import hashlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from shardfleet.api import redo
from shardfleet.output.checkpoints import Checkpoints
from shardfleet.output.records import Records, key_of
from shardfleet.planning import changes
from shardfleet.planning.identity import own_ledger
from shardfleet.planning.reconcile import reconcile
from shardfleet.planning.reconciler import Reconciler
from shardfleet.planning.retire import retire
from shardfleet.planning.stores import RunStores
from shardfleet.queue.in_redis.client import RedisBroker
from shardfleet.servers.connections import connected
from shardfleet.servers.finder import ServerFinder
from shardfleet.servers.services import variables_for
from shardfleet.spec.errors import LedgerError
from shardfleet.spec.failure import Failure
from shardfleet.spec.receipt import adopted
from shardfleet.storage.base import Staged
from shardfleet.storage.s3_client import Bucket
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

FIRST = "s000.txt"
OWNERS = {owner.__name__: owner for owner in (RedisBroker, Checkpoints, Records)}


@contextmanager
def stores_of(records):
    with ServerFinder(records).claimed() as access, connected(access.urls) as (ledger, broker):
        yield RunStores(records, own_ledger(records, ledger), broker)


class Killed(BaseException):
    pass


class Stage:
    """A published run of two shards, and a second thread that is frozen at one step."""

    def __init__(self, project, monkeypatch):
        self.project, self.monkeypatch = project, monkeypatch
        self.records = project.records
        self.store = self.records.store

    def commit(self, shard, rows=1):
        generation = self.records.generations().get(shard, 0) if rows > 1 else 0
        file = self.store.staging("writer", self.project.folder) / f"{shard}-{rows}"
        file.write_bytes(content := b"x" * rows)
        receipt = adopted(shard, shard, {"bytes": rows, "sha256": hashlib.sha256(content).hexdigest()})
        receipt |= {"counts": {"rows": rows}, "generation": generation, "seconds": 1, "consumer": "writer"}
        assert self.store.commit("writer", [Staged(str(file), receipt)]) == [True]

    def reconcile(self):
        with stores_of(self.project.records) as stores, stores.locked() as token:
            return reconcile(stores, token)

    def poll(self):
        with stores_of(self.project.records) as stores:
            stores.ledger.request_reconcile()
            wait_for(lambda: stores.ledger.outlook().reconcile, "a reconcile to be due")
            Reconciler(stores).poll()

    def redo(self):
        redo.redo(self.project.run, redo.Selection([FIRST]))

    def queued(self):
        with stores_of(self.project.records) as stores:
            return stores.broker.depth(stores.queues.work)

    def step(self, name):
        """The functions to stop before, and which of their calls. A file's name means the call that changes it."""
        if owner := OWNERS.get(name.split(".")[0]):
            return [(owner, name.split(".")[1])], lambda *_, **__: True

        def is_the_file(path):
            return str(path).endswith(f"/{name}") and "/previous/" not in str(path)

        if self.store.remote:
            writes = ("put_object", "copy_object", "delete_object")
            return [
                (Bucket, "call")
            ], lambda _, operation, *__, Key="", **___: operation in writes and is_the_file(Key)
        calls = [(os, "replace"), (os, "rename"), (os, "unlink")]
        return calls, lambda *paths, **_: any(map(is_the_file, paths))

    @contextmanager
    def frozen(self, action, step, killed=False):
        """Inside, `action` stands at `step` and its lock has lapsed. `killed` ends it just after that step."""
        reached, thaw = threading.Event(), threading.Event()
        functions, is_the_call = self.step(step)

        def freezing(original):
            def call(*args, **kwargs):
                if reached.is_set() or not is_the_call(*args, **kwargs):
                    return original(*args, **kwargs)
                reached.set()
                thaw.wait()
                try:
                    return original(*args, **kwargs)
                finally:
                    if killed:
                        raise Killed

            return call

        for owner, name in functions:
            self.monkeypatch.setattr(owner, name, freezing(getattr(owner, name)))
        with ThreadPoolExecutor(1) as pool:
            holder = pool.submit(action)
            try:
                wait_for(lambda: reached.is_set() or holder.done(), step)
                assert reached.is_set(), holder.result()
                with stores_of(self.records) as stores:
                    assert stores.ledger.ledger.command("DEL", stores.ledger.key("lock:reconcile"))
                yield
            finally:
                thaw.set()
            with suppress(Killed, LedgerError):
                holder.result()


@pytest.fixture(params=["folder", "bucket"])
def stage(request, project, monkeypatch):
    for name, value in variables_for(project.urls).items():
        monkeypatch.setenv(name, value)
    output = f"{request.getfixturevalue('bucket')}/out" if request.param == "bucket" else "out"
    shards = project.setup(2, output=output)
    project.publish()
    stage = Stage(project, monkeypatch)
    for shard in shards:
        stage.commit(shard)
    return stage


on_disk = pytest.mark.parametrize("stage", ["folder"], indirect=True)
or_killed = pytest.mark.parametrize("killed", [False, True], ids=["thawed", "killed"])


@or_killed
@pytest.mark.parametrize(
    "step", ["Records.write_receipts", "Records.mark_complete", "summary.json", "_SUCCESS"]
)
def test_no_success_is_written_over_a_redo(stage, step, killed):
    with stage.frozen(stage.reconcile, step, killed):
        stage.redo()
        queued = stage.queued()
    assert not stage.store.stat("_SUCCESS")
    assert stage.queued() == queued
    stage.commit(FIRST, rows=10)
    assert stage.reconcile().state == "complete"
    assert stage.records.summary().counts == {"rows": 11}
    assert not list(stage.store.list("_shardfleet/tmp"))


@or_killed
def test_no_success_is_written_over_added_inputs(stage, killed):
    with stage.frozen(stage.poll, "_SUCCESS", killed):
        stage.project.write("in/added.txt", "text")
        stage.project.publish()
    assert not stage.store.stat("_SUCCESS")
    assert stage.project.status().state == "running" and stage.queued()


@pytest.mark.parametrize("step", ["receipts.jsonl", "summary.json"])
def test_the_totals_of_a_later_finaliser_stand(stage, step):
    with stage.frozen(stage.reconcile, step, killed=True):
        stage.redo()
        stage.commit(FIRST, rows=10)
        stage.reconcile()
    assert stage.records.summary().counts == {"rows": 11}
    assert stage.project.receipts()[FIRST]["counts"] == {"rows": 10}


@on_disk
@pytest.mark.parametrize(
    "step", ["Checkpoints.drop_all", "Records.clear_failures", "Records.clear_stop", "Records.release_only"]
)
def test_the_reopened_run_is_not_cleaned_up(stage, step):
    records = stage.records
    with stage.frozen(stage.reconcile, step):
        stage.redo()
        job = next(job for job in records.shards() if job.id == FIRST)
        Checkpoints(stage.store).save(job, "code", stage.project.file, {})
        records.write_failure(Failure(shard=FIRST, attempts=1, cause="storage", error="", consumer="writer"))
        records.set_stop("paused")
        records.release_only([FIRST])
        half_made = stage.store.staging("live", stage.project.folder) / FIRST
        half_made.touch()
    assert Checkpoints(stage.store).among([FIRST]) and records.failure_keys() == {key_of(FIRST)}
    assert records.stop().state == "paused" and records.released() == {FIRST}
    assert half_made.exists() and stage.queued()


@on_disk
def test_a_removal_that_was_about_to_happen_does_not(stage):
    stage.records.set_stop("paused")
    with stage.frozen(stage.reconcile, "stop.json", killed=True):
        stage.redo()
        stage.records.set_stop("cancelled")
    assert stage.records.stop().state == "cancelled"


def test_the_queues_of_the_reopened_run_stay(stage):
    stage.reconcile()
    with stage.frozen(stage.reconcile, "Records.summary"):
        stage.redo()
    assert stage.queued() == 1


@on_disk
def test_a_queue_that_is_deleted_after_the_thaw_is_refilled(stage):
    with stage.frozen(stage.reconcile, "RedisBroker.delete"):
        stage.redo()
    with stores_of(stage.records) as stores:
        wait_for(lambda: stores.ledger.outlook().reconcile, "a reconcile to be due")
        Reconciler(stores).poll()
        assert not stores.broker.missing(stores.queues)
    assert stage.queued()


@pytest.mark.parametrize("holder", ["redo", "reconcile"])
def test_an_output_that_was_remade_is_not_deleted_from_under_success(stage, holder):
    with stores_of(stage.records) as stores, stores.locked():
        retire(stores.records, changes.select(stores.records, [FIRST]), is_reusable=False)
    stage.commit(FIRST)  # a late writer's, which is to be deleted
    with stage.frozen(getattr(stage, holder), FIRST):
        stage.reconcile()
        stage.commit(FIRST, rows=10)
        assert stage.reconcile().state == "complete"
    intact = (True, True)
    reopened = (False, False)  # a bucket cannot refuse a delete that is on its way
    found = (bool(stage.store.stat(FIRST)), bool(stage.store.stat("_SUCCESS")))
    assert found == (reopened if stage.store.remote else intact)


def test_a_frozen_publish_adds_no_shards_under_success(stage):
    stage.project.write("in/added.txt", "text")
    with stage.frozen(stage.project.publish, "shards.jsonl", killed=True):
        assert stage.reconcile().state == "complete"
    assert stage.records.summary().shards == len(list(stage.records.shards()))


@on_disk
def test_the_thawed_command_says_what_happened(stage):
    def redo():
        with pytest.raises(LedgerError, match="lost the run's lock"):
            stage.redo()

    with stage.frozen(redo, "generations.json"):
        stage.reconcile()
    assert stage.records.generations() == {}
