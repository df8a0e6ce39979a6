"""Which call is printing, when several share the handler process's stdout."""

from contextvars import ContextVar

PRINTING_FOR: ContextVar[int | None] = ContextVar("printing_for", default=None)
