"""What `execute`, `publish` and `status` return."""

from html import escape
from typing import Any

from shardfleet.spec.python_terms import without_flags
from shardfleet.spec.status import RunStatus
from shardfleet.views.summary import remarks, table_rows


class RunResult(RunStatus):
    """A run's status that prints as a summary, and shows as a table in a notebook."""

    @classmethod
    def of(cls, status: RunStatus) -> "RunResult":
        return cls.model_construct(**dict(status))

    def __getitem__(self, field: str) -> Any:
        """A field as `status --json` gives it."""
        return self.model_dump(mode="json", include={field})[field]

    def __str__(self) -> str:
        rows = self._rows()
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:<{width}}  {text}" for name, text in rows)

    def _repr_html_(self) -> str:
        cell = '<td style="text-align:left;white-space:pre-wrap" class="tex2jax_ignore">'
        rows = [f"<tr><th>{escape(name)}</th>{cell}{escape(text)}</td></tr>" for name, text in self._rows()]
        return f"<table>{''.join(rows)}</table>"

    def _rows(self) -> list[tuple[str, str]]:
        notes = [("", without_flags(line, self.output)) for line in remarks(self)]
        return [*table_rows(self), *notes]
