"""The type of a column, and the narrowest type that holds the values of two. No I/O."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import reduce
from typing import NamedTuple

import pyarrow as pa

# What is true of some value in a column. Arrow's type alone does not say whether a widening would be exact.
VALUED = "valued"  # it is not null
HAS_ITEMS = "has items"  # a list that is not empty
NEGATIVE = "negative"
BEYOND_FLOAT = "beyond float"  # a whole number that float64 would round
BEYOND_INT64 = "beyond int64"
TIME_UNITS = ("s", "ms", "us", "ns")  # with the fact "beyond <unit>" for a time that the unit cannot reach

FEW_KEYS = 100  # an object with no more keys than this is always a struct
MOST_KEYS = 1000  # of a struct whose keys differ from row to row


class MisfitError(Exception):
    """No column could hold these values as they are. Its text completes "The value ..."."""


class ValueType(NamedTuple):
    arrow: pa.DataType
    facts: frozenset[str] = frozenset()
    children: tuple["ValueType", ...] = ()  # a list's items, a map's keys and values, fields, or storage
    labels: tuple[tuple[bytes, bytes], ...] = ()  # what its field says of it, such as a `datasets` feature

    @property
    def has_values(self) -> bool:
        return VALUED in self.facts

    @property
    def fields(self) -> dict[str, "ValueType"]:
        """Of a struct."""
        return {field.name: child for field, child in zip(self.arrow, self.children, strict=True)}


TableType = dict[str, ValueType]
NULL = ValueType(pa.null())
_TEXT = ValueType(pa.string(), frozenset({VALUED}))


def is_list(arrow: pa.DataType) -> bool:
    return bool(
        pa.types.is_list(arrow) or pa.types.is_large_list(arrow) or pa.types.is_fixed_size_list(arrow)
    )


def is_text(arrow: pa.DataType) -> bool:
    return bool(pa.types.is_string(arrow) or pa.types.is_large_string(arrow))


def is_bytes(arrow: pa.DataType) -> bool:
    tests = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary)
    return any(test(arrow) for test in tests)


def keys_are_data(distinct: int, usual: float) -> bool:
    """Whether objects with so many `distinct` keys, and `usual` in one, would make a struct of mostly nulls."""
    return distinct > FEW_KEYS and distinct > 2 * usual


def struct_of(fields: Mapping[str, ValueType], facts: frozenset[str]) -> ValueType:
    arrow = pa.struct([(name, field.arrow) for name, field in fields.items()])
    return ValueType(arrow, facts, tuple(fields.values()))


def map_of(keys: ValueType, values: ValueType, facts: frozenset[str]) -> ValueType:
    if keys.arrow == pa.null():  # Arrow has no map with such keys
        keys = ValueType(pa.string())
    return ValueType(pa.map_(keys.arrow, values.arrow), facts, (keys, values))


def widened(first: ValueType, second: ValueType) -> ValueType:
    """Return the narrowest type that holds every value of both. Raises MisfitError if there is none."""
    if first == second:
        return first
    if not (first.has_values or second.has_values):  # text is what a column gets for want of a type
        return second if first.arrow in (pa.null(), pa.string()) and second != NULL else first
    if not (first.has_values and second.has_values):
        return first if first.has_values else second
    wide = _nested(first, second) or _nested(second, first, swapped=True) or _flat(first, second)
    is_same_column = first.labels == second.labels and first.arrow == second.arrow
    return wide._replace(labels=first.labels if is_same_column else ())


def widened_table(first: TableType, second: TableType) -> TableType:
    return first | {name: widened(first.get(name, NULL), column) for name, column in second.items()}


def fits(first: ValueType, second: ValueType) -> bool:
    try:
        widened(first, second)
    except MisfitError:
        return False
    return True


def tables_fit(first: TableType, second: TableType) -> bool:
    return all(fits(first[name], column) for name, column in second.items() if name in first)


def first_that_fit(tables: Iterable[TableType]) -> TableType:
    """Widen the tables' types into one, leaving out any table that does not fit those before it."""
    wide: TableType = {}
    for table in tables:
        with suppress(MisfitError):
            wide = widened_table(wide, table)
    return wide


def commonest(values: Counter[ValueType], committed: ValueType) -> ValueType:
    """The type that holds most of the counted values, of those that also hold what is `committed`."""
    candidates: list[tuple[ValueType, int]] = []
    for kind, count in values.items():
        for at, (candidate, total) in enumerate(candidates):
            if fits(candidate, kind):
                candidates[at] = (widened(candidate, kind), total + count)
                break
        else:
            if fits(committed, kind):
                candidates.append((widened(committed, kind), count))
    return max(candidates, key=lambda candidate: candidate[1], default=(committed, 0))[0]


def _is_always_empty(kind: ValueType) -> bool:
    """Whether every value is `[]` or `{}`, which says little of a type."""
    if pa.types.is_map(kind.arrow):
        return not kind.children[0].has_values
    return is_list(kind.arrow) and HAS_ITEMS not in kind.facts


