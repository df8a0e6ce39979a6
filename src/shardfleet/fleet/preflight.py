"""What has to hold before anything is rented, and what each machine is given."""

import os
from collections.abc import Callable, Mapping

from shardfleet.fleet import labels
from shardfleet.fleet.addresses import is_loopback
from shardfleet.fleet.providers.api import PACE_VARIABLE
from shardfleet.fleet.providers.base import Launch
from shardfleet.fleet.providers.registry import VENDORS
from shardfleet.fleet.view import Rules
from shardfleet.inputs.discovery import sources_of
from shardfleet.queue.urls import ServerUrls
from shardfleet.spec.compat import module_command
from shardfleet.spec.errors import UsageError
from shardfleet.spec.fleet_keys import PROVIDER_KEYS, FleetKeys
from shardfleet.spec.run import Run
from shardfleet.text import locations
from shardfleet.text.display import one_line
from shardfleet.text.redaction import secrets_in

AGENT = "shardfleet.fleet.agent"
_STORE_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_STORE_ADDRESSES = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
_OPEN_SERVERS = (
    "Run `shardfleet services up --public HOST` on a machine that the internet can reach, "
    "or name amqps:// and rediss:// servers in SHARDFLEET_AMQP_URL and SHARDFLEET_REDIS_URL."
)


def fleet_of(run: Run) -> FleetKeys:
    if run.steps:
        raise UsageError(
            "A fleet serves one step, once the step before it is whole.",
            f"Give --step with one of {', '.join(run.step_runs)}. `run --step` does a step on this machine.",
        )
    if run.fleet is None:
        raise UsageError(
            f"The run {one_line(run.name)} has no [fleet] table.",
            'Add one to the run file. To rehearse for free: provider = "local" and ramp = [1, 2].',
        )
    return run.fleet


