"""One look at every GPU on this machine."""

from shardfleet.host.gpu import amd, nvidia
from shardfleet.spec.errors import DriverError
from shardfleet.spec.gpu import Gpu


def read_gpus() -> list[Gpu]:
    """Read every card once. A faulty driver can make this hang, so long-lived callers use `GpuWatcher`."""
    try:
        return nvidia.read_cards() or amd.read_cards()
    except DriverError:
        if cards := amd.read_cards():
            return cards
        raise
