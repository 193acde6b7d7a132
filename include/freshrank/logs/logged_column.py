"""A column of the logs, with the conversions that all kinds of feature share."""

from collections.abc import Collection
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from freshrank.errors import InputError
from freshrank.logs import ids, numbers
from freshrank.logs.faults import Problem
from freshrank.logs.rejections import Reason, Rejection
from freshrank.spec.loading import did_you_mean
from freshrank.spec.logs import Logs


@dataclass(frozen=True)
class LoggedColumn:
    name: str
    values: pa.Array
    logs: Logs
    where: str  # describes its origin in errors

    def as_text(self) -> pa.Array:
        return ids.as_text(self.singles())

    def as_ids(self) -> tuple[pa.Array, list[Problem]]:
        values, lost = ids.as_ids(self.singles())
        return values, [(lost, Rejection(Reason.LOST_DIGITS, self.name))]

    def as_joined_ids(self, separator: str) -> tuple[pa.Array, list[Problem]]:
        kind = self.values.type
        listed = pa.types.is_list(kind) and not pa.types.is_nested(kind.value_type)
        return ids.as_joined_ids(self.values if listed else self.singles(), self.name, separator)

    def as_numbers(self) -> tuple[pa.Array, list[Problem]]:
        """Return the values as float32. The last problem covers all that are not numbers."""
        values, unreadable = numbers.as_numbers(self.singles(), self.logs.decimal)
        unclear = unreadable & numbers.has_unclear_comma(self.values) if unreadable.any() else unreadable
        values = values.cast(pa.float32(), safe=False)
        if (stands_in := pc.equal(values, pa.scalar(numbers.STANDS_FOR_MISSING))).true_count:
            values = pc.if_else(stands_in, None, values)
        return values, [
            (unclear, Rejection(Reason.AMBIGUOUS_COMMA, self.name)),
            (unreadable, Rejection(Reason.NOT_A_NUMBER, self.name)),
        ]

    def singles(self) -> pa.Array:
        kind = self.values.type
        if pa.types.is_nested(kind):
            raise InputError(
                f"The column {self.name!r} in {self.where} holds {kind!s:.80}, not single values. A list of "
                "values goes under features.multi or features.vectors, and a structure's field is named as a.b."
            )
        is_instant = pa.types.is_timestamp(kind) and kind.tz
        return self.values.cast(pa.timestamp(kind.unit, self.logs.timezone)) if is_instant else self.values


def require_columns(present: Collection[str], names: Collection[str], where: str) -> None:
    choices = dict.fromkeys(name for name in present if not name.startswith("__") or name in names)
    for name in names:
        if name not in choices:
            hint = did_you_mean(name, list(choices)) if len(choices) > 1 else "Check `format` and `delimiter`."
            raise InputError(f"There is no column {name!r} in {where}. {hint}")
