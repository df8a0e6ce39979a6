"""Synthetic runs and consumers, entered in a real Redis."""

import time

from shardfleet.queue.ledger.run_ledger import RunLedger


def enter_run(server, run_id, state="running"):
    ledger = RunLedger(server, run_id)
    ledger.open("speech", "out", 30, brand_new=True)
    ledger.set_state(state)
    return ledger


def enter_consumer(ledger, consumer, silent_for=0):
    ledger.ledger.command("HSET", ledger.key("consumers"), consumer.id, consumer.model_dump_json())
    ledger.ledger.command(
        "HSET", ledger.key("beat_times"), consumer.id, round((time.time() - silent_for) * 1000)
    )
    clock = int(ledger.ledger.command("HGET", ledger.key("meta"), "clock") or 0)
    deadline = clock + round((consumer.stale_after - silent_for) * 1000)
    ledger.ledger.command("ZADD", ledger.key("beats"), deadline, consumer.id)
