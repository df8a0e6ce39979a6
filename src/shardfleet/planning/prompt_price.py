"""What the rows that `[llm]` has still to do will cost, by its bill so far and the lengths of their prompts."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from statistics import fmean
from typing import Any

from shardfleet.inputs.discovery import sources_of
from shardfleet.inputs.rows.reader import RowReader
from shardfleet.llm import costs
from shardfleet.llm.messages import RequestMaker
from shardfleet.spec.errors import PermanentError, ShardfleetError
from shardfleet.spec.iterables import spread
from shardfleet.spec.receipt import Counts
from shardfleet.spec.run import Run
from shardfleet.spec.shard_spec import ShardSpec
from shardfleet.tables.to_python import rows_of

_ROWS_OF_A_SHARD = 256
_READS_FILES = "file"


def price_of_rows(run: Run, spent: Counts, shards: Sequence[ShardSpec], rows: int) -> Counts:
    assert run.llm is not None
    return costs.cost_of_rows(rows, _mean_size(run, shards) if rows else None, spent, run.llm)


def _mean_size(run: Run, shards: Sequence[ShardSpec]) -> float | None:
    """Of a sample of their requests. None where that would mean reading files or decoding pictures."""
    assert run.llm is not None
    if run.llm.images or _READS_FILES in run.prompt_columns:
        return None
    requests = RequestMaker(run.llm)
    sizes = []
    with closing(RowReader(sources_of(run), run)) as reader:
        for shard in spread(shard for shard in shards if not shard.is_awaited):
            with suppress(ShardfleetError, PermanentError, OSError):  # the run will say what is wrong
                rows = islice(_rows_in(reader, shard), _ROWS_OF_A_SHARD)
                sizes += [costs.size_of(requests.request_for(row)) for row in rows if isinstance(row, dict)]
    return fmean(sizes) if sizes else None


def _rows_in(reader: RowReader, shard: ShardSpec) -> Iterator[Any]:
    for _, block in reader.blocks(shard.inputs, shard.fields):
        yield from block.rows if isinstance(block.rows, list) else rows_of(block.rows[:_ROWS_OF_A_SHARD])
