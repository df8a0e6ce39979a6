"""Building blocks for the tables of a run file."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict

from shardfleet.model.units import parse_duration, parse_size


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("a whole number is needed, not true or false")
    return value


Duration = Annotated[float, BeforeValidator(parse_duration)]
Size = Annotated[int, BeforeValidator(parse_size)]
Whole = Annotated[int, BeforeValidator(_refuse_bool)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @property
    def is_default(self) -> bool:
        return not self.model_dump(exclude_defaults=True)
