"""One input that cannot be had is no outage, and an outage is no input's fault."""

import shutil
import subprocess

import pytest

from shardfleet.spec.iterables import spread
from shardfleet.storage import open_store
from tests.storage.http_proxy import HttpProxy, error
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

UNSHARE = ["unshare", "--map-root-user", "--mount"]


def with_small_scratch(project):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("a small file system needs user namespaces")
    (project.folder / "small").mkdir()
    mount = [*UNSHARE, "sh", "-c", 'mount -t tmpfs -o size=2m none small && exec "$@"', "sh"]
    return project.consume(prefix=mount, env={"SHARDFLEET_SCRATCH": str(project.folder / "small")})


def in_bucket(project, bucket, sizes, body="pass", **keys):
    source = open_store(f"{bucket}/in")
    for name, size in sizes.items():
        source.write(name, b"x" * size)
    project.handler(body)
    project.configure(input=f"{bucket}/in/*", max_attempts=1, **keys)
    project.publish()


def failures(project):
    return {failure.shard: failure.cause for failure in project.status().failures}


def test_denied_archived_and_deleted_objects_fail_only_their_shards(project, bucket, minio, monkeypatch):
    names = ["archived", "denied", "deleted", "fine1", "fine2"]
    in_bucket(project, bucket, dict.fromkeys(names, 5))
    open_store(f"{bucket}/in").delete(["deleted"])

    def rule(request):
        if request.path.endswith("/denied"):
            return error(403, "AccessDenied")
        if request.path.endswith("/archived") and request.method == "GET":
            return error(403, "InvalidObjectState")
        return proxy.forward(request)

    with HttpProxy(minio.env["AWS_ENDPOINT_URL"], monkeypatch) as proxy:
        proxy.rule = rule
        project.consume().finish(expect=4)
    assert project.outputs() == names[3:] and failures(project) == dict.fromkeys(names[:3], "input")
    errors = [failure.error for failure in project.status().failures]
    assert "is archived" in errors[0] and "is missing" in errors[1] and "access is denied" in errors[2]


def test_credentials_that_reach_no_input_are_an_outage(project, bucket):
    in_bucket(project, bucket, {"a": 1, "b": 1})
    project.consume(env={"AWS_SECRET_ACCESS_KEY": "wrong"})
    status = project.wait_status(lambda s: s.consumers and s.consumers[0].state == "waiting", "the wait")
    assert "secret key is wrong" in status.consumers[0].detail
    project.consume().finish()
    project.assert_complete(["a", "b"])


def test_an_input_larger_than_the_scratch_disk_fails_alone(project, bucket):
    in_bucket(project, bucket, {"huge": 3_000_000, "large1": 1_300_000, "large2": 1_300_000, "small": 1})
    with_small_scratch(project).finish(expect=4)
    assert project.outputs() == ["large1", "large2", "small"] and failures(project) == {"huge": "input"}


def test_an_input_that_one_host_cannot_hold_goes_to_another(project, bucket):
    sizes = {"first": 4_000_000, "second": 3_500_000, "huge": 3_000_000, "small": 1}
    # The small host may be dealt "small" first, and must get past it.
    in_bucket(project, bucket, sizes, 'if shard.id == "first": gate()')
    roomy = project.consume()
    project.wait_starts(1)
    cramped = with_small_scratch(project)
    project.wait_status(lambda status: status.retries.get("input"), "the small host to refuse one")
    project.open_gate()
    roomy.finish(), cramped.finish()
    project.assert_complete(["first", "second", "huge", "small"])


@pytest.mark.parametrize("mount", ["in", "in/disk"])
def test_inputs_under_an_empty_mount_point_charge_nothing(project, mount):
    shards = [project.write(f"{mount}/s{n}.txt", "text").name for n in range(4)]
    project.write("in/other.txt", "")
    project.handler("gate()\nshard.input.read_text()")
    project.configure(input="in", max_attempts=1)
    project.publish()
    consumer = project.consume()
    project.wait_starts(1)
    (project.folder / mount).rename(project.folder / "unmounted")
    (project.folder / mount).mkdir()
    project.open_gate()
    wait_for(lambda: "missing together" in consumer.text, "the outage to be noticed")
    (project.folder / "unmounted").replace(project.folder / mount)
    consumer.finish()
    assert len(project.outputs()) == len(shards) + 1 and not failures(project)


def test_deleted_files_among_others_are_their_shards_fault(project):
    shards = project.setup(3, input="in", max_attempts=1)
    lone = project.write("in/folder/lone.txt", "")
    project.publish()
    (project.folder / "in/s001.txt").unlink(), lone.unlink()
    project.consume().finish(expect=4)
    assert project.outputs() == shards[::2]
    assert failures(project) == {"s001.txt": "input", "folder/lone.txt": "input"}


@pytest.mark.parametrize("count", [0, 1, 33, 1000, 4350])
def test_a_spread_is_small_and_reaches_both_ends(count):
    sample = spread(iter(range(count)))
    assert min(count, 16) <= len(sample) <= 34 and sample == sorted(set(sample))
    assert sample[:1] == list(range(count))[:1] and sample[-1:] == list(range(count))[-1:]
