"""Building blocks for the tables of a run file."""

import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, WithJsonSchema

from shardfleet.text.units import parse_duration, parse_size


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("a whole number is needed, not true or false")
    return value


def _a_number_or_a_share(most: object) -> int | str:
    text = str(most).replace(" ", "")
    if text.isascii() and text.isdecimal():
        return int(text)
    if re.fullmatch(r"\d*\.?\d+%", text) and float(text[:-1]) <= 100:
        return text
    raise ValueError(f'{most!r:.40} should be a number, such as 10, or a share, such as "1%"')


def allowed_by(share: str, total: float) -> int:
    """How many of `total` a share such as "1%" allows, rounded down."""
    return int(round(float(share[:-1]) * total / 100, 6))


def written_as(*types: str) -> WithJsonSchema:
    """For editors, where a key takes more than the type that it ends up with."""
    return WithJsonSchema({"type": list(types)})


Tolerance = Annotated[int | str, BeforeValidator(_a_number_or_a_share)]
Duration = Annotated[float, BeforeValidator(parse_duration), written_as("number", "string")]
Size = Annotated[int, BeforeValidator(parse_size), written_as("number", "string")]
Whole = Annotated[int, BeforeValidator(_refuse_bool)]


class KeyTable(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @property
    def is_default(self) -> bool:
        return not self.model_dump(exclude_defaults=True)
