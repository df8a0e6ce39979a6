"""/metrics and /healthz on real servers, well and unwell."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest

from shardfleet.queue.ledger.client import Ledger
from shardfleet.spec.errors import UsageError
from shardfleet.views.metrics.exporter import Reading
from shardfleet.views.metrics.reader import ENDED_RUNS_SHOWN, ServerReader
from shardfleet.views.metrics.server import MetricsServer
from tests.support.prometheus import Scrape, get
from tests.support.proxy import Proxy
from tests.support.waiting import wait_for
from tests.views.metrics.ledgers import enter_consumer, enter_run
from tests.views.metrics.readings import consumer


@contextmanager
def served(urls):
    with (
        MetricsServer("127.0.0.1", 0) as server,
        ServerReader(urls) as reader,
        server.serving(reader.read, lambda: True),
    ):
        yield server.url


def with_no_timeout(redis_url):
    """A call to a frozen Redis then hangs for good, and so does a scrape that waits for it."""
    return f"{redis_url}?socket_timeout=3600"


def dependencies(metrics):
    return {sample.labels["dependency"]: sample.value for sample in metrics.find("dependency_up")}


@pytest.mark.parametrize("fault", [Proxy.cut, Proxy.blackhole], ids=["down", "frozen"])
def test_metrics_answer_and_say_which_server_is_away(quiet_urls, fault):
    with Proxy(quiet_urls.amqp) as rabbitmq, Proxy(quiet_urls.redis) as redis, Ledger(quiet_urls) as server:
        enter_run(server, "r1")
        with served(replace(quiet_urls, amqp=rabbitmq.url, redis=with_no_timeout(redis.url))) as url:
            assert Scrape.of(url).value("queue_messages", queue="work") == 0

            fault(rabbitmq)
            metrics = Scrape.of(url)
            assert dependencies(metrics) == {"redis": 1, "rabbitmq": 0}
            assert metrics.find("shards") and not metrics.find("queue_messages")

            fault(redis)
            with ThreadPoolExecutor(6) as pool:
                for metrics in pool.map(Scrape.of, [url] * 6):
                    assert dependencies(metrics) == {"redis": 0, "rabbitmq": 0}
                    assert not metrics.find("shards")
            assert get(f"{url}/healthz").status_code == 200

            rabbitmq.restore()
            redis.restore()
            wait_for(lambda: Scrape.of(url).find("queue_messages"), "both servers to be seen again")


def test_hung_calls_do_not_pile_up(quiet_urls):
    with Proxy(quiet_urls.amqp) as rabbitmq, Proxy(quiet_urls.redis) as redis:
        urls = replace(quiet_urls, amqp=rabbitmq.url, redis=with_no_timeout(redis.url))
        rabbitmq.blackhole()
        redis.blackhole()
        with ServerReader(urls, patience=0.05) as reader:
            before = set(threading.enumerate())
            assert [reader.read() for _ in range(6)] == [Reading(redis_up=False, rabbitmq_up=False)] * 6
            wait_for(lambda: redis.connections, "the call to reach Redis")
            readers = [
                thread for thread in set(threading.enumerate()) - before if thread.name == "scrape-read"
            ]
            rabbitmq.cut()
            redis.cut()
    assert redis.connections == 1
    assert 1 <= len(readers) <= 2  # RabbitMQ's client may have given up by itself


def test_scrapes_that_overlap_share_one_reading(quiet_urls):
    everyone, lock = threading.Barrier(6, timeout=60), threading.Lock()

    class LockOnceAllHaveCome:
        def __enter__(self):
            everyone.wait()
            lock.acquire()

        def __exit__(self, *_):
            lock.release()

    with ServerReader(quiet_urls) as reader, ThreadPoolExecutor(6) as pool:
        earlier = reader.read()
        reader._lock = LockOnceAllHaveCome()
        first, *others = pool.map(ServerReader.read, [reader] * 6)
    assert first is not earlier and all(reading is first for reading in others)


def test_250_consumers_take_no_more_round_trips_than_one_and_leave_no_series(quiet_urls, own_redis):
    with Ledger(quiet_urls) as server, served(quiet_urls) as url, own_redis.client() as client:

        def round_trips():
            before = client.info("stats")["total_reads_processed"]
            Scrape.of(url)
            return client.info("stats")["total_reads_processed"] - before

        ledger = enter_run(server, "r1")
        consumers = [consumer(number, stale_after=600) for number in range(250)]
        for one in consumers:
            enter_consumer(ledger, one)
        assert len(Scrape.of(url).find("gpu_up")) == 250
        for_all = round_trips()
        for one in consumers[1:]:
            ledger.retire(one.id)
        assert for_all <= round_trips()
        samples = Scrape.of(url).samples
        assert {sample.labels["host"] for sample in samples if "host" in sample.labels} == {"h0"}


def test_ended_runs_are_bounded_and_an_unreadable_run_spoils_no_other(quiet_urls):
    with Ledger(quiet_urls) as server, served(quiet_urls) as url:
        server.command("HSET", enter_run(server, "damaged").key("meta"), "fleet", "{")
        enter_run(server, "open")
        ended = [enter_run(server, f"ended{n:02}", "complete").run_id for n in range(ENDED_RUNS_SHOWN + 5)]
        metrics = Scrape.of(url)
        assert {sample.labels["run_id"] for sample in metrics.find("run_state")} == {"open", *ended[5:]}
        assert metrics.value("runs_unread") == 1


def test_healthz_fails_when_the_passes_stop():
    with MetricsServer("127.0.0.1", 0) as server, server.serving(lambda: Reading(True, True), lambda: False):
        assert get(f"{server.url}/healthz").status_code == 503
        assert get(f"{server.url}/").status_code == 404
        assert Scrape.of(server.url).value("monitor_healthy") == 0


def test_an_empty_address_does_not_mean_every_interface():
    with pytest.raises(UsageError, match="--bind is empty"):
        MetricsServer("", 0)


def test_a_taken_port_is_an_error_only_when_it_was_asked_for(project_on, quiet_urls):
    project = project_on(quiet_urls)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in project.cli("monitor", "--port", taken.getsockname()[1], expect=2).stderr
    with ExitStack() as stack:
        try:
            stack.enter_context(socket.create_server(("127.0.0.1", 9410)))
        except OSError:
            pytest.skip("another program has port 9410, and may give it up at any moment")
        standby = project.start("monitor")
        wait_for(lambda: "Monitoring" in standby.text, "the monitor to start")
    assert "127.0.0.1:9410: the port is taken. Going on without metrics" in standby.text
    standby.terminate()
    standby.finish()
