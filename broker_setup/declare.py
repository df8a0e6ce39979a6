#!/usr/bin/env python3
"""Wait for RabbitMQ and Redis, and prove that this account can do what a consumer needs.

Compose starts no consumer until this has passed. It suits servers of your own too. A run's real queues are
declared when it is published; the ones here are thrown away.
"""

import argparse
import secrets
import sys
import time
from contextlib import suppress

from shardfleet.api.doctor import examine_servers
from shardfleet.cli.terminal import show, start_logging, tell
from shardfleet.queue.base import Broker, Outgoing
from shardfleet.queue.ledger.client import Ledger
from shardfleet.queue.ledger.run_ledger import RunLedger
from shardfleet.queue.queues import DELAYS, Queues
from shardfleet.servers.connections import connected
from shardfleet.servers.settings import load_settings
from shardfleet.spec.errors import BrokerError, LedgerScriptError, RefusedError, ShardfleetError, UsageError

RETURN_PATIENCE = 20.0


def check_delayed_retry(broker: Broker, queues: Queues) -> None:
    delayed = queues.delayed[DELAYS[0]]
    try:
        broker.declare(queues, [queues.work, delayed])
        list(broker.publish([Outgoing(delayed, b"")]))
        deadline = time.monotonic() + RETURN_PATIENCE
        while not broker.depth(queues.work):
            if time.monotonic() > deadline:
                raise BrokerError(
                    "A delayed message never returned to its work queue.",
                    "Use RabbitMQ 4, with no policy that changes the dead-lettering of `shardfleet.*` queues.",
                )
            time.sleep(0.05)
    finally:
        for name in (delayed, queues.work):
            with suppress(BrokerError):
                broker.delete(name)


def check_restricted(ledger: Ledger) -> None:
    try:
        ledger.command("CONFIG", "GET", "appendonly")
    except (RefusedError, LedgerScriptError):  # not permitted, or the command is switched off
        ledger.ping()  # a refusal, then, and no outage
    else:
        raise UsageError("This account may administer Redis.", "Give consumers the restricted one.")


def declare(restricted: bool) -> None:
    urls = load_settings().urls
    if urls is None:
        raise UsageError("No servers are named.", "Set SHARDFLEET_AMQP_URL and SHARDFLEET_REDIS_URL.")
    trial = f"trial{secrets.token_hex(4)}"
    with connected(urls) as (ledger, broker):
        for finding in examine_servers():
            if finding.fault:
                raise finding.fault
            show([f"{finding.subject} {finding.text}"])
        check_delayed_retry(broker, Queues(trial))
        RunLedger(ledger, trial).status()
        if restricted:
            check_restricted(ledger)
    show(["Quorum queues, confirms, delayed retries and Redis scripts work."])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--restricted", action="store_true", help="fail if the account may administer Redis")
    start_logging()
    try:
        declare(parser.parse_args().restricted)
    except ShardfleetError as error:
        tell(f"Error: {error}")
        sys.exit(error.exit_status)
