"""What is refused before anything is rented, and `plan`, `down` and `gc` with no servers."""

import json
import time
from pathlib import Path

import pytest

from shardfleet.cli.fleet_text import fleet_lines
from shardfleet.fleet import labels, preflight
from shardfleet.fleet.state import FleetState, Rental
from shardfleet.fleet.state_file import StateFile
from shardfleet.output.records import Records, RunRecord
from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.errors import UsageError
from shardfleet.spec.fleet_report import FleetReport, HostReport
from shardfleet.spec.run import Run
from shardfleet.storage import open_store
from tests.fleet.project import VAST, cli
from tests.support.fake_vendor import answer

EXAMPLE = Path(__file__).parents[2] / "producers/fleet.toml"


def fleet_on_record(output, vendor, run_id, machines=1, *, controlled=False):
    store = open_store(str(output))
    store.prepare()
    Records(store).create_run(RunRecord(format=2, run_id=run_id, name="run", recipe={}))
    file = StateFile(store)
    state = file.claim(FleetState(run_id=run_id, provider=vendor.name), lease=60)
    made = [vendor.add(labels.new_label(run_id), env={labels.OUTPUT: str(output)}) for _ in range(machines)]
    state.rentals = [Rental(label=m.label, id=m.id, price=1, requested_at=time.time() - 3600) for m in made]
    file.save(state) if controlled else file.release(state)
    return made


@pytest.mark.parametrize(
    ("fleet", "message"),
    [
        ({"provider": "aws"}, "fleet.provider"),
        ({"image": None}, "needs an `image`"),
        ({"image": "x; rm -rf"}, "should look like"),
        ({"ramp": [5, 1]}, "rising"),
        ({"ramp": [0]}, "rising"),
        ({"max_spend": 0}, "max_spend"),
        ({"max_spend": True}, "max_spend"),
        ({"max_spent": 5}, "Did you mean `max_spend`"),
        ({"disk": 80}, "means bytes"),
        ({"env": ["VAST_API_KEY"]}, "never goes to a machine"),
        ({"env": ["HF_TOKEN=hunter2hunter2"]}, "entry 1 is not a variable's name"),
        ({"env": "HF_TOKEN=hunter2hunter2"}, "list of names"),
        ({"volumes": ["/a:/b"]}, "only with"),
    ],
)
def test_a_bad_fleet_table_is_explained(project, fleet, message):
    project.describe(VAST | fleet)
    status, said = cli("fleet", "up", project.file)
    assert (status, message in said, "hunter2" in said) == (2, True, False), said


@pytest.mark.parametrize(
    ("fleet", "keys", "message"),
    [
        ({"max_spend": None}, {}, "needs `max_spend`"),
        ({}, {"shard_timeout": None}, "needs `shard_timeout`"),
        ({}, {"output": "out"}, "`output` is on this machine"),
        ({}, {"input": "*.py", "num_shards": None}, "`input` is on this machine"),
        ({"env": []}, {}, "need AWS_ACCESS_KEY_ID"),
        ({"env": ["UNSET_NAME"]}, {}, "UNSET_NAME, which is not set"),
        ({"env": ["KEY_UNDER_ANOTHER_NAME"]}, {}, "holds your VAST_API_KEY"),
        ({}, {}, "services up --public"),
    ],
)
def test_what_a_paid_fleet_refuses_before_it_calls_anyone(
    project, vast, bucket, monkeypatch, fleet, keys, message
):
    monkeypatch.setenv("KEY_UNDER_ANOTHER_NAME", vast.key)
    project.describe(VAST | fleet, **{"output": f"{bucket}/out"} | keys)
    status, said = cli("fleet", "up", project.file, "--yes")
    assert (status, message in said, vast.requests) == (2, True, []), said


