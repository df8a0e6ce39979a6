"""The real compose.yaml and consumers/Dockerfile on a real engine. Grafana is left out."""

import json
import os
import sys
from collections import Counter

import pytest

from shardfleet.host.ports import LOOPBACK, free_port
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.opening import open_broker
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers.compose.stack import USUAL_PORTS
from shardfleet.spec.errors import BrokerError, RefusedError
from tests.containers.images import EXTRAS, can_pull, keep_as_build_cache
from tests.containers.stack import Checkout
from tests.support.project import Project
from tests.support.prometheus import Prometheus, Scrape
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(1200)  # the first one builds the images

SERVICES = ["consumer", "monitor", "prometheus"]
USER = (4321, 4321) if os.getuid() == 0 else (os.getuid(), os.getgid())
GATED = 'gate(shard.id if (HERE / "one-by-one").exists() else "go", shard)'


def as_urls(variables):
    return ServerUrls(*(variables.get(f"SHARDFLEET_{name}") for name in ("AMQP_URL", "REDIS_URL", "CA")))


class Stack(Checkout):
    def __init__(self, folder, engine):
        super().__init__(folder, with_source=True)
        self.engine = engine
        self.job = self.folder / "data/job"

    def containers(self, service):
        labels = [
            f"com.docker.compose.project={self.values['COMPOSE_PROJECT_NAME']}",
            f"com.docker.compose.service={service}",
        ]
        return self.engine.containers.list(filters={"label": labels})

    def up(self, consumers):
        self.compose("up", "--detach", "--wait", f"--scale=consumer={consumers}", *SERVICES)

    def scale(self, consumers):
        self.compose("up", "--detach", f"--scale=consumer={consumers}", "consumer")

    def hand_over_data(self):
        """Root stands in for an ordinary user, who would have owned these files all along."""
        for path in (self.folder / "data", *(self.folder / "data").rglob("*")):
            os.chown(path, *USER)

    def new_run(self, name, shards, **keys):
        """The consumers that are up find it by themselves, in the run file that they were started with."""
        project = Project(self.job, as_urls(self.exports()))
        for path in (
            *self.job.glob("gate-*"),
            *self.job.glob("in/*"),
            self.job / "notes.jsonl",
            self.job / "one-by-one",
        ):
            path.unlink(missing_ok=True)
        names = project.setup(shards, GATED, name=name, output=name, grace=1, **keys)
        self.hand_over_data()
        return project, names

    def publish_from_host(self):
        printed = self.run(sys.executable, "producers/publish.py", self.job / "run.toml", env=self.exports())
        assert "Queued" in printed

    def metrics(self):
        return Scrape.of(f"http://{LOOPBACK}:{self.values['MONITOR_PORT']}")


@pytest.fixture(scope="module")
def stack(engine, images, tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("checkout"), engine)
    Project(stack.job, None).setup(1)
    ports = set()
    while len(ports) < len(USUAL_PORTS):
        ports.add(free_port())
    stack.set(**images, **dict(zip(USUAL_PORTS, ports, strict=True)))
    stack.set(SHARDFLEET_EXTRAS=EXTRAS, SHARDFLEET_USER="{}:{}".format(*USER))
    stack.hand_over_data()
    umask = os.umask(0 if os.getuid() == 0 else 0o022)  # what root publishes, USER must be able to write to
    try:
        stack.make("up", ARGS="--run data/job/run.toml --public localhost", SERVICES=" ".join(SERVICES))
        yield stack
    finally:
        os.umask(umask)
        print(stack.compose("logs", "--tail=25"))
        stack.make("down", ARGS="--volumes --timeout=1")
        keep_as_build_cache(f"{stack.values['COMPOSE_PROJECT_NAME']}-app")


def wait_running(project, count):
    def at_a_shut_gate(consumer):  # a heartbeat may still name a shard that has just been let through
        return consumer.shard and not (project.folder / f"gate-{consumer.shard}").exists()

    def all_there(status):
        return len(status.consumers) == count and all(map(at_a_shut_gate, status.consumers))

    return project.wait_status(all_there, f"{count} consumers, each on a shard")


def finish(project, shards):
    (project.folder / "one-by-one").unlink(missing_ok=True)
    for name in ("go", *shards):
        project.open_gate(name)
    status = project.wait_status(lambda status: status.ended, "the run to end")
    project.assert_complete(shards)
    return status


def test_scaling_from_1_to_4_to_2_commits_each_shard_once_and_charges_nothing(stack):
    project, shards = stack.new_run("scaled", 24, max_attempts=1)
    (stack.job / "one-by-one").touch()
    stack.publish_from_host()

    def let_some_through(consumers):
        status = wait_running(project, consumers)
        for consumer in status.consumers:
            project.open_gate(consumer.shard)
        project.wait_status(lambda now: now.shards.done >= status.shards.done + consumers, "commits")
        return wait_running(project, consumers)

    let_some_through(1)
    stack.scale(4)
    four = let_some_through(4)
    assert len({consumer.host for consumer in four.consumers}) == 4
    stack.scale(2)
    staying = {consumer.id for consumer in wait_running(project, 2).consumers}
    interrupted = {consumer.shard for consumer in four.consumers if consumer.id not in staying}
    status = finish(project, shards)

    assert len(interrupted) == 2
    assert project.starts() == Counter(shards) + Counter(interrupted)
    assert {note["attempt"] for note in project.notes("start")} == {1}
    assert (set(status.retries) - {"handed_back"}, status.restarts) == (set(), 0)
    assert len({receipt["consumer"] for receipt in project.receipts().values()}) == 4
    assert {(path.stat().st_uid, path.stat().st_gid) for path in (stack.job / "scaled").glob("*.txt")} == {
        USER
    }

    prometheus = Prometheus(f"http://{LOOPBACK}:{stack.values['PROMETHEUS_PORT']}")
    wait_for(lambda: prometheus.query('shardfleet_shards{run="scaled",state="done"} == 24'), "a scrape")
    assert prometheus.firing() == []
    assert [container.attrs["RestartCount"] for container in stack.containers("consumer")] == [0, 0]


