"""Making a handler's work durable: outputs, in groups, and checkpoints."""

import hashlib
import os
import shutil
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from shardfleet.consumer.attempt import AlreadyDone, Attempt, Call, Committed, Deferred, Failed, Outcome
from shardfleet.consumer.edges.wiring import Wiring
from shardfleet.consumer.events import CheckpointKept, Stored
from shardfleet.consumer.instructions import Commit, KeepCheckpoint
from shardfleet.handler.output import remove
from shardfleet.model.errors import LedgerError, StoreError
from shardfleet.model.failure import Fault, History
from shardfleet.model.receipt import Content, Receipt
from shardfleet.storage.base import Staged
from shardfleet.storage.disk import DiskStore
from shardfleet.storage.parallel import ordered_map

_CHUNK = 1024 * 1024
_LATER = Deferred(0)


def commit(wiring: Wiring, group: Commit) -> Stored:
    for attempt, _ in group.calls:
        if attempt.inputs.copied:  # now, to make room for the next download
            shutil.rmtree(attempt.folder, ignore_errors=True)
    stored = wiring.persist(lambda: _commit(wiring, group))
    for _, call in group.calls:
        remove(call.output)
    return stored


def _commit(wiring: Wiring, group: Commit) -> Stored:
    wiring.confirm()
    spoilt = _spoilt(wiring, group.calls)
    staged = [(one, call, _stage(wiring, one, call, group)) for one, call in group.calls if one not in spoilt]
    generations = wiring.records.generations()
    wanted = [
        (attempt, call, item)
        for attempt, call, item in staged
        if item and attempt.job.generation >= generations.get(attempt.job.id, 0)
    ]
    won = wiring.committed.commit(wiring.spec.id, [item for _, _, item in wanted])
    # The rest were redone meanwhile, or their files were taken away. Their next delivery sorts that out.
    outcomes: dict[Attempt, Outcome] = {attempt: spoilt.get(attempt, _LATER) for attempt, _ in group.calls}
    for (attempt, call, item), ours in zip(wanted, won, strict=True):
        outcomes[attempt] = Committed(call) if ours else _beaten(wiring, call, item.receipt["output"])
    if checkpointed := [
        one.job.id
        for one, call in group.calls
        if outcomes[one] is not _LATER and (call.checkpointed or one.inputs.checkpointed)
    ]:
        wiring.checkpoints.drop(checkpointed)
    return Stored(list(outcomes.items()), max((item.receipt["bytes"] for _, _, item in wanted), default=0))


def _spoilt(wiring: Wiring, calls: Sequence[tuple[Attempt, Call]]) -> dict[Attempt, Outcome]:
    """Those whose input changed under the handler. They get no retry, which could take the new file for a copy."""
    calls = [(attempt, call) for attempt, call in calls if attempt.inputs.seen]
    threads = min(len(calls), 8) if wiring.inputs.sources.remote else 1
    changes = ordered_map(lambda one: wiring.inputs.change_in(one[0].job, one[0].inputs.seen), calls, threads)
    return {
        attempt: Failed(Fault(cause="input", error=str(change)), History(), call.task.attempt, None)
        for (attempt, call), change in zip(calls, changes, strict=True)
        if change
    }


def _beaten(wiring: Wiring, call: Call, name: str) -> Outcome:
    if wiring.committed.has(name):
        return AlreadyDone(True)
    if not wiring.store.remote and os.path.lexists(path := f"{wiring.store.location}/{name}"):
        error = f"{path} is in the way, and is not an output. Remove it, then retry."
        return Failed(Fault(cause="storage", error=error), History(), call.task.attempt, None)
    return _LATER


def _file_content(path: str) -> tuple[Content, os.stat_result]:
    size, hasher = 0, hashlib.sha256()
    descriptor = os.open(path, os.O_RDONLY)  # a file object would cost more than a small output
    try:
        found = os.fstat(descriptor)
        while size < found.st_size and (chunk := os.read(descriptor, min(found.st_size, _CHUNK))):
            size += len(chunk)
            hasher.update(chunk)
    finally:
        os.close(descriptor)
    return {"bytes": size, "sha256": hasher.hexdigest()}, found


def _stage(wiring: Wiring, attempt: Attempt, call: Call, group: Commit) -> Staged | None:
    path = call.output
    try:
        content, found = (
            (DiskStore("").folder_content(path[1:]), None)
            if wiring.naming.of_folders
            else _file_content(path)
        )
    except FileNotFoundError:
        wiring.confirm()
        return None
    except OSError as error:
        raise StoreError(f"Cannot read {path}: {error.strerror}.") from None
    receipt = Receipt(
        id=attempt.job.id,
        output=attempt.job.output_name(wiring.naming),
        bytes=content["bytes"],
        sha256=content["sha256"],
        counts=call.counts or {},
        seconds=call.seconds,
        consumer=wiring.spec.id,
        gpu=group.gpu,
        code_hash=call.code_hash,
        attempt=call.task.attempt,
        generation=attempt.job.generation,
        gpu_model=group.gpu_model,
        tuning=wiring.tuning,
    )
    if "files" in content:
        receipt["files"] = content["files"]
    if call.report:
        receipt.update(call.report)  # type: ignore[typeddict-item]
    return Staged(path, receipt, found)


def keep_checkpoint(wiring: Wiring, keep: KeepCheckpoint) -> CheckpointKept:
    """Only the holder of the shard's lease does. While Redis is away, the last heartbeat says who that is."""
    request, job, holder = keep.request, keep.job, keep.holder
    if job is not None and keep.ask_ledger:
        with suppress(LedgerError):
            holder = wiring.ledger.holds(job.id, keep.token)
            wiring.ledger.pardon_losses(job.id)

    def save() -> None:
        wiring.confirm()
        if job is not None and os.path.isfile(request.path):  # it goes if the call is stopped meanwhile
            wiring.checkpoints.save(job, keep.code_hash, Path(request.path), request.counts)

    if holder:
        wiring.persist(save)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as reply, suppress(OSError):
        reply.sendto(b"k", request.reply_to)
    return CheckpointKept(request.call)
