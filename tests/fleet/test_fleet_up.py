"""`fleet up` as a user runs it, with real servers over TLS, a real bucket and real consumers."""

import io
import json
import os
import signal
import time
import zipfile

import psutil
import pytest

import shardfleet
from shardfleet.api.control import cancel
from shardfleet.cli.status_text import status_lines
from shardfleet.fleet import labels, spend
from shardfleet.fleet.providers.registry import open_provider
from shardfleet.queue.ledger.client import Ledger
from shardfleet.servers.services import services_env
from shardfleet.storage import open_store
from shardfleet.text.redaction import secrets_in
from tests.fleet.project import NEVER, RUNPOD, VAST, cli
from tests.support.fake_vendor import lost_reply
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tls_servers")]


def everything_stored(output):
    store = open_store(output)
    for entry in store.list():
        content = store.read(entry.name)
        if entry.name.endswith(".zip"):
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                content = b"".join(map(archive.read, archive.namelist()))
        yield content.decode()


def test_a_ramp_of_1_2_4_finishes_a_run_and_leaves_no_machine_and_no_secret(
    site, project, request, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "hf_forwarded_secret")
    monkeypatch.setenv("OTHER_TOKEN", "not_forwarded_secret")
    fleet, keys = site.fleet_keys | {"env": ["HF_TOKEN"]}, {}
    if site.vendor:
        keys["output"] = f"{request.getfixturevalue('bucket')}/tokens"
        fleet["env"] += [name for name in os.environ if name in request.getfixturevalue("minio").env]
    if site.name == "docker":
        fleet["volumes"] = [*fleet["volumes"], f"{project.marks}:{project.marks}"]
    (project.code / ".env").write_text("HF_TOKEN=hf_forwarded_secret")
    project.describe(fleet, machines=4, **keys)

    up = project.up()
    up.until(lambda: project.workers >= 2, "two machines to work")
    seen = [*psutil.Process(up.process.pid).cmdline(), shardfleet.status(project.output).model_dump_json()]
    said = up.ends_with(0)

    status, state = shardfleet.status(project.output), project.state
    assert (status.state, status.shards.done, status.counts["tokens"]) == ("complete", 16, 8000)
    assert "No machine is left" in said
    assert not [m for m in open_provider(site.name).list() if labels.run_of(m.label) == status.run_id]
    first, second, *last_two = state.rentals
    assert (len(last_two), project.workers) == (2, 4)
    assert first.ready_at <= second.requested_at
    assert all(second.ready_at <= rental.requested_at for rental in last_two)
    assert sum(host.shards for host in status.fleet.hosts) == 16

    inside, arguments = json.loads(next(project.marks.iterdir()).read_text()).values()
    seen += arguments
    assert inside["HF_TOKEN"] == "hf_forwarded_secret"
    assert not {"OTHER_TOKEN", "VAST_API_KEY", "RUNPOD_API_KEY", "CONTAINER_API_KEY"} & set(inside)
    assert inside["SHARDFLEET_AMQP_URL"].startswith("amqps://consumer:")
    shown = "\n".join(status_lines(status))
    if vendor := site.vendor:
        assert (vendor.alive, vendor.peak) == ([], 4)
        assert status.fleet.spend_dollars == pytest.approx(vendor.bill(), rel=0.3)
        assert "spent $" in shown and "per million tokens" in shown
        assert vendor.key not in json.dumps([each.body for each in vendor.requests])
        seen.append(vendor.logs())
    else:
        assert status.fleet.spend_dollars is None
    names = ("HF_TOKEN", "OTHER_TOKEN", "VAST_API_KEY", "RUNPOD_API_KEY", "AWS_SECRET_ACCESS_KEY")
    secrets = {os.environ[name]: name for name in names if name in os.environ}
    secrets |= secrets_in(services_env()) | secrets_in(services_env(public=True))
    seen += [said, shown, status.model_dump_json(), *everything_stored(project.output)]
    assert any("fleet.agent" in text for text in seen)
    assert [name for value, name in secrets.items() if any(value in text for text in seen)] == []


