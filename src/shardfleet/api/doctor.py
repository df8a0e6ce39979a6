"""`doctor`: each thing that a run depends on, checked alone."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from shardfleet.api.question import require_answered
from shardfleet.consumer.allocation import ConsumerAllocation
from shardfleet.consumer.handler_check import check_handler
from shardfleet.fleet.providers.registry import open_provider
from shardfleet.host.gpu.watch import survey_cards
from shardfleet.host.machine import disk_free, free_cores, total_memory
from shardfleet.output.pipeline import pipeline_record
from shardfleet.output.records import Target, records_of
from shardfleet.planning.choices import Choices
from shardfleet.planning.plans import Plans
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.rabbit.client import RabbitBroker
from shardfleet.queue.urls import ServerUrls
from shardfleet.servers import flaws
from shardfleet.servers.local.installer import installed_servers
from shardfleet.servers.services import running_servers
from shardfleet.servers.settings import load_settings
from shardfleet.spec.errors import (
    BrokerError,
    DriverError,
    LedgerError,
    ShardfleetError,
    StoreError,
    UsageError,
)
from shardfleet.spec.gpu import Gpu
from shardfleet.spec.run import Run
from shardfleet.text.units import plural, show_size
from shardfleet.views import notifications

_LOW_DISK = 100 * 1024**2


class Finding(NamedTuple):
    subject: str
    text: str | Gpu
    fault: ShardfleetError | None = None
    advice: str | None = None  # for what stops no run


def _check(subject: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, check())
    except ShardfleetError as error:
        return Finding(subject, error.cause, error)


def examine(target: Target | None) -> Iterator[Finding]:
    yield from examine_servers()
    yield _check("Scratch", lambda: _room(str(load_settings().scratch or tempfile.gettempdir())))
    yield Finding("Limits", f"{plural(free_cores(), 'free core')} and {show_size(total_memory())} of memory")
    runs = target.served_runs if isinstance(target, Run) else []
    yield from _gpus(needed=not runs or any(run.requires.gpus != 0 for run in runs))
    yield from _surroundings()
    if target is not None:
        yield _check("Output", lambda: _output(target))
    if isinstance(target, Run):
        yield _check("Inputs", lambda: _inputs(target))
    for run in runs:
        yield from _examine_run(run)


def _examine_run(run: Run) -> Iterator[Finding]:
    def of_the_step(finding: Finding) -> Finding:
        return finding._replace(text=f"{run.step.name}: {finding.text}") if run.step else finding

    yield of_the_step(_check("Consumers", lambda: _consumers(run)))
    yield of_the_step(_check("Handler", lambda: _handler(run)))
    if run.fleet and run.fleet.paid:
        yield from map(of_the_step, _fleet(run, run.fleet.provider))


def _consumers(run: Run) -> str:
    return plural(ConsumerAllocation.for_run(run, None).consumers, "consumer") + " here"


def examine_servers() -> Iterator[Finding]:
    try:
        with running_servers() as urls:
            if urls is None:
                yield Finding(
                    "Servers", "the local ones are not running; they start when a command needs them"
                )
                if prefix := installed_servers():
                    for text in flaws.installed_flaws(prefix):
                        yield Finding("Security", text, advice=flaws.ADVICE)
            else:
                if not urls.queue_in_redis:
                    yield from _server("RabbitMQ", lambda: _broker(urls))
                yield from _server("Redis", lambda: _ledger(urls))
    except ShardfleetError as error:
        yield Finding("Servers", error.cause, error)


class _Server(NamedTuple):
    product: str
    version: str
    address: str
    is_exposed: bool = True  # to its known flaws


def _server(subject: str, ask: Callable[[], _Server]) -> Iterator[Finding]:
    try:
        product, version, address, is_exposed = ask()
    except ShardfleetError as error:
        yield Finding(subject, error.cause, error)
        return
    release = version if product == subject else f"{product} {version}"
    yield Finding(subject, f"{release} at {address}")
    text = flaws.flaws_in(product, version)
    if is_exposed and text:
        yield Finding("Security", text, advice=flaws.ADVICE)


def _broker(urls: ServerUrls) -> _Server:
    with RabbitBroker(urls) as broker:
        connection = broker.connect()
        if alarm := broker.alarm():
            raise BrokerError(
                f"RabbitMQ is refusing messages because of an alarm ({alarm}).",
                "Free disk space or memory on the broker's host.",
            )
        return _Server("RabbitMQ", str(connection.version), connection.address)


def _ledger(urls: ServerUrls) -> _Server:
    with Ledger(urls) as ledger:
        info = ledger.command("INFO")
        version = str(info.get("redis_version", "0"))
        if [int(part) for part in version.split(".")[:2]] < [6, 2]:
            raise LedgerError(f"Redis {version} will not do.", "Use 6.2 or later.")
        if info.get("maxmemory") and str(info.get("maxmemory_policy", "")).startswith("allkeys"):
            raise LedgerError("Redis may evict the run's keys.", "Set its maxmemory-policy to noeviction.")
        listeners = [value for key, value in info.items() if key.startswith("listener")]
        ends_tls = any(listener.get("name") == "tls" for listener in listeners)  # its flaws are all there
        if own_version := info.get("valkey_version"):
            return _Server("Valkey", str(own_version), ledger.address, ends_tls)
        return _Server("Redis", version, ledger.address, ends_tls)


def _surroundings() -> Iterator[Finding]:
    if os.environ.get(notifications.VARIABLE, "").strip():
        yield _check("Notify", notifications.check_addresses)
    if home := os.environ.get("HF_HOME"):
        place = Path(home).expanduser().absolute()
        nearest = next(folder for folder in (place, *place.parents) if os.path.exists(folder))
        if not os.access(nearest, os.W_OK):
            advice = "Unless the model is there already, set HF_HOME to a folder that this user may write."
            yield Finding("HF_HOME", f"{home} cannot be written", advice=advice)
    if _release_of("docker") == (7, 0):
        yield Finding(
            "Packages", "docker 7.0 fails with a recent requests", advice="pip install 'docker>=7.1'"
        )
    if _release_of("neucodec") and _release_of("torchao") >= (0, 18):
        advice = "pip install 'torch==2.11.*' torchaudio==2.11.0 torchao==0.17.0"
        yield Finding("Packages", "neucodec cannot be imported with torchao 0.18 or later", advice=advice)


def _release_of(package: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version(package))[:2]))
    except metadata.PackageNotFoundError:
        return ()


def _fleet(run: Run, name: str) -> Iterator[Finding]:
    """Asks the vendor, and rents nothing."""
    try:
        provider = open_provider(name, run)
        machines = provider.list()
        offers = provider.offers()
    except UsageError as error:  # a consumer's host has the run file, and rightly no key
        yield Finding("Fleet", error.cause, advice=error.fix)
    except ShardfleetError as error:
        yield Finding("Fleet", error.cause, error)
    else:
        text = f"{plural(len(offers), 'offer')} on {name}, {plural(len(machines), 'machine')} rented"
        widen = f"Widen gpu_types or [fleet.filter], or raise max_price. {provider.search_terms}"
        yield Finding("Fleet", text, advice=None if offers else widen)


def _gpus(needed: bool) -> Iterator[Finding]:
    try:
        cards = survey_cards()
    except DriverError as error:
        yield (
            Finding("GPUs", error.cause, error) if needed else Finding("GPUs", error.cause, advice=error.fix)
        )
        return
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
    record = pipeline_record(records) or (records.run() if isinstance(target, Run) else records.require_run())
    if record is not None:
        records.store.prepare()
    where = records.store.location if records.store.remote else _room(records.store.location)
    return f"{where}; " + ("writable, and first commits win" if record else "nothing published yet")


def _inputs(run: Run) -> str:
    with Plans(run, Choices()) as plans:
        require_answered(plans)
        plan = plans.first
        return f"{plural(len(plan.shards), 'shard')}, {plan.tasks.added:,} not published yet"


def _handler(run: Run) -> str:
    check_handler(run)
    return "imports, and accepts its params"
