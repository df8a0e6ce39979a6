"""Real Prometheus and promtool, and a reader for what the monitor exports."""

import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from shardfleet.host.ports import LOOPBACK, free_port
from shardfleet.servers.local.installer import ensure_installed
from shardfleet.spec.errors import UnreachableError
from tests.support.waiting import wait_for

MONITORING = Path(__file__).parents[2] / "monitoring"
_http = httpx.Client(trust_env=False, timeout=20)


def get(url, **params):
    return _http.get(url, params=params)


def promtool(*words, text=None):
    """Its output, which must report success."""
    if not shutil.which("promtool"):  # conda-forge's prometheus comes without it
        pytest.skip("promtool is not on PATH; Debian's `prometheus` package has it")
    done = subprocess.run(["promtool", *map(str, words)], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


class Scrape:
    def __init__(self, text):
        self.text = text
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]
        series = [(sample.name, *sorted(sample.labels.items())) for sample in self.samples]
        assert len(set(series)) == len(series), "a series is there twice"

    @classmethod
    def of(cls, url):
        return cls(get(f"{url}/metrics").raise_for_status().text)

    def find(self, metric, **labels):
        named = (sample for sample in self.samples if sample.name == f"shardfleet_{metric}")
        return [sample for sample in named if labels.items() <= sample.labels.items()]

    def value(self, metric, **labels):
        found = self.find(metric, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None

    def counters(self):
        rising = (family for family in self.families if family.type in ("counter", "histogram"))
        return {(s.name, *sorted(s.labels.items())): s.value for family in rising for s in family.samples}


class Prometheus:
    def __init__(self, url):
        self.url = url

    def is_ready(self):
        with suppress(httpx.TransportError):
            return get(f"{self.url}/-/ready").is_success

    def api(self, path, **params):
        answer = get(f"{self.url}/api/v1/{path}", **params).json()
        assert answer["status"] == "success", (params, answer)
        return answer["data"]

    def query(self, expression):
        return self.api("query", query=expression)["result"]

    def firing(self):
        return [alert for alert in self.api("alerts")["alerts"] if alert["state"] == "firing"]


def _program():
    try:
        return (
            shutil.which("prometheus")
            or ensure_installed("prometheus", ["prometheus >=2.34"], print) / "bin/prometheus"
        )
    except UnreachableError as error:
        pytest.skip(f"prometheus is not on PATH. {error.cause}")


@contextmanager
def prometheus_scraping(target, folder):
    """With the configuration and rules that Compose mounts, at a quicker pace."""
    config = yaml.safe_load((MONITORING / "prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["scrape_configs"][0]["static_configs"] = [{"targets": [target]}]
    shutil.copytree(MONITORING / "prometheus", folder)
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"{LOOPBACK}:{free_port()}"
    with subprocess.Popen(
        [
            _program(),
            "--config.file=prometheus.yml",
            f"--web.listen-address={address}",
            "--storage.tsdb.path=data",
            "--log.level=warn",
        ],
        cwd=folder,
    ) as process:
        try:
            server = Prometheus(f"http://{address}")
            wait_for(server.is_ready, "Prometheus to start")
            yield server
        finally:
            process.kill()