def test_a_paused_container_is_restarted_and_an_unlabelled_one_is_never_touched(stack):
    from testcontainers.core.container import DockerContainer

    stack.scale(1)
    project, shards = stack.new_run("paused", 4, stale_after=4)
    assert "Queued 4 shards" in stack.compose("run", "--rm", "--no-TTY", "producer")
    [ours] = stack.containers("consumer")
    name = stack.values["COMPOSE_PROJECT_NAME"]
    # A true consumer of the same run, on the same network, that lacks only the label.
    outsider = DockerContainer(
        f"{name}-app",
        command=["python3", "/app/consumers/consume.py", str(project.file)],
        env=dict(
            pair.split("=", 1)
            for pair in ours.attrs["Config"]["Env"]
            if pair.startswith("SHARDFLEET_") and "=" in pair
        ),
        volumes=[(str(stack.job), str(stack.job), "rw")],
        user="{}:{}".format(*USER),
        network_mode=f"{name}_default",
    )
    with outsider:
        theirs = outsider.get_wrapped_container()
        held = {consumer.host: consumer for consumer in wait_running(project, 2).consumers}
        theirs.reload()
        started = {container: container.attrs["State"]["StartedAt"] for container in (ours, theirs)}
        theirs.pause()
        project.wait_status(lambda status: any(event.kind == "stale" for event in status.events), "a verdict")
        ours.pause()  # later, so that its restart shows that the other's turn has come and gone
        project.wait_status(lambda status: status.restarts == 1, "the restart")
        finish(project, shards)

        for container in started:
            container.reload()
        assert ours.status == "running" and ours.attrs["State"]["StartedAt"] != started[ours]
        assert theirs.status == "paused" and theirs.attrs["State"]["StartedAt"] == started[theirs]
    receipt = project.receipts()[held[ours.id[:12]].shard]
    assert receipt["consumer"].startswith(ours.id[:12]) and receipt["consumer"] != held[ours.id[:12]].id
    assert stack.metrics().value("consumer_restarts_total", run="paused") == 1


def test_a_container_that_crashed_and_came_back_is_not_restarted_again(stack):
    project, shards = stack.new_run("crashed", 2, stale_after=15)
    stack.scale(1)
    stack.publish_from_host()
    [dead] = wait_running(project, 1).consumers
    [container] = stack.containers("consumer")
    container.kill()
    container.start()
    container.reload()
    started = container.attrs["State"]["StartedAt"]
    project.wait_status(lambda status: dead.id not in {one.id for one in status.consumers}, "its burial")
    finish(project, shards)
    container.reload()
    assert container.attrs["State"]["StartedAt"] == started


def test_down_and_up_mid_run_resumes(stack):
    stack.scale(1)
    project, shards = stack.new_run("resumed", 8, max_attempts=1)
    (stack.job / "one-by-one").touch()
    for shard in shards[:3]:
        project.open_gate(shard)
    stack.publish_from_host()
    project.wait_status(lambda status: status.shards.done == 3, "three commits")
    wait_running(project, 1)
    before = stack.metrics().counters()

    stack.make("down")
    assert stack.containers("redis") == [] and len(project.outputs()) == 3
    stack.up(2)
    after = stack.metrics().counters()
    finish(project, shards)

    assert all(after[series] >= value for series, value in before.items())
    assert [project.starts()[shard] for shard in shards[:3]] == [1, 1, 1]
    assert {note["attempt"] for note in project.notes("start")} == {1}


def test_a_consumer_elsewhere_works_over_tls_with_the_restricted_account(stack):
    stack.scale(0)
    project, shards = stack.new_run("public", 3)
    project.open_gate()
    stack.publish_from_host()
    variables = stack.exports("--public")
    stack.run(sys.executable, "consumers/consume.py", project.file, env=variables)
    project.assert_complete(shards)

    urls = as_urls(variables)
    assert urls.amqp.startswith("amqps://consumer:") and urls.redis.startswith("rediss://consumer:")
    with Ledger(urls) as ledger, pytest.raises(RefusedError, match=r"(?i)permission"):
        ledger.command("SET", "not-ours", 1)
    with open_broker(urls) as broker, pytest.raises(BrokerError, match="ACCESS_REFUSED"):
        broker.delete("not-ours")
    without_ca = ServerUrls(urls.amqp, urls.redis)
    with Ledger(without_ca) as ledger, pytest.raises(RefusedError, match="not trusted"):
        ledger.ping()
    with open_broker(without_ca) as broker, pytest.raises(RefusedError, match="not trusted"):
        broker.connect()
    guest = f"amqp://guest:guest@{LOOPBACK}:{stack.values['RABBITMQ_PORT']}/%2F"
    with open_broker(ServerUrls(guest, "")) as broker, pytest.raises(RefusedError, match="refused the user"):
        broker.connect()


def test_the_image_is_not_root_and_holds_no_secret(stack):
    script = "import json, os; print(json.dumps([os.getuid(), os.listdir('/app')]))"
    image = f"{stack.values['COMPOSE_PROJECT_NAME']}-app"
    user, names = json.loads(
        stack.run("docker", "run", "--rm", "--network=none", image, "python3", "-c", script)
    )
    assert user != 0
    assert not {".env", ".compose", "data"} & set(names)


def test_a_pull_that_fails_is_noticed(engine):
    assert not can_pull(f"{LOOPBACK}:{free_port()}/absent:1")
