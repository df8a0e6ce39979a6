"""A machine with no controller."""

import time
from dataclasses import replace

import pytest

from shardfleet.api.checked_plans import checked_plans
from shardfleet.api.publish import publish_plan
from shardfleet.fleet import labels, preflight
from shardfleet.fleet.notes import Notes
from shardfleet.fleet.orphan import OrphanWatch
from shardfleet.fleet.providers.registry import open_provider
from shardfleet.servers.certificates import issue_certificates
from shardfleet.servers.services import public_urls, variables_for
from shardfleet.snapshot import archive
from shardfleet.spec.run import Run
from shardfleet.spec.status import ConsumerStatus, MachineTally, RunStatus
from shardfleet.storage import open_store
from shardfleet.text.redaction import secrets_in
from tests.fleet.project import NEVER, RUNPOD, VAST
from tests.support.waiting import wait_for


class Abandoned:
    """A published run, and machines that are started as `fleet up` would start them."""

    def __init__(self, project, servers, fleet, **keys):
        project.describe(fleet, **keys)
        self.run = Run.load(project.file)
        with checked_plans(self.run, import_handler=False) as plans:
            self.run_id = publish_plan(plans.first, servers).run_id
        self.store = open_store(self.run.output_location)
        self.notes = Notes(self.store)

    def start(self, urls):
        code, label = archive.pack(self.run, 10**6, {}, ca_pem=urls.ca_pem), labels.new_label(self.run_id)
        archive.upload(self.store, code)
        provider = open_provider(self.run.fleet.provider, self.run)
        provider.create(provider.offers()[0], label, preflight.launcher(self.run, urls, code.sha256)(label))
        return label

    def exit_report(self, label):
        return wait_for(lambda: self.notes.exit_reports([label]).get(label), "the machine to leave")


@pytest.mark.slow
def test_over_tls_a_wrong_password_or_ca_is_refused(project, tls_servers, tmp_path):
    site, right = Abandoned(project, tls_servers, {"provider": "local"}), public_urls()
    wrong = {
        "password": replace(right, redis=right.redis.replace("consumer:", "consumer:x")),
        "RabbitMQ": replace(right, amqp=right.amqp.replace("consumer:", "consumer:x")),
        "not trusted": replace(right, ca_pem=issue_certificates(tmp_path / "other-ca", ["127.0.0.1"])),
    }
    started = {why: site.start(urls) for why, urls in wrong.items()}

    for why, label in started.items():
        exit_report = site.exit_report(label)
        assert (exit_report.kind, why in exit_report.reason) == ("broken", True), exit_report.reason
        log = next(tmp_path.parent.glob(f"tls-home*/machines/{label}.log")).read_text()
        assert not any(secret in exit_report.reason + log for secret in secrets_in(variables_for(right)))
    assert project.workers == 0


@pytest.mark.slow
def test_a_vast_instance_destroys_itself_at_max_spend(project, tls_servers, vast, bucket):
    site = Abandoned(
        project, tls_servers, VAST | {"orphan_timeout": 100}, machines=NEVER, output=f"{bucket}/out"
    )
    label = site.start(public_urls())
    wait_for(lambda: project.workers, "the machine to work")

    site.notes.fund(time.time())

    assert "max_spend" in site.exit_report(label).reason
    wait_for(lambda: not vast.alive, "the instance to go")
    assert [instance.destroyed_itself for instance in vast.instances.values()] == [True]


def test_a_pod_with_no_contact_ends_itself(project, tls_servers, runpod, bucket, closed_port):
    runpod.pod_key_may = {"podTerminate"}
    site = Abandoned(project, tls_servers, RUNPOD | {"orphan_timeout": 0.3}, output=f"{bucket}/out")
    label = site.start(replace(public_urls(), redis=f"rediss://127.0.0.1:{closed_port}"))

    assert "No contact" in site.exit_report(label).reason
    [pod] = runpod.instances.values()
    assert wait_for(lambda: pod.destroyed_itself, "the pod to end")


def status_with(state, shards=0, detail=None):
    mine = ConsumerStatus(id="a", host="h", pid=1, state=state, instance="mine", detail=detail)
    other = ConsumerStatus(id="b", host="h", pid=2, state="busy", instance="other")
    machines = {"mine": MachineTally(shards=shards)}
    return RunStatus(name="run", output="out", state="running", consumers=[mine, other], machines=machines)


@pytest.mark.parametrize(
    ("reading", "leaves_at", "kind"),
    [
        (lambda now: status_with("idle"), 100, "unneeded"),
        (lambda now: status_with("waiting", detail="The disk is full."), 100, "broken"),
        (lambda now: status_with("loading"), 390, "unneeded"),
        (lambda now: status_with("busy") if now <= 500 else None, 600, "broken"),
        (lambda now: status_with("idle", shards=min(now, 700)), 800, "unneeded"),
        (lambda now: status_with("busy"), 2000, "unneeded"),
    ],
)
def test_when_a_machine_counts_itself_an_orphan(reading, leaves_at, kind):
    watch = OrphanWatch("mine", orphan_timeout=100, boot_timeout=300, now=0)
    for now in range(0, 3000, 10):
        if status := reading(now):
            watch.note(status, now)
        if exit_report := watch.exit_report(now, funded_until=2000):
            break
    assert (exit_report.at, exit_report.kind) == (leaves_at, kind)