@pytest.mark.parametrize(
    ("amqp", "redis", "message"),
    [
        ("amqp://queue.example", "rediss://queue.example", "RabbitMQ's URL is plain text"),
        ("amqps://a.example,amqp://b.example", "rediss://queue.example", "RabbitMQ's URL is plain text"),
        ("amqps://queue.example", "redis://queue.example", "Redis's URL is plain text"),
        ("amqps://localhost", "rediss://queue.example", "RabbitMQ is on loopback"),
        ("amqps://queue.example", "rediss://u:p@127.1:6380", "Redis is on loopback"),
        ("amqps://queue.example", "rediss://[::1]", "Redis is on loopback"),
    ],
)
def test_a_real_vendor_gets_no_loopback_or_plain_text_server(monkeypatch, amqp, redis, message):
    monkeypatch.setenv("SHARDFLEET_VAST_URL", "https://vendor.invalid")  # only compared, never called
    fleet = Run(handler="h.py:f", num_shards=1, output="out", fleet=VAST).fleet
    preflight.check_servers(fleet, ServerUrls("amqps://queue.example", "rediss://queue.example"))
    with pytest.raises(UsageError, match=message):
        preflight.check_servers(fleet, ServerUrls(amqp, redis))


def test_a_real_vendor_gets_no_loopback_bucket(project, bucket, monkeypatch):
    monkeypatch.setenv("SHARDFLEET_VAST_URL", "https://vendor.invalid")  # only compared, never called
    project.describe(VAST, output=f"{bucket}/out")
    with pytest.raises(UsageError, match="AWS_ENDPOINT_URL is on loopback"):
        preflight.check_run(Run.load(project.file))


@pytest.mark.parametrize(("typed", "status"), [("n\n", 5), ("\n", 5), ("", 2)])
def test_up_asks_before_it_spends(project, vast, bucket, tls_servers, typed, status):
    project.describe(VAST, output=f"{bucket}/out")
    ended, said = cli("fleet", "up", project.file, typed=typed)
    assert (ended, "up to $100.00" in said, vast.instances) == (status, True, {})
    assert list(open_store(project.output).list()) == []


def test_plan_prices_the_ramp_and_rents_nothing(project, vast):
    project.describe(VAST | {"ramp": [1, 2, 50], "gpu_types": ["L40S"]}, num_shards=5)
    status, said = cli("fleet", "plan", project.file)
    assert status == 0
    assert said.index("$0.412/h") < said.index("$0.428/h") < said.index("$0.444/h")
    assert "5 machines  $1.28/h  for the 3 on offer" in said
    assert "`fleet up` would refuse" in said
    assert vast.requests == vast.calls(vast.search_route)
    assert not Path(project.output).exists()


def test_the_example_run_file_is_fit_to_rent_with(monkeypatch):
    run = Run.load(EXAMPLE)
    for name in run.fleet.env:
        monkeypatch.setenv(name, "https://store.invalid")  # only compared, never called
    preflight.check_run(run)
    assert Path(run.locate(run.handler.rpartition(":")[0])).is_file()


def test_down_needs_no_server_and_touches_only_its_own_run(project, vendor):
    fleet_on_record(project.output, vendor, "aaaaaaaaaaaa", machines=2, controlled=True)
    vendor.add(labels.new_label("aaaaaaaaaaaa"))  # one that the state never learnt of
    others = [vendor.add(labels.new_label("bbbbbbbbbbbb")), vendor.add("notebook")]

    status, said = cli("fleet", "down", project.output)

    assert (status, vendor.alive) == (0, others)
    assert "Destroyed 3 machines" in said and "$2.00" in said
    report = json.loads(cli("status", project.output, "--json")[1])["fleet"]
    assert (round(report["spend_dollars"], 1), report["machines_running"]) == (2, 0)
    assert "Destroyed 0 machines" in cli("fleet", "down", project.output)[1]


def test_an_unconfirmed_down_exits_3_with_the_ids(project, vendor, monkeypatch):
    monkeypatch.setenv("SHARDFLEET_API_PACE", "0.001")
    made = fleet_on_record(project.output, vendor, "aaaaaaaaaaaa", machines=7)
    vendor.inject(vendor.destroy_route, answer(500, {"detail": "try later"}))
    status, said = cli("fleet", "down", project.output)
    assert (status, "500: try later" in said) == (3, True)
    assert all(instance.id in said for instance in made)


