"""A pool as a real Prometheus sees it, and the files that scale one on Kubernetes."""

import re

import pytest
import yaml

from shardfleet.cli.starters.writer import start
from shardfleet.spec.errors import UsageError
from shardfleet.views.page.documents import runs_page
from tests.support.prometheus import prometheus_scraping
from tests.support.waiting import wait_for
from tests.views.metrics import queries
from tests.views.metrics.conftest import start_monitor  # noqa: F401
from tests.views.metrics.readings import pooled


def scaler_in(folder, pool):
    start(folder, "kubernetes", None, None, pool)
    return yaml.safe_load((folder / "kubernetes/scaler.yaml").read_text())


@pytest.mark.slow
def test_the_dashboard_and_the_autoscaler_get_their_answers(team_on, quiet_urls, start_monitor, tmp_path):  # noqa: F811
    team = team_on(quiet_urls)
    [trigger] = scaler_in(tmp_path, team.pool)["spec"]["triggers"]
    monitor = start_monitor(team.project)
    with prometheus_scraping(monitor.url.removeprefix("http://"), tmp_path / "prometheus") as prometheus:

        def await_wanted(count):
            def answers():
                return [one["value"][1] for one in prometheus.query(trigger["metadata"]["query"])]

            wait_for(lambda: answers() == [str(count)], f"{count} consumers to be wanted")

        await_wanted(0)
        jobs = [team.job("first", num_shards=3).publish(), team.job("second", priority=-1).publish()]
        await_wanted(5)
        team.host()
        jobs[0].wait_starts(1)
        for query in queries.panel_queries():
            if "shardfleet_pool_" in query:
                wait_for(lambda query=query: prometheus.query(queries.filled_in(query, ".*")), query)
        wait_for(
            lambda: prometheus.query('shardfleet_pool_run_waiting{run="second",reason="in_line"}'), "the line"
        )
        await_wanted(5)
        for job in jobs:
            job.let_through()
        await_wanted(0)


def test_the_scaler_fits_kedas_schema_and_names_the_deployment(tmp_path):
    keda = pytest.importorskip("cloudcoil.models.keda.v1alpha1")
    scaler = scaler_in(tmp_path, "007")
    # The model drops a field that the schema lacks, so the way back shows a misspelt one.
    assert keda.ScaledObject.model_validate(scaler).model_dump(by_alias=True, exclude_unset=True) == scaler
    deployment = next(yaml.safe_load_all((tmp_path / "kubernetes/pool.yaml").read_text()))
    assert scaler["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    assert "--pool=007" in deployment["spec"]["template"]["spec"]["containers"][0]["command"]
    assert not (tmp_path / "run.toml").exists()


@pytest.mark.parametrize(("kind", "pool"), [("slurm", "gpus"), ("kubernetes", "a: b")])
def test_init_refuses_a_pool_that_it_cannot_write(tmp_path, kind, pool):
    with pytest.raises(UsageError, match="pool"):
        start(tmp_path, kind, None, None, pool)
    assert not any(tmp_path.iterdir())


def test_the_page_gives_each_run_a_row_with_its_owner_priority_and_place():
    waiting = pooled("waiting", owner="<b>owner", priority=7)
    waiting.pool.place = 3
    page = runs_page([waiting], lambda status: "/").decode()
    assert re.findall('"brief">(.*?)<', page) == ["gpus", "&lt;b&gt;owner", "7", "0", "0", "3"]
