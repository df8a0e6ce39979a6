"""From a run's `handler` or `command` to something that takes a Shard."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any

from shardfleet.handler.shard_handler import ShardHandler
from shardfleet.host.gpu.fallback import refuse_cpu_fallback
from shardfleet.quota.handler_quota import HandlerQuota
from shardfleet.spec.errors import CallError, UsageError
from shardfleet.text.display import one_line
from shardfleet.text.redaction import keep_secret, secrets_among
from shardfleet.usercode.command import Command, check_words
from shardfleet.usercode.handler import Handler, ImportedHandler
from shardfleet.usercode.imports import LoadError, failed_to_load, resolve
from shardfleet.usercode.placeholders import placeholders
from shardfleet.usercode.setup import HandlerSetup, QuotaSetup, RowSetup
from shardfleet.usercode.sidecar import SidecarProcess
from shardfleet.usercode.signatures import arguments_for
from shardfleet.usercode.tracebacks import is_raised_by_us

if TYPE_CHECKING:
    from shardfleet.spec.run import Run


@contextmanager
def opened(setup: HandlerSetup) -> Iterator[Handler]:
    """The handler, built once its sidecar is ready. Both are closed afterwards."""
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # a fork is unsafe beside our threads
    calls_at_once = setup.rows.run.concurrency if setup.rows else setup.concurrency
    if calls_at_once > 1:
        from shardfleet.host.processes import raise_file_limit

        raise_file_limit()  # each call may have a connection
    with ExitStack() as stack:
        sidecar = None
        if setup.sidecar:
            from shardfleet.usercode.sidecar import SidecarProcess

            _check_sidecar(setup)
            sidecar = stack.enter_context(closing(SidecarProcess(setup.sidecar, setup.arguments)))
        found = check(setup)
        build = stack.enter_context(builder(found, setup.rows, setup.quota))
        ending = sidecar.await_ready() if sidecar else None
        if ending:
            raise LoadError(ending)
        try:
            handler = build(sidecar)
        except (Exception, SystemExit) as error:
            if isinstance(error, UsageError) and is_raised_by_us(error):
                raise
            raise failed_to_load(setup.handler or "[llm]", error) from error
        stack.enter_context(closing(handler))
        if setup.has_card and not sidecar:
            refuse_cpu_fallback(has_worked=False)
            handler.must_show_gpu_use = True
        yield handler


@contextmanager
def builder(
    found: ImportedHandler, rows: RowSetup | None, quota_setup: QuotaSetup
) -> Iterator[Callable[["SidecarProcess | None"], Handler]]:
    """Gives the function that builds the handler. A row handler's pipeline starts reading before that is called."""
    with closing(HandlerQuota(quota_setup)) as quota:
        if rows is None:
            yield lambda sidecar: ShardHandler(found, sidecar, quota)
            return
        from shardfleet.rows.pipeline import Pipeline, RowHandler

        with closing(Pipeline(found, rows)) as pipeline:
            yield lambda sidecar: RowHandler(found, sidecar, rows, pipeline, quota)


def _check_sidecar(setup: HandlerSetup) -> set[str]:
    """Check the sidecar's command, and return the placeholders that it uses."""
    if not setup.sidecar:
        return set()
    check_words("sidecar.command", setup.sidecar.command, setup.arguments, ["port"], setup.base_dir)
    return placeholders(setup.sidecar.command)


def check(setup: HandlerSetup) -> ImportedHandler:
    """Import the handler or find the command, and check it against the run's params."""
    keep_secret(secrets_among(setup.arguments))
    optional = _check_sidecar(setup)
    if setup.rows and not setup.rows.needs_model:
        return ImportedHandler(_ask_for_the_model, {})
    if setup.rows and setup.rows.run.llm:
        return _prompter(setup.rows.run, optional)
    if setup.handler is not None:
        return examine(resolve(setup.handler, setup.base_dir), setup.arguments, setup.rows, optional)
    program = Command(setup.command or (), setup.arguments, setup.base_dir, optional, setup.writes)
    return ImportedHandler(program, {})


def _ask_for_the_model(rows: object) -> None:
    raise CallError("handed_back", "A row needs the model after all.")


def _prompter(run: "Run", in_the_sidecar: Collection[str]) -> ImportedHandler:
    from shardfleet.llm.prompter import Prompter
    from shardfleet.tables.declared import parse_types

    parse_types(run.rows.types)
    for name in sorted(run.arguments.keys() - set(in_the_sidecar)):
        raise UsageError(
            f"`{one_line(name)}` is in [params] or [tuning], and [llm] has no use for it.",
            "A field of the request goes in its `body`, as in body = {temperature = 0}.",
        )
    return ImportedHandler(Prompter, {"llm": run.llm, "rows": run.rows})


def examine(
    target: Callable[..., Any],
    arguments: Mapping[str, Any],
    rows: RowSetup | None,
    optional: Collection[str] = (),
) -> ImportedHandler:
    if rows is None:
        return ImportedHandler(target, arguments_for(target, arguments, optional))
    from shardfleet.rows.user_code import arguments_of_prepare

    for_prepare = arguments_of_prepare(target, arguments, rows.run.rows)
    return ImportedHandler(
        target,
        arguments_for(target, arguments, {*optional, *for_prepare}, rows.run.each),
        for_prepare,
    )
