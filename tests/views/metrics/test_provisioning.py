"""The generated files, against their source, the metrics, the docs and Grafana's documented format."""

import re
import warnings
from itertools import combinations

import pytest

from monitoring.alerts import ALERTS
from shardfleet.views.metrics.catalog import CATALOG, PREFIX
from tests.support.prometheus import MONITORING, promtool
from tests.views.metrics import queries

# The SDK urges its newer dashboard form, even on import. File provisioning takes the classic one.
pytestmark = pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    pytest.importorskip("grafana_foundation_sdk")
    from grafana_foundation_sdk.cog.plugins import register_default_plugins
    from grafana_foundation_sdk.models.dashboard import Dashboard

    from monitoring import generate

DOCS = MONITORING.parent / "docs"
PROMQL = {
    "absent", "and", "by", "changes", "clamp_min", "count", "group", "group_left", "histogram_quantile", "increase",
    "last_over_time", "max", "min", "min_over_time", "offset", "on", "or", "predict_linear", "rate", "sum",
    "time", "topk", "unless",
}  # fmt: skip


def test_the_files_are_what_make_monitoring_writes():
    page = queries.prometheus_rules()[0]["annotations"]["runbook_url"].partition("#")[0]
    assert [path for path, text in generate.files(page).items() if path.read_text() != text] == []


def test_prometheus_accepts_its_configuration():
    assert f"{len(ALERTS)} rules found" in promtool(
        "check", "config", MONITORING / "prometheus/prometheus.yml"
    )


def test_queries_name_only_metrics_and_labels_that_are_exported():
    labels = {"le", "instance"}.union(*(definition.labels for definition in CATALOG.values()))
    known = {PREFIX + name for name in CATALOG} | {f"{PREFIX}shard_duration_seconds_bucket"} | labels | PROMQL
    for query in [*queries.panel_queries(), queries.variable_query(), *queries.alert_queries()]:
        words = re.findall(r"\b[A-Za-z_]\w*", re.sub(r'"[^"]*"|\$\w+', "", query))
        assert set(words) <= known, query
        for name, matchers in re.findall(r"shardfleet_(\w+?)(?:_bucket)?\{([^}]*)}", query):
            assert set(re.findall(r"(\w+)[=!]", matchers)) <= set(CATALOG[name].labels), query


def test_grafana_rules_follow_the_documented_format():
    document = queries.load("grafana/provisioning/alerting/rules.yaml")
    [source] = queries.load("grafana/provisioning/datasources/shardfleet.yaml")["datasources"]
    [group] = document["groups"]
    assert document["apiVersion"] == 1 and group["name"] and group["folder"]
    assert re.fullmatch(r"[1-9]\d*0s", group["interval"])
    assert (
        len({rule["uid"] for rule in group["rules"]}) == len({rule["title"] for rule in group["rules"]}) == 15
    )
    for rule, twin in zip(group["rules"], queries.prometheus_rules(), strict=True):
        query, threshold = rule["data"]
        assert re.fullmatch(r"[\w-]{1,40}", rule["uid"])
        assert "$" not in repr([rule["title"], rule["labels"]]), "Grafana would expand it"
        assert (rule["condition"], threshold["model"]["expression"]) == (threshold["refId"], query["refId"])
        assert (query["datasourceUid"], threshold["datasourceUid"]) == (source["uid"], "__expr__")
        assert query["model"]["instant"] and query["model"]["expr"] == twin["expr"]
        assert rule["noDataState"] == "OK"
        assert all(rule[key] == twin[key] for key in ("for", "labels", "annotations"))


def test_summaries_use_only_labels_that_the_alert_has():
    assert all(set(re.findall(r"\{(\w+)}", alert.summary)) <= set(alert.labels) for alert in ALERTS)


def test_the_dashboard_loads_into_the_sdk_and_fits_its_grid():
    register_default_plugins()
    board = queries.dashboard()
    assert Dashboard.from_json(board).uid == "shardfleet"
    [source] = queries.load("grafana/provisioning/datasources/shardfleet.yaml")["datasources"]
    panels = [panel for panel in board["panels"] if panel["type"] != "row"]
    assert len({panel["id"] for panel in board["panels"]}) == len(board["panels"])
    assert all(panel["datasource"]["uid"] == source["uid"] and panel["targets"] for panel in panels)
    cells = [
        {(x, y) for x in range(at["x"], at["x"] + at["w"]) for y in range(at["y"], at["y"] + at["h"])}
        for at in (panel["gridPos"] for panel in board["panels"])
    ]
    assert all(one.isdisjoint(other) for one, other in combinations(cells, 2))
    assert max(x for panel in cells for x, _ in panel) == 23


def test_each_alert_links_to_a_heading_of_the_troubleshooting_page():
    headings = re.findall(r"(?m)^## (.+)$", (DOCS / "guides/troubleshooting.md").read_text())
    anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
    links = [rule["annotations"]["runbook_url"] for rule in queries.prometheus_rules()]
    assert {link.partition("#")[2] for link in links} <= anchors


def test_the_docs_list_every_metric_and_alert():
    text = (DOCS / "reference/metrics.md").read_text()
    assert [name for name in [*CATALOG, *(alert.name for alert in ALERTS)] if f"`{name}" not in text] == []
