"""The queries in the files that Grafana and Prometheus are given."""

import json

import yaml

from tests.support.prometheus import MONITORING


def load(name):
    return yaml.safe_load((MONITORING / name).read_text())


def dashboard():
    return json.loads((MONITORING / "grafana/dashboards/shardfleet.json").read_text())


def panel_queries():
    return [target["expr"] for panel in dashboard()["panels"] for target in panel.get("targets", ())]


def variable_query():
    [variable] = dashboard()["templating"]["list"]
    return variable["query"].removeprefix("query_result")


def prometheus_rules():
    return load("prometheus/rules.yaml")["groups"][0]["rules"]


def grafana_rules():
    return load("grafana/provisioning/alerting/rules.yaml")["groups"][0]["rules"]


def alert_queries():
    return [rule["expr"] for rule in prometheus_rules()] + [
        r["data"][0]["model"]["expr"] for r in grafana_rules()
    ]


def filled_in(query, run):
    return query.replace("$run", run).replace("$__rate_interval", "1m").replace("$__range", "1h")
