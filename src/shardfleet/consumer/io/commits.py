"""Making a handler's work durable: outputs, in groups, and checkpoints."""

import hashlib
import os
import shutil
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from shardfleet.consumer.io.context import ConsumerContext
from shardfleet.consumer.machine.attempt import (
    AlreadyDone,
    Attempt,
    Call,
    Committed,
    Deferred,
    Failed,
    Outcome,
)
from shardfleet.consumer.machine.events import CheckpointKept, Stored
from shardfleet.consumer.machine.instructions import Commit, KeepCheckpoint
from shardfleet.handler.strays import remove
from shardfleet.spec.errors import LedgerError, StoreError
from shardfleet.spec.failure import Fault, History
from shardfleet.spec.receipt import Content, Receipt
from shardfleet.storage.base import Staged
from shardfleet.storage.disk import DiskStore
from shardfleet.storage.parallel import ordered_map

_CHUNK = 1024 * 1024
_LATER = Deferred(0)


def commit(context: ConsumerContext, group: Commit) -> Stored:
    for attempt, _ in group.calls:
        if attempt.inputs.copied:  # now, to make room for the next download
            shutil.rmtree(attempt.folder, ignore_errors=True)
    stored = context.persist(lambda: _commit(context, group))
    for _, call in group.calls:
        remove(call.output)
    return stored


def _commit(context: ConsumerContext, group: Commit) -> Stored:
    context.confirm()
    # One that gets no other outcome was redone meanwhile, or has other code, or has lost its files. It will come again.
    outcomes: dict[Attempt, Outcome] = {attempt: _LATER for attempt, _ in group.calls}
    with_changed_inputs = _with_changed_inputs(context, group.calls)
    outcomes |= with_changed_inputs
    sound = set(filter(context.has_published_code, {call.process for _, call in group.calls}))
    staged = [
        (attempt, call, _stage(context, attempt, call, group))
        for attempt, call in group.calls
        if attempt not in with_changed_inputs and call.process in sound
    ]
    generations = context.records.generations()
    wanted = [
        (attempt, call, item)
        for attempt, call, item in staged
        if item and attempt.shard.generation >= generations.get(attempt.shard.id, 0)
    ]
    won = context.committed.commit(context.spec.id, [item for _, _, item in wanted])
    for (attempt, call, item), is_ours in zip(wanted, won, strict=True):
        outcomes[attempt] = Committed(call) if is_ours else _beaten(context, call, item.receipt["output"])
    checkpointed = [
        attempt.shard.id
        for attempt, call in group.calls
        if outcomes[attempt] is not _LATER and (call.checkpointed or attempt.inputs.checkpointed)
    ]
    if checkpointed:
        context.checkpoints.drop(checkpointed)
    largest = max((item.receipt["bytes"] for _, _, item in wanted), default=0)
    return Stored(list(outcomes.items()), largest)


def _with_changed_inputs(
    context: ConsumerContext, calls: Sequence[tuple[Attempt, Call]]
) -> dict[Attempt, Outcome]:
    """Those whose input changed under the handler. They get no retry, which could take the new file for a copy."""
    calls = [(attempt, call) for attempt, call in calls if attempt.inputs.seen]
    threads = min(len(calls), 8) if context.inputs.sources.remote else 1
    changes = ordered_map(
        lambda one: context.inputs.change_in(one[0].shard, one[0].inputs.seen), calls, threads
    )
    return {
        attempt: _LATER
        if context.inputs.will_be_relisted(change)
        else Failed(Fault(cause="input", error=str(change)), History(), call.request.attempt, None)
        for (attempt, call), change in zip(calls, changes, strict=True)
        if change
    }


def _beaten(context: ConsumerContext, call: Call, name: str) -> Outcome:
    """The outcome of a commit that found its name taken."""
    if context.committed.has(name):
        return AlreadyDone(True)
    path = f"{context.store.location}/{name}"
    if not context.store.remote and os.path.lexists(path):
        error = f"{path} is in the way, and is not an output. Remove it, then retry."
        return Failed(Fault(cause="storage", error=error), History(), call.request.attempt, None)
    return _LATER


def _file_content(path: str) -> tuple[Content, os.stat_result]:
    hasher = hashlib.sha256()
    size = 0
    descriptor = os.open(path, os.O_RDONLY)  # a file object would cost more than a small output
    try:
        found = os.fstat(descriptor)
        while size < found.st_size:
            chunk = os.read(descriptor, min(found.st_size, _CHUNK))
            if not chunk:
                break
            size += len(chunk)
            hasher.update(chunk)
    finally:
        os.close(descriptor)
    return {"bytes": size, "sha256": hasher.hexdigest()}, found


def _stage(context: ConsumerContext, attempt: Attempt, call: Call, group: Commit) -> Staged | None:
    path = call.output
    try:
        if context.naming.of_folders:
            content, found = DiskStore("").folder_content(path[1:]), None
        else:
            content, found = _file_content(path)
    except FileNotFoundError:
        context.confirm()
        return None
    except OSError as error:
        raise StoreError(f"Cannot read {path}: {error.strerror}.") from None
    receipt = Receipt(
        id=attempt.shard.id,
        output=attempt.shard.output_name(context.naming),
        bytes=content["bytes"],
        sha256=content["sha256"],
        counts=call.counts or {},
        seconds=call.seconds,
        consumer=context.spec.id,
        gpu=group.gpu,
        code_hash=call.code_hash,
        attempt=call.request.attempt,
        generation=attempt.shard.generation,
        gpu_model=group.gpu_model,
        tuning=context.tuning,
    )
    if "files" in content:
        receipt["files"] = content["files"]
    if attempt.inputs.hash:
        receipt["input_hash"] = attempt.inputs.hash
    if call.report:
        receipt.update(call.report)  # type: ignore[typeddict-item]
    return Staged(path, receipt, found)


def keep_checkpoint(context: ConsumerContext, keep: KeepCheckpoint) -> CheckpointKept:
    """Store a checkpoint, if this consumer holds the shard's lease. While Redis is away, the last heartbeat decides."""
    request = keep.request
    shard = keep.shard
    holder = keep.holder
    if shard is not None and keep.ask_ledger:
        with suppress(LedgerError):
            holder = context.ledger.holds(shard.id, keep.token)
            context.ledger.pardon_losses(shard.id)

    def save() -> None:
        context.confirm()
        is_there = os.path.isfile(request.path)  # it goes if the call is stopped meanwhile
        if shard is not None and is_there and context.has_published_code(keep.process):
            context.checkpoints.save(shard, keep.code_hash, Path(request.path), request.counts)

    if holder:
        context.persist(save)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as reply, suppress(OSError):
        reply.sendto(b"k", request.reply_to)
    return CheckpointKept(request.call)
