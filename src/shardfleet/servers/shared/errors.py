"""Why a command cannot use a run's servers."""

from shardfleet.output.host_record import HostRecord
from shardfleet.servers.addresses import in_url
from shardfleet.spec.errors import UnreachableError
from shardfleet.text.display import one_line


class DisplacedError(UnreachableError):
    """The run's servers are not, or no longer, the ones that this command can use."""

    def __init__(self) -> None:
        super().__init__("Another host has taken the run over.", "Repeat the command.")


def out_of_reach(record: HostRecord) -> UnreachableError:
    assert record.endpoint is not None
    ports = record.endpoint.ports
    addresses = " or ".join(map(in_url, record.endpoint.addresses))
    return UnreachableError(
        f"Cannot reach the run's servers on {record.who}, at {one_line(addresses)}, "
        f"ports {ports['amqp']} and {ports['redis']}.",
        "On every host, set SHARDFLEET_ADDRESS to an address at which the others reach it, "
        "and SHARDFLEET_PORTS to a range that the firewall lets through.",
    )
