"""An exception may be only the symptom of a lost card, a full disk or a vanished folder."""

from shardfleet.consumer.context import Context
from shardfleet.consumer.seat import Seat
from shardfleet.host.gpu.faults import gpu_fault_in_text
from shardfleet.host.machine import disk_free
from shardfleet.inputs.fetching import InputFiles
from shardfleet.model.errors import StoreError
from shardfleet.model.failure import Fault

_FULL_BELOW = 64 * 1024


def true_cause(fault: Fault, context: Context, seat: Seat, inputs: InputFiles) -> str:
    """Call it before the shard's files are removed: they may be what fills the disk."""
    if fault.cause in ("handed_back", "gpu_lost"):
        return fault.cause
    if seat.lost_card(fresh=True):
        return "gpu_lost"
    # A program raises nothing, so its last words stand in for an exception.
    last_words = fault.log if context.run.command else ""
    if not _disks_are_sound(context, inputs) or "No space left on device" in last_words:
        return "storage"
    if kind := gpu_fault_in_text(last_words):
        return "oom" if kind == "oom" else "gpu_error"
    return fault.cause


def _disks_are_sound(context: Context, inputs: InputFiles) -> bool:
    try:
        context.records.confirm(context.spec.run_id)
        inputs.check_root()
    except StoreError:
        return False
    if context.staging is None or not context.staging.is_dir():
        return False
    room = map(disk_free, (context.staging, context.spec.scratch))
    return all(free is None or free >= _FULL_BELOW for free in room)
