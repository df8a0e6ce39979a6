"""`apply`: a row handler over a frame that is in memory. It is an ordinary run, on a temporary copy of the frame."""

import logging
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from shardfleet.api.frame_kinds import Frame, frame_of, require_distinct_names
from shardfleet.api.python import execute_with, plan_with
from shardfleet.api.result import RunResult
from shardfleet.api.run_options import RunOptions
from shardfleet.output.records import records_of
from shardfleet.planning.choices import Choices
from shardfleet.planning.staleness import Answers, Staleness
from shardfleet.spec.errors import ExitStatus, ShardfleetError, UsageError
from shardfleet.spec.run import Run
from shardfleet.tables.arrays import ARROW_ERRORS
from shardfleet.text.display import one_line
from shardfleet.text.units import plural
from shardfleet.views.status import stored_status

log = logging.getLogger(__name__)
Data = TypeVar("Data")

_POSITION = "_row"
_ROWS_IN_A_GROUP = 8192
_FEW_ROWS = 100  # whose results are dropped with no question
_CHOICES = ("head", "retry_failed", "redo_changed", "keep_changed", "overwrite")
_NOT_FOR_A_FRAME = ("input", "manifest", "num_shards", "steps", "suffix", "share", "limit", "orphans")
_CHANGED_ROWS_ARE_MEANT = Answers(remake=frozenset({Staleness.INPUT}), take_back=frozenset({Staleness.INPUT}))


def apply(
    handler: str | Callable[..., Any] | None, data: Data, *, output: str | os.PathLike[str], **keys: Any
) -> Data:
    """Return `data` with the handler's new columns, in its own order and with its own index.

    `data` is a pandas or Polars DataFrame, a pyarrow Table or a datasets.Dataset. `keys` are those of `Run` and of
    `execute`; with `llm`, the handler is None. Results are kept in `output`, so only new or changed rows are called.
    """
    frame = frame_of(data)
    require_distinct_names(frame)
    _refuse_keys(keys)
    options = RunOptions(
        Choices(command="run", **{key: keys.pop(key) for key in _CHOICES if key in keys}),
        keys.pop("gpus", None),
    )
    with tempfile.TemporaryDirectory(prefix="shardfleet-frame-") as folder:
        run = _run_on(f"{folder}/frame.parquet", handler, output, keys)
        if not _write(frame, run, f"{folder}/frame.parquet"):
            return data
        if not _drops_most_results(run, options.choices):
            options.choices = replace(options.choices, given=_CHANGED_ROWS_ARE_MEANT)
        try:
            result = execute_with(run, options)
        except ShardfleetError as error:
            error.reword(_in_terms_of_apply)
            raise
    _require_success(result)
    results = result.table().to_table()
    if _POSITION not in results.column_names:  # no row has come out
        results = pa.table({_POSITION: pa.array([], pa.int64())})
    results = results.sort_by(_POSITION)
    joined: Data = frame.joined(results[_POSITION].combine_chunks(), results.drop_columns(_POSITION))
    return joined


def _refuse_keys(keys: dict[str, Any]) -> None:
    for key in filter(keys.__contains__, _NOT_FOR_A_FRAME):
        raise UsageError(
            f"`apply` takes no `{key}`.", "Leave it out, or write the frame to a file for `execute`."
        )
    if "keep" in keys.get("rows", {}):
        raise UsageError("`apply` keeps every column of the data.", "Leave out `keep`.")
    if keys.get("each") == "shard":
        raise UsageError("`apply` calls the handler with rows.", 'Give each="row" or each="batch".')
    if keys.get("keep_changed"):
        raise UsageError(
            "`apply` cannot keep old results, since they would be joined to rows that may have changed.",
            "Leave out `keep_changed`, or choose another `output`.",
        )


def _run_on(file: str, handler: object, output: str | os.PathLike[str], keys: dict[str, Any]) -> Run:
    rows = keys.get("rows", {}) | {"keep": [_POSITION]}
    given = {"each": "row"} | keys | {"rows": rows, "input": file, "output": output}
    return Run(**given if handler is None else given | {"handler": handler})


def _write(frame: Frame, run: Run, file: str) -> int:
    """Only the columns that the handler gets, so that no other costs anything. Returns the number of rows."""
    wanted = [*run.prompt_columns, *(run.rows.columns or ())]
    names = [name for name in frame.names if name != _POSITION]
    if (
        wanted and not run.table.file and set(wanted) <= set(names)
    ):  # or else the run names the one that is missing
        names = [name for name in names if name in wanted]
    table = frame.as_arrow(names)
    try:
        pq.write_table(table, file, row_group_size=_ROWS_IN_A_GROUP)
    except ARROW_ERRORS as error:
        raise UsageError(
            f"The data cannot be sent to the handler: {one_line(str(error))[:200]}.",
            'Name the columns that it needs, as in rows={"columns": ["text"]}.',
        ) from None
    return len(table)


def _drops_most_results(run: Run, choices: Choices) -> bool:
    """As when a few rows, or other data, are given for an output that holds many. Then the run asks first."""
    records = records_of(run)
    if choices.overwrite or choices.redo_changed or records.run() is None:
        return False
    finished = stored_status(records).counts.get("rows_in", 0)
    if finished <= _FEW_ROWS:
        return False
    rows = plan_with(run, replace(choices, head=None)).rows
    assert rows is not None
    return finished - rows.reused > max(finished / 2, _FEW_ROWS)


def _in_terms_of_apply(text: str) -> str:
    return text.replace("shardfleet.execute(run", "shardfleet.apply(...").replace(
        "keep_changed=True keeps the old results.\n", ""
    )


def _require_success(result: RunResult) -> None:
    if result.exit_status != ExitStatus.OK:
        error = ShardfleetError(_in_terms_of_apply(f"The run has ended as {result.state}.\n{result}"))
        error.exit_status = result.exit_status
        raise error
    failed_rows = int(result.counts.get("rows_failed", 0))
    if failed_rows or result.shards.failed:
        what = (
            plural(failed_rows, "failed row") if failed_rows else plural(result.shards.failed, "failed shard")
        )
        log.warning("Left out %s. `shardfleet failures %s` lists them.", what, one_line(result.output))
