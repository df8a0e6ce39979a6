"""A folder ends up as exactly one attempt's files, whoever races, dies or freezes."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest

from shardfleet.output import bucket_folders
from shardfleet.output.committed import UnmendedError
from shardfleet.output.records import Records
from shardfleet.spec.receipt import adopted
from shardfleet.spec.shard_spec import Naming, ShardSpec
from shardfleet.storage import disk, open_store, s3
from shardfleet.storage.base import Staged
from shardfleet.storage.s3_client import Bucket

FILES = int(os.environ.get("FOLDER_FILES", 2))  # 200 takes minutes
NAMING = Naming.of({"writes": "folder"})


class Killed(BaseException):
    pass


class Bench:
    def __init__(self, location, scratch, monkeypatch):
        self.store, self.scratch, self.numbers = open_store(location), scratch, count()
        self.store.prepare()
        self.folders = Records(self.store).committed(NAMING)
        self.before_step = threading.local()
        monkeypatch.setattr(bucket_folders, "_THREADS", 1)  # so that each step is the calling thread's
        monkeypatch.setattr(s3, "_THREADS", 1)
        monkeypatch.setattr(
            Bucket, "call", self._stepping(Bucket.call, lambda _, verb, *__: verb[:3] in "put cop del")
        )
        for name in ("sync_all", "rename_once"):
            monkeypatch.setattr(disk, name, self._stepping(getattr(disk, name), lambda *_: True))

    def _stepping(self, action, is_a_step):
        def stepped(*arguments, **more):
            if is_a_step(*arguments):
                getattr(self.before_step, "do", lambda: None)()
            return action(*arguments, **more)

        return stepped

    def stage(self, name, writer, files=FILES):
        """Some names are every writer's, and some its own."""
        path = self.store.staging(writer, self.scratch) / str(next(self.numbers))
        for number in range(files):
            (file := path / (f"{writer}/{number}" if number % 2 else str(number))).parent.mkdir(
                parents=True, exist_ok=True
            )
            file.write_text(writer)
        receipt = adopted(name, name, open_store("/").folder_content(str(path)[1:]))
        return Staged(str(path), receipt | {"consumer": writer, "generation": 0})

    def commit(self, staged, at_step=None, then=None):
        steps = count(1)
        self.before_step.do = lambda: then() if next(steps) == at_step else None
        try:
            return self.folders.commit(staged.receipt["consumer"], [staged])[0]
        finally:
            del self.before_step.do

    def assert_whole(self, staged):
        name = staged.receipt["output"]
        assert self.folders.has(name) and list(self.folders.receipts({name})) == [staged.receipt]
        assert self.folders.content(name)["files"] == staged.receipt["files"]


@pytest.fixture
def bench(request, tmp_path, monkeypatch, place):
    return Bench(f"{place}/out", tmp_path, monkeypatch)


def steps():
    """Every one; or with many files, those about each change of phase."""
    marks = range(0, 4 * FILES, FILES)
    return [step for step in range(1, 3 * FILES + 9) if any(-1 <= step - mark <= 8 for mark in marks)]


def test_of_racing_writers_one_wins_whole(bench):
    rivals = [bench.stage("en/clip", f"w{number}") for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        won = list(pool.map(bench.commit, rivals))
    assert won.count(True) == 1
    bench.assert_whole(rivals[won.index(True)])
    bench.folders.tidy(lambda writer: True)
    assert not list(bench.store.list("_shardfleet/staged")) + list(bench.store.list("_shardfleet/tmp"))


def test_after_a_kill_at_any_step_another_finishes_it_or_makes_its_own(bench):
    def die():
        raise Killed

    winners = []
    for step in steps():
        first, second = (bench.stage(f"clip{step}", writer) for writer in "ab")
        with suppress(Killed):
            bench.commit(first, step, die)
        if bench.folders.has(f"clip{step}"):
            bench.assert_whole(first)
        winners.append(first if bench.folders.finish(f"clip{step}") else second)
        assert bench.commit(second) == (winners[-1] is second)
        bench.assert_whole(winners[-1])
    assert {staged.receipt["consumer"] for staged in winners} == {"a", "b"}


@pytest.mark.parametrize("wakes", ["after the new commit", "before it"])
@pytest.mark.slow
def test_a_writer_that_freezes_at_any_step_and_wakes_after_a_redo_never_mixes_in(bench, wakes):
    for step in steps():
        name = f"clip{step}"
        old, new = (bench.stage(name, writer) for writer in "ab")

        def redo(name=name, new=new):
            bench.folders.delete([name])
            assert wakes == "before it" or bench.commit(new)
            bench.before_step.do = lambda: None

        bench.commit(old, step, redo)
        if os.path.exists(new.path) and not bench.folders.has(name):
            assert bench.commit(new)
        (receipt,) = bench.folders.receipts({name})  # a reconcile removes an old one, by its generation
        bench.assert_whole(old if receipt == old.receipt else new)


def test_a_commit_whose_staged_files_are_lost_is_cleared_by_a_reconcile(tmp_path, monkeypatch, bucket):
    bench = Bench(f"{bucket}/out", tmp_path, monkeypatch)

    def lose():
        bench.store.delete([entry.name for entry in bench.store.list("_shardfleet/staged")][:-1])

    assert not bench.commit(bench.stage("clip", "a"), FILES + 4, lose)
    with pytest.raises(UnmendedError):
        bench.folders.finish("clip")
    bench.folders.mend(lambda: [ShardSpec("clip", (), {})])
    staged = bench.stage("clip", "b")
    assert bench.commit(staged)
    bench.assert_whole(staged)


def test_a_large_file_is_uploaded_and_copied_in_parts(tmp_path, monkeypatch, bucket):
    monkeypatch.setattr(s3, "MOST_IN_ONE_REQUEST", 1024)
    bench = Bench(f"{bucket}/out", tmp_path, monkeypatch)
    (folder := tmp_path / "big").mkdir()
    (folder / "video").write_bytes(os.urandom(17 * 1024**2))
    staged = Staged(
        str(folder),
        adopted("clip", "clip", open_store(str(tmp_path)).folder_content("big")) | {"consumer": "a"},
    )
    assert bench.commit(staged) and bench.store.metadata("clip/video")["shardfleet-attempt"]
    bench.assert_whole(staged)