def rules_of(run: Run) -> Rules:
    fleet = fleet_of(run)
    consumers = run.consumers or max(1, fleet.gpus_per_machine // (run.requires.gpus or 1))
    result_timeout = None
    if run.shard_timeout:
        result_timeout = run.shard_timeout * run.max_attempts + fleet.boot_timeout
    return Rules(
        ramp=tuple(fleet.ramp),
        slots=run.shard_slots * consumers,
        max_price=fleet.max_price,
        max_spend=fleet.max_spend if fleet.paid else None,
        boot_timeout=fleet.boot_timeout,
        orphan_timeout=fleet.orphan_timeout,
        outage_patience=run.outage_patience,
        stale_after=run.stale_after,
        result_timeout=result_timeout,
    )


def forwarded(fleet: FleetKeys) -> dict[str, str]:
    """Return the variables that `env` names. None of them may hold a provider's key."""
    for name in fleet.env:
        if name not in os.environ:
            raise UsageError(f"[fleet] `env` names {name}, which is not set.", "Export it, or take it out.")
        for key_name in PROVIDER_KEYS:
            key = os.environ.get(key_name, "").strip()
            if key and key in os.environ[name]:
                raise UsageError(
                    f"{name} holds your {key_name}, which never goes to a machine.", "Take it out of `env`."
                )
    return {name: os.environ[name] for name in fleet.env}


def secrets_at_hand(fleet: FleetKeys, *servers: ServerUrls) -> dict[str, str]:
    """Return the values that must not reach the store, each with its variable's name."""
    names = (*PROVIDER_KEYS, *_STORE_KEYS, *_for_inputs(), *fleet.env)
    found = secrets_in({name: os.environ.get(name, "") for name in names})
    for urls in servers:
        found |= secrets_in({"SHARDFLEET_AMQP_URL": urls.amqp, "SHARDFLEET_REDIS_URL": urls.redis})
    return found


def check_run(run: Run) -> None:
    fleet = fleet_of(run)
    env = forwarded(fleet)
    if fleet.paid:
        if fleet.max_spend is None:
            raise UsageError(
                "Renting needs `max_spend`.", "Add it to [fleet]: the most this run may cost, in USD."
            )
        if run.shard_timeout is None:
            raise UsageError(
                "Renting needs `shard_timeout`, or one stuck shard could bill for days.",
                'Add it above the first [table], well over what a shard takes: shard_timeout = "2h".',
            )
        for key, location in run.data_locations:
            if not locations.is_remote(location):
                raise UsageError(
                    f"`{key}` is on this machine ({one_line(location)}), where rented ones cannot reach it.",
                    "Use an s3:// URL." if key == "output" else "Use an s3:// URL, or another.",
                )
    if _for_inputs() or any(locations.is_s3(place) for _, place in run.data_locations):
        _check_store_access(fleet, env)


def _for_inputs() -> list[str]:
    return sorted(name for name in os.environ if name.startswith(locations.INPUT_AWS))


def _check_store_access(fleet: FleetKeys, env: Mapping[str, str]) -> None:
    # A free machine may have other ways in, such as this host's ~/.aws.
    needed = list(_STORE_KEYS) if fleet.paid else []
    needed += [
        name for name in (*_STORE_KEYS, *_STORE_ADDRESSES, "AWS_SESSION_TOKEN") if os.environ.get(name)
    ]
    needed += _for_inputs()
    missing = [name for name in dict.fromkeys(needed) if name not in env]
    if missing:
        raise UsageError(
            f"The machines need {', '.join(missing)} to reach the bucket.",
            "Name each in `env` in [fleet]. Hosts can read them, so use a key that opens only this run's buckets.",
        )
    if not fleet.paid or _vendor_is_on_loopback(fleet):
        return
    endpoints = [*_STORE_ADDRESSES, *(name.replace("AWS_", locations.INPUT_AWS) for name in _STORE_ADDRESSES)]
    for name in endpoints:
        if env.get(name) and (is_loopback(env[name]) or not env[name].startswith("https://")):
            raise UsageError(
                f"{name} is on loopback or is not https://, so rented machines cannot safely use it.",
                "Use a bucket that the internet reaches over TLS.",
            )


def check_servers(fleet: FleetKeys, urls: ServerUrls | None) -> None:
    """Refuse servers that rented machines cannot safely reach. `urls` is None for private local ones."""
    if not fleet.paid:
        return
    if urls is None:
        raise UsageError("Rented machines cannot reach this machine's loopback servers.", _OPEN_SERVERS)
    nodes = [("RabbitMQ", node) for node in urls.amqp.split(",")]
    for server, url in [*nodes, ("Redis", urls.redis)]:
        if not url.startswith(("amqps://", "rediss://")):
            raise UsageError(f"{server}'s URL is plain text, which would expose its password.", _OPEN_SERVERS)
        if is_loopback(url) and not _vendor_is_on_loopback(fleet):
            raise UsageError(
                f"{server} is on loopback, where rented machines cannot reach it.", _OPEN_SERVERS
            )


def _vendor_is_on_loopback(fleet: FleetKeys) -> bool:
    """Whether the vendor's API is on this machine, as a mock is. Its machines are then here too."""
    return is_loopback(VENDORS[fleet.provider].base_url)


def launcher(run: Run, urls: ServerUrls, snapshot: str) -> Callable[[str], Launch]:
    """Return a function that gives the Launch for a label. Secrets go in variables, never in the command."""
    fleet = fleet_of(run)
    env = forwarded(fleet) | {
        "SHARDFLEET_AMQP_URL": urls.amqp,
        "SHARDFLEET_REDIS_URL": urls.redis,
        labels.OUTPUT: run.output_location,
        labels.SNAPSHOT: snapshot,
        labels.PROVIDER: fleet.provider,
        labels.BOOT_TIMEOUT: str(fleet.boot_timeout),
        labels.ORPHAN_TIMEOUT: str(fleet.orphan_timeout),
    }
    if vendor := VENDORS.get(fleet.provider):
        env |= {name: os.environ[name] for name in (vendor.url_variable, PACE_VARIABLE) if name in os.environ}
    python = None if fleet.provider == "local" else fleet.python
    reads = sources_of(run).layout.roots if run.num_shards is None else []

    def launch(label: str) -> Launch:
        return Launch(
            command=module_command(AGENT, python),
            env=env | {labels.INSTANCE: label},
            reads=[place for place in reads if not locations.is_remote(place)],
            writes=[] if locations.is_remote(run.output_location) else [run.output_location],
        )

    return launch
