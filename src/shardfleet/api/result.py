"""What `execute`, `plan`, `publish` and `status` return."""

from abc import abstractmethod
from html import escape
from typing import TYPE_CHECKING, Any, cast

from pydantic import BaseModel
from typing_extensions import Self

from shardfleet.spec.forecast import Forecast
from shardfleet.spec.python_terms import without_flags
from shardfleet.spec.status import RunStatus
from shardfleet.views.plan_text import plan_heading, plan_rows
from shardfleet.views.summary import remarks, table_rows

if TYPE_CHECKING:
    import pyarrow.dataset


class _Result(BaseModel):
    """It prints as a summary, and shows as a table in a notebook."""

    @classmethod
    def of(cls, fields: BaseModel) -> Self:
        return cast(Self, cls.model_construct(**dict(fields)))

    def __getitem__(self, field: str) -> Any:
        """A field as `--json` gives it."""
        return self.model_dump(mode="json", include={field})[field]

    def __str__(self) -> str:
        rows = self._rows()
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:<{width}}  {text}" for name, text in rows)

    def _repr_html_(self) -> str:
        cell = '<td style="text-align:left;white-space:pre-wrap" class="tex2jax_ignore">'
        rows = [f"<tr><th>{escape(name)}</th>{cell}{escape(text)}</td></tr>" for name, text in self._rows()]
        return f"<table>{''.join(rows)}</table>"

    @abstractmethod
    def _rows(self) -> list[tuple[str, str]]: ...


class RunResult(_Result, RunStatus):
    def table(self) -> "pyarrow.dataset.Dataset":
        """The output, to be read as it is needed. A pipeline's is that of its last step."""
        from shardfleet.api.output_table import table_of  # pyarrow is slow to import

        return table_of(self.output)

    @classmethod
    def of(cls, fields: BaseModel) -> Self:
        result = super().of(fields)
        result.steps = {name: cls.of(step) for name, step in result.steps.items()}
        return result

    def _rows(self) -> list[tuple[str, str]]:
        notes = [("", without_flags(line, self.output)) for line in remarks(self)]
        return [*table_rows(self), *notes]


class PlanResult(_Result, Forecast):
    def _rows(self) -> list[tuple[str, str]]:
        rows = [(name, without_flags(text, self.output)) for name, text in plan_rows(self)]
        return [("plan", plan_heading(self)), *rows]