def _nested(first: ValueType, second: ValueType, *, swapped: bool = False) -> ValueType | None:
    """Widen two nested types. Return None unless they are a pair that is handled here, in this order."""
    facts = first.facts | second.facts
    one, other = first.arrow, second.arrow
    if isinstance(one, pa.BaseExtensionType):
        if one == other:
            return ValueType(one, facts, (widened(first.children[0], second.children[0]),))
        return widened(second, first.children[0]) if swapped else widened(first.children[0], second)
    if is_list(one) and is_list(other):
        return _lists(first, second)
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        return _structs(first, second)
    if not pa.types.is_map(one):
        return None
    if pa.types.is_map(other):
        keys, values = map(widened, first.children, second.children)
        return map_of(keys, values, facts)
    if pa.types.is_struct(other):
        return second if _is_always_empty(first) else widened(first, _as_map(second))
    return first if _is_always_empty(second) else None


def _lists(first: ValueType, second: ValueType) -> ValueType:
    items = widened(first.children[0], second.children[0])
    sizes = {getattr(kind.arrow, "list_size", -1) for kind in (first, second)}
    if pa.types.is_large_list(first.arrow) or pa.types.is_large_list(second.arrow):
        arrow = pa.large_list(items.arrow)
    else:
        arrow = pa.list_(items.arrow, sizes.pop() if len(sizes) == 1 else -1)
    return ValueType(arrow, first.facts | second.facts, (items,))


def _structs(first: ValueType, second: ValueType) -> ValueType:
    union = struct_of(widened_table(first.fields, second.fields), first.facts | second.facts)
    keys = len(union.children)
    if not keys_are_data(keys, min(len(first.children), len(second.children))):
        return union
    try:
        return _as_map(union)
    except MisfitError:
        if keys > MOST_KEYS:
            raise
    return union


def _as_map(struct: ValueType) -> ValueType:
    return map_of(_TEXT, reduce(widened, struct.children, NULL), struct.facts)


def _flat(first: ValueType, second: ValueType) -> ValueType:
    facts = first.facts | second.facts
    pair = (first.arrow, second.arrow)
    arrow = first.arrow if first.arrow == second.arrow else _flat_type(pair, facts)
    if arrow is None:
        raise MisfitError(f"is {shown(second)}, where others are {shown(first)}")
    return ValueType(arrow, facts)


def _flat_type(pair: tuple[pa.DataType, pa.DataType], facts: frozenset[str]) -> pa.DataType | None:
    def both(*tests: Callable[[pa.DataType], bool]) -> bool:
        return all(any(test(arrow) for test in tests) for arrow in pair)

    types = pa.types
    if both(is_text):
        return pa.large_string()
    if both(is_bytes):
        return pa.large_binary() if pa.large_binary() in pair else pa.binary()
    if both(types.is_integer):
        return _integers(pair, facts)
    if both(types.is_floating) or both(types.is_time):
        return max(pair, key=lambda arrow: (arrow.bit_width, _fineness(arrow)))
    if both(types.is_integer, types.is_floating):
        return None if BEYOND_FLOAT in facts else pa.float64()
    if both(types.is_integer, types.is_decimal):
        return _decimals(pair)
    if both(types.is_timestamp) or both(types.is_duration):
        return _times(pair, facts)
    return None


def _integers(pair: tuple[pa.DataType, pa.DataType], facts: frozenset[str]) -> pa.DataType | None:
    if len({pa.types.is_signed_integer(arrow) for arrow in pair}) == 1:
        return max(pair, key=lambda arrow: arrow.bit_width)
    if BEYOND_INT64 not in facts:
        return pa.int64()
    return None if NEGATIVE in facts else pa.uint64()


def _decimals(pair: tuple[pa.DataType, pa.DataType]) -> pa.DataType | None:
    scale = max(getattr(arrow, "scale", 0) for arrow in pair)
    whole_digits = max(arrow.precision - arrow.scale if pa.types.is_decimal(arrow) else 20 for arrow in pair)
    if whole_digits + scale <= 38:
        return pa.decimal128(whole_digits + scale, scale)
    # Few readers open the longer kind, so it is not chosen unless a column has it already.
    may_be_long = any(map(pa.types.is_decimal256, pair)) and whole_digits + scale <= 76
    return pa.decimal256(whole_digits + scale, scale) if may_be_long else None


def _fineness(arrow: pa.DataType) -> int:
    return TIME_UNITS.index(getattr(arrow, "unit", "s"))


def _times(pair: tuple[pa.DataType, pa.DataType], facts: frozenset[str]) -> pa.DataType | None:
    unit = max(pair, key=_fineness).unit
    if f"beyond {unit}" in facts:
        return None
    if pa.types.is_duration(pair[0]):
        return pa.duration(unit)
    zones = {arrow.tz for arrow in pair}
    if len(zones) == 1:
        return pa.timestamp(unit, zones.pop())
    return None if None in zones else pa.timestamp(unit, "UTC")  # a column has one zone; the instants stay


def shown(kind: ValueType) -> str:
    """Describe a type for a message, with any fact about its values that may be why it does not fit."""
    name = str(kind.arrow).replace("item: ", "")
    if len(name) > 100:
        name = f"{name[:100]}..."
    if BEYOND_INT64 in kind.facts:
        return f"{name} over 2**63"
    if BEYOND_FLOAT in kind.facts:
        return f"{name} too long for a float"
    if "beyond ns" in kind.facts and pa.types.is_timestamp(kind.arrow):
        return f"{name} past the year 2262"
    return name
