"""How one pipeline is set up, from the run file and the handler."""

from typing import NamedTuple

from shardfleet.rows.faults import FaultDetail


class FlowOptions(NamedTuple):
    batch_size: int
    slots: int  # calls that may be under way at once
    preparers: int  # threads; with none, a row is its own item
    sorts: bool  # whether items are batched in order of the handler's `size`
    retries: int
    fetchers: int = 0  # threads
    fault_detail: FaultDetail = "text"
