"""Write the Prometheus rules, and Grafana's rules, contact points and dashboard. Run it by `make monitoring`."""

import argparse
import json
from itertools import combinations
from pathlib import Path
from typing import Any

import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from monitoring import dashboard
from monitoring.alerts import ALERTS, Alert

HERE = Path(__file__).parent
TROUBLESHOOTING = "docs/guides/troubleshooting.md"
CONTACTS = {"slack": "$SLACK_WEBHOOK_URL", "webhook": "$ALERT_WEBHOOK_URL"}


def _shared(alert: Alert, page: str) -> dict[str, Any]:
    return {
        "for": alert.wait,
        "labels": {"severity": alert.severity},
        "annotations": {"summary": alert.template, "runbook_url": f"{page}#{alert.anchor}"},
    }


def prometheus_rules(page: str) -> dict[str, Any]:
    rules = [{"alert": alert.name, "expr": alert.query, **_shared(alert, page)} for alert in ALERTS]
    return {"groups": [{"name": "shardfleet", "rules": rules}]}


def _grafana_rule(alert: Alert, page: str) -> dict[str, Any]:
    threshold = {
        "type": "threshold",
        "expression": "A",
        "conditions": [{"evaluator": {"type": "gt", "params": [0]}}],
    }
    return {
        "uid": f"shardfleet-{alert.name}",
        "title": alert.heading,
        "condition": "B",
        **_shared(alert, page),
        "noDataState": "OK",  # a query gives nothing while all is well
        # When Prometheus itself is down, one alert says so and the others keep their state.
        "execErrState": "Alerting" if alert.name == "MonitorAbsent" else "KeepLast",
        "data": [
            {
                "refId": "A",
                "datasourceUid": dashboard.DATASOURCE_UID,
                "relativeTimeRange": {"from": 600, "to": 0},
                "model": {"refId": "A", "expr": alert.query, "instant": True, "range": False},
            },
            {
                "refId": "B",
                "datasourceUid": "__expr__",
                "relativeTimeRange": {"from": 0, "to": 0},
                "model": {"refId": "B", **threshold},
            },
        ],
    }


def grafana_rules(page: str) -> dict[str, Any]:
    rules = [_grafana_rule(alert, page) for alert in ALERTS]
    group = {"name": "shardfleet", "folder": "shardfleet", "interval": "30s", "rules": rules}
    return {"apiVersion": 1, "groups": [group]}


def grafana_contacts(kinds: tuple[str, ...]) -> dict[str, Any]:
    if not kinds:
        return {"apiVersion": 1}
    receivers = [
        {"uid": f"shardfleet-{kind}", "type": kind, "settings": {"url": CONTACTS[kind]}} for kind in kinds
    ]
    return {
        "apiVersion": 1,
        "contactPoints": [{"name": "shardfleet", "receivers": receivers}],
        "policies": [{"receiver": "shardfleet", "group_by": ["alertname", "run_id"]}],
    }


def files(page: str = TROUBLESHOOTING) -> dict[Path, str]:
    documents = {
        "prometheus/rules.yaml": prometheus_rules(page),
        "grafana/provisioning/alerting/rules.yaml": grafana_rules(page),
    }
    for count in range(len(CONTACTS) + 1):
        for kinds in combinations(CONTACTS, count):
            documents[f"grafana/contacts/{'-'.join(['notify', *kinds])}.yaml"] = grafana_contacts(kinds)
    header = "# Written by `make monitoring`; edit monitoring/alerts.py or generate.py instead.\n"
    texts = {
        name: header + yaml.safe_dump(body, sort_keys=False, width=110) for name, body in documents.items()
    }
    board = json.dumps(dashboard.build(), cls=JSONEncoder, indent=1, sort_keys=True)
    texts["grafana/dashboards/shardfleet.json"] = board + "\n"
    return {HERE / name: text for name, text in texts.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page", default=TROUBLESHOOTING, help="the URL at which you serve that page")
    for path, text in files(parser.parse_args().page).items():
        path.write_text(text)
        print(path.relative_to(HERE.parent))
