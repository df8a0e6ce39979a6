"""`doctor`: each thing that a run depends on, checked alone."""

import tempfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardfleet.broker.client import Broker
from shardfleet.consumer.edges.handler_process import check_handler
from shardfleet.host.gpu.watch import survey_cards
from shardfleet.host.machine import disk_free
from shardfleet.ledger.client import Ledger
from shardfleet.model.errors import BrokerError, LedgerError, ShardfleetError, StoreError, UsageError
from shardfleet.model.gpu import Gpu
from shardfleet.model.run import Run
from shardfleet.model.servers import ServerUrls
from shardfleet.model.units import plural, show_size
from shardfleet.runs.publishing import checked_plan
from shardfleet.runs.sites import Target, records_of
from shardfleet.servers.access import running_servers
from shardfleet.servers.settings import load_settings
from shardfleet.supervisor.crew import Crew

_LOW_DISK = 100 * 1024**2


class Finding(NamedTuple):
    subject: str
    text: str | Gpu
    fault: ShardfleetError | None = None


def _check(subject: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, check())
    except ShardfleetError as error:
        return Finding(subject, error.cause, error)


def examine(target: Target | None) -> Iterator[Finding]:
    yield from _servers()
    yield _check("Scratch", lambda: _room(str(load_settings().scratch or tempfile.gettempdir())))
    yield from _gpus()
    if target is not None:
        yield _check("Output", lambda: _output(target))
    if isinstance(target, Run):
        yield _check("Inputs", lambda: _inputs(target))
        yield _check("Consumers", lambda: plural(Crew.for_run(target, None).consumers, "consumer") + " here")
        yield _check("Handler", lambda: _handler(target))


def _servers() -> Iterator[Finding]:
    try:
        with running_servers() as urls:
            if urls is None:
                yield Finding(
                    "Servers", "the local ones are not running; they start when a command needs them"
                )
            else:
                yield _check("RabbitMQ", lambda: _broker(urls))
                yield _check("Redis", lambda: _ledger(urls))
    except ShardfleetError as error:
        yield Finding("Servers", error.cause, error)


def _broker(urls: ServerUrls) -> str:
    with Broker(urls) as broker:
        connection = broker.connect()
        if alarm := broker.alarm():
            raise BrokerError(
                f"RabbitMQ is refusing messages because of an alarm ({alarm}).",
                "Free disk space or memory on the broker's host.",
            )
        return f"{connection.version} at {connection.address}"


def _ledger(urls: ServerUrls) -> str:
    with Ledger(urls) as ledger:
        info = ledger.command("INFO")
        version = str(info.get("redis_version", "0"))
        if [int(part) for part in version.split(".")[:2]] < [6, 2] or info.get("cluster_enabled"):
            raise LedgerError(f"Redis {version} will not do.", "Use 6.2 or later, without cluster mode.")
        if info.get("maxmemory") and str(info.get("maxmemory_policy", "")).startswith("allkeys"):
            raise LedgerError("Redis may evict the ledger's keys.", "Set its maxmemory-policy to noeviction.")
        return f"{version} at {ledger.address}"


def _gpus() -> Iterator[Finding]:
    cards = survey_cards()
    if not cards:
        yield Finding("GPUs", "none found through NVML, amd-smi or rocm-smi; handlers will run on the CPU")
    for card in cards:
        fault = None
        if not card.up:
            fault = UsageError("The card is lost.", "Reboot the machine, or leave the card out with --gpus.")
        elif card.ecc_errors:
            fault = UsageError("The card has memory errors.", "Have it reset, or leave it out with --gpus.")
        yield Finding("GPU", card, fault)


def _room(folder: str) -> str:
    free = disk_free(folder)
    if free is not None and free < _LOW_DISK:
        raise StoreError(f"{folder} has only {show_size(free)} free.", "Free some space there.")
    return folder if free is None else f"{folder}, {show_size(free)} free"


def _output(target: Target) -> str:
    records = records_of(target)
    record = records.run() if isinstance(target, Run) else records.require_run()
    if record is not None:
        records.store.prepare()
    where = records.store.location if records.store.remote else _room(records.store.location)
    return f"{where}; " + ("writable, and first commits win" if record else "nothing published yet")


def _inputs(run: Run) -> str:
    with checked_plan(run, import_handler=False) as plan:
        return f"{plural(plan.total, 'shard')}, {plan.added:,} not published yet"


def _handler(run: Run) -> str:
    check_handler(run)
    return "imports, and accepts its params"
