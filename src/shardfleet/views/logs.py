"""`logs`: the last output of a shard or a consumer."""

from shardfleet.output.pipeline import published_steps
from shardfleet.output.records import Target, key_of, records_of
from shardfleet.planning.identity import ledger_to_read
from shardfleet.servers.finder import ServerFinder
from shardfleet.spec.errors import UsageError
from shardfleet.spec.status import MAX_FAILURES_SHOWN
from shardfleet.text.display import one_line, some_of
from shardfleet.views.status import ledger_if_up


def logs(target: Target, name: str | None) -> dict[str, str]:
    """The last output of the shard or consumer with this id, or of every consumer, by heading."""
    steps = published_steps(target)
    if not steps:
        return _logs_of_one(target, name)
    step, _, shard_id = (name or "").partition("/")
    if step in steps and shard_id:
        steps, name = {step: steps[step]}, shard_id
    found: dict[str, str] = {}
    refusals = []
    for step, one in steps.items():
        try:
            found |= {f"{step}/{heading}": text for heading, text in _logs_of_one(one, name).items()}
        except UsageError as error:
            refusals.append(error)
    if len(refusals) == len(steps):
        raise refusals[0]
    return found


def _logs_of_one(target: Target, name: str | None) -> dict[str, str]:
    records = records_of(target)
    consumers: list[str] = []
    with ledger_if_up(ServerFinder(records)) as server:
        if ledger := ledger_to_read(records, server):
            consumers = ledger.consumers_with_logs()
            running = [one.id for one in ledger.consumers() if name in one.shards]
            chosen = running or [one for one in consumers if name in (None, one, one.rpartition("-")[0])]
            if chosen:
                return {one: ledger.log("consumer", one) or "" for one in chosen}
            text = ledger.log("shard", name) if name else None
            if name and text:
                return {name: text}
    if name is None:
        keys = sorted(records.failure_keys())[:MAX_FAILURES_SHOWN]
        return {one.shard: one.log + one.error for one in map(records.failure, keys) if one}
    if failure := records.failure(key_of(name)):
        return {name: failure.log + failure.error}
    if any(shard.id == name for shard in records.shards()):
        return {}
    hint = (
        f"Consumers with logs: {some_of(consumers)}."
        if consumers
        else "Consumers' logs need the servers to be up."
    )
    raise UsageError(f"The run has no shard or consumer `{one_line(name)}`.", hint)