def test_150_tokens_a_second_costs_one_machine_and_the_fix_needs_no_new_image(project, vast, bucket):
    project.set_rate("TOKENS_PER_SECOND = 150")
    project.describe(VAST, output=f"{bucket}/tokens")

    status, said = cli("fleet", "up", project.file, "--yes")

    assert status == 4
    assert "failed its gate" in said and "measured 150, expected 45 to 55" in said
    assert (len(vast.instances), vast.alive) == (1, [])
    assert shardfleet.status(project.output).shards.done == 0

    project.set_rate("TOKENS_PER_SECOND = 50")
    project.describe(VAST | {"ramp": [1]}, output=project.output)
    vast.inject(vast.create_route, vast.failed_create_with_contract, times=1)
    vast.inject(vast.create_route, lost_reply, times=1)
    vast.peak = 0

    assert cli("fleet", "up", project.file, typed="y\n")[0] == 0

    _, useless, unanswered = vast.instances.values()
    assert (vast.alive, vast.peak, len(vast.calls(vast.create_route))) == ([], 1, 3)
    assert (useless.process, useless.host != unanswered.host) == (None, True)


def test_a_handler_that_cannot_load_costs_one_machine(project, runpod, bucket):
    project.set_rate("import torch_that_is_missing")
    project.describe(RUNPOD, output=f"{bucket}/tokens")

    status, said = cli("fleet", "up", project.file, "--yes")

    assert status == 4
    assert "handler did not load" in said and "No module named 'torch_that_is_missing'" in said
    assert (len(runpod.instances), runpod.alive) == (1, [])


def test_a_handler_that_loads_for_ever_costs_one_machine(project):
    project.set_rate("import time; time.sleep(600)")
    project.describe({"provider": "local"})
    first = project.up()
    # The timeout is shortened only once the machine is known to be loading, however slow this one is.
    first.until(
        lambda: (state := project.state) and any(r.heard for r in state.rentals), "the handler to load"
    )
    first.process.kill()
    first.process.wait()

    status, said = cli("fleet", "up", project.file, "--fleet", "boot_timeout=0.1")

    assert (status, "handler did not load: not ready within boot_timeout" in said) == (4, True)
    assert (len(project.state.rentals), open_provider("local").list()) == (1, [])


def test_a_killed_controller_is_replaced_by_one_of_two_and_the_cap_holds(project, vast, bucket, tls_servers):
    vast.price = 3600.0  # a dollar a second
    fleet = VAST | {"ramp": [1, 2], "max_spend": 10_000}
    project.describe(fleet, machines=NEVER, output=f"{bucket}/tokens")
    first = project.up()
    first.until(lambda: project.workers == 2, "two machines to work")
    first.process.kill()
    first.process.wait()
    with Ledger(tls_servers) as redis:
        redis.command("FLUSHALL")

    rivals = [project.up(), project.up()]
    loser = wait_for(lambda: next((each for each in rivals if not each.running), None), "one to give way")
    assert "already has a controller" in loser.ends_with(2)
    [winner] = [each for each in rivals if each is not loser]
    winner.until(lambda: "Carrying on with 2 machines" in winner.text, "the other to reattach")
    assert spend.cost(project.state.rentals, time.time()) == pytest.approx(vast.bill(), abs=3)

    winner.process.kill()
    winner.process.wait()
    cap = round(vast.bill()) + 8
    status, said = cli("fleet", "up", project.file, "--yes", "--fleet", f"max_spend={cap}")

    print(f"cap {cap}, bill {vast.bill():.2f}")
    assert (status, "has reached max_spend" in said) == (5, True)
    assert (len(vast.instances), vast.alive) == (2, [])
    assert vast.bill() == pytest.approx(cap, abs=2 * 3 * 2.01)  # twice stale_after, at the fleet's rate
    assert shardfleet.status(project.output).state == "blocked"


@pytest.mark.parametrize(("how", "status"), [("cancel", 5), ("down", 5), ("interrupt", 130)])
def test_every_way_of_stopping_leaves_no_machine(project, runpod, bucket, how, status):
    runpod.boots = False
    project.describe(RUNPOD | {"ramp": [2]}, output=f"{bucket}/tokens")
    up = project.up()
    up.until(lambda: len(runpod.alive) == 2, "two machines")

    if how == "interrupt":
        up.process.send_signal(signal.SIGINT)
    elif how == "cancel":
        cancel(project.output)
    else:
        assert "Destroyed 2 machines" in cli("fleet", "down", project.output)[1]

    up.ends_with(status)
    assert (len(runpod.instances), runpod.alive) == (2, [])
    assert shardfleet.status(project.output).fleet.dollars_per_hour == 0
