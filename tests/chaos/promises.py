"""The seven promises, checked after a schedule. Each yields (kind of violation, detail)."""

import hashlib

from tests.chaos.handler import bytes_of, weight_in
from tests.chaos.schedule import LEDGER_LOSSES, MESSAGE_LOSSES

REPAIR_OF_LOST_MESSAGES = "the queues are empty"


def violations_of(stage):
    outputs = {name: bytes_of(stage.project.out / name) for name in stage.project.outputs()}
    status = stage.ledger.status()
    yield from one_whole_output_per_shard(stage, outputs)
    yield from ack_after_commit(stage)
    yield from output_folder_is_the_truth(stage)
    yield from healthy_compute_is_kept(stage, status)
    yield from right_thing_is_blamed(stage)
    yield from run_ends(stage, status)
    yield from numbers_were_measured(stage, outputs, status)


def one_whole_output_per_shard(stage, outputs):
    wanted = set(stage.shards) - set(stage.raise_always)
    if missing := wanted - outputs.keys():
        yield "missing output", sorted(missing)
    if extra := sorted(outputs.keys() - wanted) + list(stage.project.folder.glob("escaped*")):
        yield "stray output", extra
    if changed := [name for name, data in outputs.items() if data != stage.watcher.first_seen.get(name)]:
        yield "replaced output", changed


def ack_after_commit(stage):
    """Reconcile would mend an early ack, so the sign of one is that it had to."""
    if stage.injected.keys().isdisjoint(MESSAGE_LOSSES | LEDGER_LOSSES):
        for command in (command for host in stage.everyone for command in host.commands):
            if REPAIR_OF_LOST_MESSAGES in command.text:
                yield "lost message", command.log.name


def output_folder_is_the_truth(stage):
    starts = stage.project.notes("start")
    for when, existing in stage.losses:
        if again := [row["shard"] for row in starts if row["at"] > when and row["shard"] in existing]:
            yield "finished shard remade", again


def healthy_compute_is_kept(stage, status):
    if not stage.schedule.harmless:
        return
    repeated = {
        shard: count
        for shard, count in stage.project.starts().items()
        if count > 1 + (shard in stage.raise_once) and shard not in stage.raise_always
    }
    if repeated:
        yield "repeated shard", repeated
    if status and status.restarts:
        yield "healthy consumer restarted", status.restarts


def right_thing_is_blamed(stage):
    records, schedule = stage.project.records, stage.schedule
    failures = [records.failure(key) for key in records.failure_keys()]
    if sorted(failure.shard for failure in failures) != stage.raise_always:
        yield "wrong shards parked", [(failure.shard, failure.summary) for failure in failures]
    for failure in failures:
        if failure.attempts < schedule.max_attempts:
            yield "parked early", (failure.shard, failure.attempts)
    bad = stage.raise_once + stage.raise_always
    starts = stage.project.notes("start")
    charged = {row["shard"] for row in starts if row["attempt"] > 1 and row["shard"] not in bad}
    if len(charged) > schedule.handler_deaths:
        yield "healthy shard charged", sorted(charged)


def run_ends(stage, status):
    if (stage.project.out / "_SUCCESS").exists() == bool(stage.raise_always):
        yield "wrong _SUCCESS", "present" if stage.raise_always else "absent"
    if (status and status.state) != ("failed" if stage.raise_always else "complete"):
        yield "wrong final state", status and status.state
    for host in stage.hosts:
        if host.command.returncode != (4 if stage.raise_always else 0):
            yield "consume failed", f"{host.command.log.name}: exit {host.command.returncode}"


def numbers_were_measured(stage, outputs, status):
    weights = {name: weight_in(name, data) or 0 for name, data in outputs.items()}
    totals = {"rows": len(outputs), "weight": sum(weights.values())}
    tally = {"total": len(stage.shards), "done": len(outputs), "failed": len(stage.raise_always)}
    if status and status.counts != totals:
        yield "wrong ledger totals", f"{status.counts}, not {totals}"
    if status and {state: count for state, count in status.shards if count or state in tally} != tally:
        yield "wrong tally", f"{status.shards}, not {tally}"
    if (summary := stage.project.records.summary()) is None:
        return
    if summary.counts != totals:
        yield "wrong stored totals", f"{summary.counts}, not {totals}"
    receipts = {
        name: (row["bytes"], row["sha256"], row["counts"]) for name, row in stage.project.receipts().items()
    }
    true = {
        name: (len(data), _sha256_of(stage.project.out / name), {"rows": 1, "weight": weights[name]})
        for name, data in outputs.items()
    }
    if wrong := [name for name in receipts | true if receipts.get(name) != true.get(name)]:
        yield "wrong receipt", wrong


def _sha256_of(path):
    if not path.is_dir():
        return hashlib.sha256(path.read_bytes()).hexdigest()
    lines = (
        f"{_sha256_of(file)}  {file.relative_to(path)}\n"
        for file in sorted(path.rglob("*"))
        if file.is_file()
    )
    return hashlib.sha256("".join(lines).encode()).hexdigest()