def test_down_on_a_path_with_no_fleet_confirms_nothing(project):
    status, said = cli("fleet", "down", project.output)
    assert (status, "fleet gc" in said) == (2, True)


def test_gc_lists_first_and_destroys_only_our_orphans(project, vendor, tmp_path):
    fleet_on_record(tmp_path / "dead", vendor, "aaaaaaaaaaaa")
    vendor.add(labels.new_label("cccccccccccc"), env={labels.OUTPUT: str(tmp_path / "deleted")})
    [tended] = fleet_on_record(tmp_path / "live", vendor, "bbbbbbbbbbbb", controlled=True)
    strangers = [vendor.add("shardfleet-test"), vendor.add(None)]

    status, said = cli("fleet", "gc", typed="n\n")
    assert (status, len(vendor.alive)) == (5, 5)
    assert said.index("3 machines with a shardfleet label") < said.index("Destroy 2 machines")

    assert cli("fleet", "gc", typed="y\n")[0] == 0
    assert vendor.alive == [tended, *strangers]

    unknown = vendor.add(labels.new_label("dddddddddddd"))
    assert (cli("fleet", "gc", "--yes")[0], unknown in vendor.alive) == (3, True)
    assert (cli("fleet", "gc", "--provider", vendor.name, "--all", "--yes")[0], vendor.alive) == (
        0,
        strangers,
    )


def test_gc_does_not_take_a_failed_listing_for_an_empty_one(project, vast, runpod, tmp_path):
    fleet_on_record(tmp_path / "dead", runpod, "aaaaaaaaaaaa")
    vast.inject(vast.list_route, answer(410, {"error": "deprecated_endpoint"}))
    status, said = cli("fleet", "gc", "--yes")
    assert (status, "vast: 0" in said, runpod.alive) == (3, False, [])


def test_gc_deletes_only_idle_endpoints_of_that_name(runpod):
    runpod.page_size = 2
    idle, busy, woken = (runpod.add_endpoint(f"encoder-{name}") for name in ("idle", "busy", "woken"))
    kept = [
        busy,
        woken,
        runpod.add_endpoint("encoder-web", type="LOAD_BALANCER"),
        runpod.add_endpoint("chat"),
    ]
    queued = {"jobs": {"inQueue": 1, "inProgress": 0}}
    runpod.inject(("GET", f"/v2/{busy.id}/health"), answer(200, queued))
    assert cli("fleet", "gc", "--endpoints", "encoder-*", typed="n\n")[0] == 5
    assert idle.id in runpod.endpoints
    runpod.inject(("GET", f"/v2/{woken.id}/health"), lambda request, serve: serve(), times=1)
    runpod.inject(("GET", f"/v2/{woken.id}/health"), answer(200, queued))

    status, said = cli("fleet", "gc", "--endpoints", "encoder-*", typed="y\n")

    assert (status, list(runpod.endpoints.values())) == (0, kept)
    assert "Kept encoder-woken" in said


def test_a_report_shows_what_is_known_and_nothing_else():
    host = HostReport(host="7\n\x1b[2J", state="working", spend_dollars=3, dollars_per_unit={"tokens": 2e-7})
    known = {"spend_dollars": 30, "max_spend_dollars": 40, "dollars_per_hour": 9, "forecast_dollars": 55}
    report = FleetReport(provider="vast", updated_at=0, ramp=[1], hosts=[host], **known)
    lines = list(fleet_lines(report))
    assert lines[0] == "Fleet on vast: step 1 of 1, spent $30.00 of $40.00, $9.00/h"
    assert "last reported" in lines[1] and "forecast $55.00 in all, OVER max_spend" in lines[2]
    assert "$0.20 per million tokens" in lines[3] and lines[3].isprintable()
    assert "$" not in "".join(fleet_lines(FleetReport(provider="local", updated_at=0, ramp=[1])))
